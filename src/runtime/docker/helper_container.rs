//! A helper container that is removed even if the future that uses it is dropped, as on a timeout or at shutdown.

use super::Docker;
use crate::runtime::Runtime;
use anyhow::Result;

pub(super) struct HelperContainer {
    docker: Docker,
    pub id: String,
    removed: bool,
}

impl HelperContainer {
    /// Docker creates the container even if the request is dropped. A separate task therefore awaits the ID, so that
    /// `Drop` can remove the container.
    pub async fn open(docker: &Docker, name: &str, body: serde_json::Value) -> Result<Self> {
        let (docker, name) = (docker.clone(), name.to_owned());
        let create = async move { Ok(Self { id: docker.create_from(&name, body).await?, docker, removed: false }) };
        tokio::spawn(create).await?
    }

    pub async fn close(mut self) -> Result<()> {
        let outcome = self.docker.remove(&self.id).await;
        self.removed = true;
        outcome
    }
}

impl Drop for HelperContainer {
    fn drop(&mut self) {
        if let Some(runtime) = tokio::runtime::Handle::try_current().ok().filter(|_| !self.removed) {
            let (docker, id) = (self.docker.clone(), std::mem::take(&mut self.id));
            runtime.spawn(async move { docker.remove(&id).await.ok() });
        }
    }
}

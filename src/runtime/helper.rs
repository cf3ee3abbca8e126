//! Short-lived containers, through which the provider reaches a host's files and runs etcd's tools.

use super::{Container, ListedContainer, RuntimeKind};
use crate::support::random_id;
use std::collections::HashMap;

/// Its labels let a later run remove the helper containers that a killed run left.
#[derive(Clone)]
pub struct Helper {
    /// The name of the container on whose behalf the helper works.
    pub owner: String,
    /// If the host lacks this image, any other will do for reading and writing files.
    pub image: String,
    pub runtime: RuntimeKind,
    /// The ID of this provider process.
    pub process: String,
}

impl Helper {
    const OWNER_LABEL: &str = "io.flexkube.helper";
    const PROCESS_LABEL: &str = "io.flexkube.process";

    pub fn container(&self) -> Container {
        let labels = [(Self::OWNER_LABEL, &self.owner), (Self::PROCESS_LABEL, &self.process)];
        Container {
            name: format!("flexkube-helper-{}", random_id()),
            image: self.image.clone(),
            runtime: self.runtime,
            network_mode: Some("none".into()),
            // The daemon's own log driver may be one that cannot be read back.
            rotate_logs: true,
            labels: labels.map(|(name, value)| (name.to_owned(), value.clone())).into(),
            ..Container::default()
        }
    }

    /// Whether another process made `listed` as a helper for the same owner.
    pub fn is_leftover(&self, listed: &ListedContainer) -> bool {
        listed.labels.get(Self::OWNER_LABEL) == Some(&self.owner)
            && Self::is_of_another_process(&listed.labels, &self.process)
    }

    /// Whether these are the labels of a helper container, for any owner, that `process` has made.
    pub fn is_of_process(labels: &HashMap<String, String>, process: &str) -> bool {
        labels.contains_key(Self::OWNER_LABEL) && labels.get(Self::PROCESS_LABEL).is_some_and(|maker| maker == process)
    }

    /// Whether these are the labels of a helper container, for any owner, that `process` has not made.
    pub fn is_of_another_process(labels: &HashMap<String, String>, process: &str) -> bool {
        labels.contains_key(Self::OWNER_LABEL) && !Self::is_of_process(labels, process)
    }
}

//! Reads what the engine says of its containers. The answers are read as plain JSON first, because Podman's have values
//! that Docker's API lacks.

use super::{Docker, create};
use crate::runtime::{Container, InspectedContainer, RunState, RuntimeKind};
use anyhow::Result;
use bollard::models as api;
use http::Method;
use serde_json::Value;

impl Docker {
    pub(super) async fn inspect_once(&self, container: &str) -> Result<Option<InspectedContainer>> {
        if !container.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)) {
            return Ok(None);
        }
        let answer = self.request(Method::GET, &format!("/containers/{container}/json"), None).await?;
        let found = answer.map(|answer| self.read_inspection(answer)).transpose()?;
        // Docker also matches a prefix of an ID, and a short name can be one by chance.
        Ok(found
            .filter(|found| found.config.name == container || container.len() >= 12 && found.id.starts_with(container)))
    }

    fn read_inspection(&self, mut answer: Value) -> Result<InspectedContainer> {
        let mut take = |pointer: &str| answer.pointer_mut(pointer).map(Value::take).unwrap_or_default();
        let status_text = take("/State/Status").as_str().unwrap_or_default().to_owned();
        take("/Config/StopSignal");
        let host_options = create::host_options(&answer["HostConfig"]);
        let found: api::ContainerInspectResponse = serde_json::from_value(answer)?;
        let (state, host) = (found.state.clone().unwrap_or_default(), found.host_config.clone().unwrap_or_default());
        let policy = host.restart_policy.and_then(|policy| policy.name);
        let restarts_always = policy == Some(api::RestartPolicyNameEnum::ALWAYS);
        let is_docker = self.engine == RuntimeKind::Docker;
        Ok(InspectedContainer {
            config: create::as_requested(Container {
                runtime: self.engine,
                host_options,
                ..Container::from_api(&found)
            }),
            id: found.id.unwrap_or_default(),
            image_id: found.image.unwrap_or_default(),
            status: match status_text.as_str() {
                "running" | "stopping" => RunState::Running,
                "paused" => RunState::Paused,
                "restarting" => RunState::Restarting,
                _ => RunState::Stopped,
            },
            status_text,
            started_at: state.started_at.unwrap_or_default(),
            restart_count: found.restart_count.unwrap_or(0),
            exit_code: state.exit_code.unwrap_or(0),
            restarts_itself: restarts_always || is_docker && policy == Some(api::RestartPolicyNameEnum::UNLESS_STOPPED),
            // Under the policy `always`, a container that was stopped starts again at boot.
            can_be_renamed: is_docker && !restarts_always && host.auto_remove != Some(true),
            removes_itself: host.auto_remove == Some(true),
        })
    }
}

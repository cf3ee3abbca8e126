//! Runs a program in a container to its end.

use super::Docker;
use super::error::DaemonError;
use crate::runtime::{Finished, Runtime};
use crate::ssh::HostError;
use anyhow::Result;
use bollard::errors::Error;
use futures::StreamExt;

impl Docker {
    pub(super) async fn start_and_wait(&self, id: &str) -> Result<Finished> {
        match self.start(id).await {
            Err(error) if DaemonError::message_of(&error).is_some_and(cannot_execute) => {
                return Ok(Finished { succeeded: false, output: error.to_string() });
            }
            started => started?,
        }
        let interrupted =
            || HostError::Unreachable(format!("{} on {} stopped a program early", self.engine, self.host.route));
        let exit_code = match self.api.wait_container(id, None).next().await.ok_or_else(interrupted)? {
            Ok(exit) => exit.status_code,
            Err(Error::DockerContainerWaitError { code, .. }) => code,
            Err(error) => return Err(self.explain(error)),
        };
        let output = self.logs(id, 400).await?;
        // A signal adds 128 to the exit code, except that Go programs as process 1 may exit with 2 and say nothing.
        let was_killed = exit_code > 128 || exit_code != 0 && output.trim().is_empty();
        if was_killed && !cannot_execute(&output) {
            return Err(interrupted().into());
        }
        Ok(Finished { succeeded: exit_code == 0, output })
    }
}

/// Whether the runtime says that the image lacks the program, or that the host cannot execute it.
fn cannot_execute(message: &str) -> bool {
    ["exec: ", "executable file", "exec format error"].iter().any(|words| message.contains(words))
}

//! Runs shell scripts on a host as root, for the runtimes that have no API for what the provider needs.

mod files;

pub(super) use files::ShellFiles;

use super::{ByteStream, FileOwner};
use crate::ssh::{Host, HostError, Output};
use anyhow::{Result, bail};
use std::time::Instant;

/// `EX_NOPERM` in sysexits.h.
const NOT_ROOT: i32 = 77;

#[derive(Clone)]
pub(super) struct RootShell {
    pub host: Host,
}

impl RootShell {
    /// Fails at the first command that does. `action` completes "cannot …", and names the script in the log.
    pub async fn run(&self, action: &str, script: &str) -> Result<Vec<u8>> {
        self.check(action, self.output(action, script).await?)
    }

    pub async fn text(&self, action: &str, script: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.run(action, script).await?).into_owned())
    }

    pub async fn run_with_input(&self, action: &str, script: &str, input: ByteStream) -> Result<()> {
        self.check(action, self.host.run_with_input(&with_prelude(script), input).await?).map(drop)
    }

    async fn output(&self, action: &str, script: &str) -> Result<Output> {
        let started = Instant::now();
        let output = self.host.run(&with_prelude(script)).await;
        tracing::trace!("{}: {action} took {:.0?}", self.host.route, started.elapsed());
        output
    }

    fn check(&self, action: &str, output: Output) -> Result<Vec<u8>> {
        let host = &self.host.route;
        match output.exit_code {
            0 => Ok(output.stdout),
            NOT_ROOT => bail!(HostError::Denied(format!(
                "permission denied on {host}: systemd and Podman are managed as root. Log in as root, or set sudo = true in \
                 the ssh block. The provider's commands take --ssh-sudo for that"
            ))),
            code if output.stderr.is_empty() => bail!("cannot {action} on {host}: a command exited with {code}"),
            _ => bail!("cannot {action} on {host}: {}", output.stderr.trim()),
        }
    }
}

/// Nothing in the user's profile may change what the commands do, or the language of their errors.
fn with_prelude(script: &str) -> String {
    format!(
        "[ \"$uid\" = 0 ] || exit {NOT_ROOT}\n\
         export LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:$PATH SYSTEMD_COLORS=0\n\
         set -e; umask 022; cd /\n{script}"
    )
}

/// One word for the shell, whatever the text holds.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A command that prints `bytes`. `printf` is built into the shell, so they appear on no command line.
pub(super) fn print(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b' ' | b'/' | b'+' | b'"' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("printf '{}'", bytes.iter().map(escape).collect::<String>())
}

/// Creates the user that members run as under systemd, unless the host has it. Another run may be creating it too.
pub(super) fn ensure_service_user() -> String {
    let user = FileOwner::SERVICE_USER;
    format!(
        "id {user} >/dev/null 2>&1 || {{\n\
         if getent group {user} >/dev/null; then group='--gid {user}'; else group=--user-group; fi\n\
         useradd --system $group --no-create-home --home-dir /nonexistent --shell /bin/false {user} || id {user} >/dev/null\n\
         }}\n"
    )
}

//! Runs scripts on a host, in `sh` processes that stay open from one script to the next.
//!
//! The user's login shell only has to start `sh`. Scripts go to its standard input, so that they appear on no command
//! line, and a random marker sets their output apart from whatever the login shell prints.

use super::session::Session;
use super::{Host, HostError, Stream};
use crate::support::{lock, random_id};
use anyhow::Result;
use bytes::Bytes;
use futures::stream::BoxStream;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;

/// Well below the ten sessions that a stock sshd allows on one connection.
const SHELLS_AT_ONCE: usize = 5;
/// For a host whose `MaxSessions` is lower still.
const WAIT_FOR_A_SESSION: Duration = Duration::from_secs(40);
const LARGEST_OUTPUT: usize = 64 << 20;

/// The shells of one connection.
pub(super) struct Shells {
    idle: Mutex<Vec<Shell>>,
    in_use: Semaphore,
}

impl Default for Shells {
    fn default() -> Self {
        Self { idle: Mutex::default(), in_use: Semaphore::new(SHELLS_AT_ONCE) }
    }
}

pub struct Output {
    pub exit_code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

#[derive(Debug, thiserror::Error)]
#[error("a command printed more than the limit of 64 MiB")]
pub struct OutputTooLarge;

impl Host {
    /// The script runs as root if the `ssh` block has `sudo`. Its variable `uid` says as whom it runs.
    pub async fn run(&self, script: &str) -> Result<Output> {
        let session = self.any_session().await?;
        let _permit = session.shells().in_use.acquire().await?;
        let mut shell = self.take_shell(&*session).await?;
        shell.send(shell.wrap(script, "</dev/null", "").as_bytes()).await?;
        let output = shell.read_output().await?;
        lock(&session.shells().idle).push(shell);
        Ok(output)
    }

    /// Like `run`, for a script that reads all of `input`.
    pub async fn run_with_input(
        &self,
        script: &str,
        input: BoxStream<'static, std::io::Result<Bytes>>,
    ) -> Result<Output> {
        let session = self.any_session().await?;
        let _permit = session.shells().in_use.acquire().await?;
        let mut shell = self.take_shell(&*session).await?;
        // The shell exits afterwards, so that it cannot take input which the script has left for commands. And the
        // input is held back until the shell has read the whole script, because a shell reads ahead.
        let command = format!("{{ echo {}; {} }}\n", shell.marker, shell.wrap(script, "", "exit"));
        shell.send(command.as_bytes()).await?;
        shell.read_to_marker().await?;
        let mut input = tokio_util::io::StreamReader::new(input);
        let mut chunk = vec![0; 256 << 10];
        loop {
            let length = input.read(&mut chunk).await?;
            // A script that has failed stops reading, and its output says why.
            if length == 0 || shell.send(&chunk[..length]).await.is_err() {
                break;
            }
        }
        shell.stream.shutdown().await.ok();
        shell.read_output().await
    }

    /// The standard input and output of a program.
    pub async fn pipe(&self, command: &str) -> Result<Box<dyn Stream>, HostError> {
        let mut shell = self.take_shell(&*self.any_session().await?).await?;
        shell.send(format!("{{ echo {}; exec {command} 2>/dev/null; }}\n", shell.marker).as_bytes()).await?;
        shell.read_to_marker().await.map_err(|_| shell.lost())?;
        // The program's first output may have come together with the marker.
        let (output, input) = tokio::io::split(shell.stream);
        Ok(Box::new(tokio::io::join(std::io::Cursor::new(shell.received).chain(output), input)))
    }

    async fn take_shell(&self, session: &dyn Session) -> Result<Shell, HostError> {
        let (host, began) = (self.route.to_string(), Instant::now());
        loop {
            if let Some(shell) = lock(&session.shells().idle).pop() {
                return Ok(shell);
            }
            // Every login shell passes these words on unchanged, csh and fish included.
            let command = if self.uses_sudo() { "sh -c 'exec sudo -n sh 2>&1'" } else { "sh" };
            match session.exec(command).await? {
                Some(stream) => return Shell::greet(stream, host).await,
                None if began.elapsed() < WAIT_FOR_A_SESSION => tokio::time::sleep(Duration::from_millis(50)).await,
                None => {
                    let cause = format!("sshd on {host} opens no session. Raise MaxSessions in its sshd_config");
                    return Err(HostError::Denied(cause));
                }
            }
        }
    }
}

struct Shell {
    stream: Box<dyn Stream>,
    host: String,
    marker: String,
    /// What has been received and not yet used.
    received: Vec<u8>,
}

impl Shell {
    async fn greet(stream: Box<dyn Stream>, host: String) -> Result<Self, HostError> {
        let mut shell = Self { stream, host, marker: random_id() + &random_id(), received: vec![] };
        // A command that sshd forces on the user may echo its input, so the marker does not stand in it whole.
        let (head, tail) = shell.marker.split_at(8);
        let greeting = format!("exec 2>&1; uid=$(id -u); echo {head}''{tail}\n");
        shell.send(greeting.as_bytes()).await.ok();
        if shell.read_to_marker().await.is_ok() {
            return Ok(shell);
        }
        let printed = String::from_utf8_lossy(&shell.received);
        Err(match printed.lines().rfind(|line| !line.trim().is_empty()) {
            Some(last_words) => HostError::Denied(format!(
                "no shell starts on {}: {}. Give the user a login shell and, for sudo = true, passwordless sudo",
                shell.host,
                last_words.trim().trim_end_matches('.').escape_debug()
            )),
            None => HostError::Unreachable(format!("no shell starts on {}. Check the user's login shell", shell.host)),
        })
    }

    /// The braces keep a script that is cut off on its way from running at all.
    fn wrap(&self, script: &str, redirection: &str, afterwards: &str) -> String {
        let marker = &self.marker;
        format!(
            "{{ {{ errors=$( (\n{script}\n) {redirection} 2>&1 >&3 3>&-); code=$?; }} 3>&1\n\
             printf '%s\\n%s %s%s\\n' {marker} \"$code\" \"$errors\" {marker}\n{afterwards}\n}}\n"
        )
    }

    async fn send(&mut self, bytes: &[u8]) -> Result<(), HostError> {
        let sent = async { self.stream.write_all(bytes).await.and(self.stream.flush().await) };
        sent.await.map_err(|_| self.lost())
    }

    async fn read_output(&mut self) -> Result<Output> {
        let stdout = self.read_to_marker().await?;
        let trailer = String::from_utf8_lossy(&self.read_to_marker().await?).into_owned();
        let (code, stderr) = trailer.split_once(' ').ok_or_else(|| self.lost())?;
        Ok(Output { exit_code: code.parse().map_err(|_| self.lost())?, stdout, stderr: stderr.into() })
    }

    /// Gives what comes before the next marker.
    async fn read_to_marker(&mut self) -> Result<Vec<u8>> {
        let (line, mut searched) = (format!("{}\n", self.marker), 0);
        loop {
            if let Some(offset) = memchr::memmem::find(&self.received[searched..], line.as_bytes()) {
                let rest = self.received.split_off(searched + offset + line.len());
                self.received.truncate(searched + offset);
                return Ok(std::mem::replace(&mut self.received, rest));
            }
            anyhow::ensure!(self.received.len() <= LARGEST_OUTPUT, OutputTooLarge);
            searched = self.received.len().saturating_sub(line.len());
            self.received.reserve(32 << 10);
            if !matches!(self.stream.read_buf(&mut self.received).await, Ok(1..)) {
                return Err(self.lost().into());
            }
        }
    }

    fn lost(&self) -> HostError {
        HostError::Unreachable(format!("the shell on {} ended during a command", self.host))
    }
}

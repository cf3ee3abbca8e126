//! A Terraform command in the background, to be killed or interrupted at an exact point.

use super::terraform::{Said, Terraform, cli_configuration};
use super::wrapper::Wrapper;
use super::{eventually, provider, read, run, write};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

impl Terraform {
    /// Starts a command in a process group of its own, as a terminal would.
    pub fn start(&self, arguments: &str) -> Running {
        std::fs::remove_file(self.directory.join("log")).ok();
        let output = std::fs::File::create(self.directory.join("output")).unwrap();
        let child = self
            .command(arguments)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .spawn()
            .unwrap();
        Running { child, terraform: self.clone(), frozen: None }
    }

    /// Returns with the provider frozen at the log line that holds the last of `phrases`, which must come in order, each
    /// in a line of its own. A step is logged just before it begins, and a Docker call such as `POST …/stop took` just
    /// after its answer. Clocks run on meanwhile, so a long freeze costs the provider its lease.
    #[track_caller]
    pub fn run_until(&self, arguments: &str, phrases: &[&str]) -> Running {
        let wrapper = self.wrapper();
        wrapper.freeze_at(phrases);
        write(wrapper.0.join("terraformrc"), cli_configuration(&wrapper.0));
        let mut running = self
            .clone()
            .with_env("TF_CLI_CONFIG_FILE", wrapper.0.join("terraformrc").display())
            .with_env("TF_LOG_PROVIDER", "trace")
            .with_env("LAB_PROVIDER", provider())
            .start(arguments);
        running.await_freeze();
        running
    }

    #[track_caller]
    pub fn apply_until(&self, phrases: &[&str]) -> Running {
        self.run_until("apply -auto-approve", phrases)
    }

    #[track_caller]
    pub fn kill_at(&self, phrase: &str) {
        self.apply_until(&[phrase]).kill();
    }

    fn wrapper(&self) -> Wrapper {
        Wrapper::install(self.directory.join("wrapper"))
    }
}

#[must_use = "dropping it kills the command"]
pub struct Running {
    pub child: Child,
    terraform: Terraform,
    /// The provider's process, while it is frozen.
    frozen: Option<Pid>,
}

impl Running {
    #[track_caller]
    fn await_freeze(&mut self) {
        let wrapper = self.terraform.wrapper();
        eventually(&format!("the provider to log {:?}", wrapper.phrases()), || {
            self.frozen = wrapper.frozen();
            self.frozen.is_some() || self.has_ended()
        });
        assert!(self.frozen.is_some(), "the run ended before {:?}:\n{}", wrapper.phrases(), self.output());
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    fn output(&self) -> String {
        read(self.terraform.directory.join("output"))
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Lets the provider continue, and does not wait for it.
    pub fn thaw(&mut self) {
        if let Some(process) = self.frozen.take() {
            kill(process, Signal::SIGCONT).unwrap();
        }
    }

    /// Lets a frozen provider continue until it has logged further phrases.
    #[track_caller]
    pub fn resume_until(mut self, phrases: &[&str]) -> Self {
        assert!(self.frozen.is_some(), "the provider is not frozen");
        self.terraform.wrapper().freeze_at(phrases);
        self.thaw();
        self.await_freeze();
        self
    }

    /// Lets the provider continue if it is frozen, and waits for the end.
    pub fn resume(mut self) -> Said {
        self.thaw();
        Said { code: self.child.wait().unwrap().code().unwrap_or(-1), text: self.output() }
    }

    /// Kills Terraform and the provider at once.
    pub fn kill(self) {
        drop(self);
    }

    /// Sends Ctrl-C as a terminal does, and waits for the end.
    #[track_caller]
    pub fn interrupt(mut self) -> Said {
        self.press_ctrl_c();
        self.resume()
    }

    /// The provider stays frozen. It obeys Terraform's Stop call and not the signal, so this waits until that call lies
    /// in its socket.
    #[track_caller]
    pub fn press_ctrl_c(&mut self) {
        let process = self.frozen.expect("the provider is not frozen");
        let before = unread_bytes(process);
        killpg(self.group(), Signal::SIGINT).unwrap();
        eventually("Terraform to call Stop", || unread_bytes(process) > before);
    }
}

/// What Terraform has sent to the provider, and the provider has not read.
fn unread_bytes(process: Pid) -> usize {
    let sockets = run(Command::new("ss").args(["--unix", "--processes", "--no-header"]));
    let ours = sockets.lines().filter(|line| line.contains("/plugin ") && line.contains(&format!("pid={process},")));
    ours.map(|line| line.split_whitespace().nth(2).unwrap().parse::<usize>().unwrap()).sum()
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            killpg(self.group(), Signal::SIGKILL).ok();
            self.child.wait().ok();
        }
    }
}

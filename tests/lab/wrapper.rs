//! Stands between Terraform and the provider, to freeze the provider at a line of its log.
//!
//! The provider's stderr is a pipe on which every write raises SIGSTOP, so the kernel stops it inside the write. The
//! wrapper reads the line, and lets the provider continue unless it is the awaited one.

use super::{PROVIDER_NAME, provider, read, write};
use nix::libc;
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

// From Linux's fcntl.h, since the libc crate lacks them.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;

/// The directory that holds the wrapper, and the files through which a test talks to it. Terraform starts the provider
/// several times in one command, so the phrases cannot live in one process.
pub struct Wrapper(pub PathBuf);

impl Wrapper {
    pub fn install(directory: PathBuf) -> Self {
        std::fs::create_dir_all(&directory).unwrap();
        // This path stays valid when a build replaces the file.
        std::os::unix::fs::symlink(format!("/proc/{}/exe", std::process::id()), directory.join(PROVIDER_NAME)).ok();
        Self(directory)
    }

    pub fn freeze_at(&self, phrases: &[&str]) {
        assert!(!phrases.is_empty(), "there is no phrase to freeze at");
        std::fs::remove_file(self.0.join("frozen")).ok();
        write(self.0.join("phrases"), phrases.join("\n"));
    }

    /// Those that have not been logged yet.
    pub fn phrases(&self) -> Vec<String> {
        read(self.0.join("phrases")).lines().map(String::from).collect()
    }

    /// The provider's process, once it has logged the last phrase.
    pub fn frozen(&self) -> Option<Pid> {
        std::fs::read_to_string(self.0.join("frozen")).ok()?.parse().ok().map(Pid::from_raw)
    }

    /// Ticks off the next phrase if the line holds it, and says whether that was the last.
    fn is_last(&self, line: &[u8]) -> bool {
        let entry: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
        let (message, phrases) = (entry["@message"].as_str().unwrap_or_default(), self.phrases());
        let matches = phrases.first().is_some_and(|phrase| message.contains(phrase));
        if matches {
            write(self.0.join("phrases"), phrases[1..].join("\n"));
        }
        matches && phrases.len() == 1
    }

    /// Gives the provider's exit code.
    fn run(&self) -> i32 {
        let (mut log, stderr) = std::io::pipe().unwrap();
        let pipe = log.as_raw_fd();
        let prepare = move || {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            stop_on_write(pipe, Pid::this())
        };
        // SAFETY: `prepare` makes only system calls.
        let child = unsafe { Command::new(provider()).stderr(stderr).pre_exec(prepare).spawn() };
        let process = Pid::from_raw(child.unwrap().id() as i32);
        // SAFETY: No handler runs. Ctrl-C reaches the whole process group, and is the provider's to deal with.
        unsafe { signal(Signal::SIGINT, SigHandler::SigIgn) }.unwrap();

        let (mut unread, mut readers) = (vec![], BTreeMap::new());
        loop {
            let status = waitpid(process, Some(WaitPidFlag::WUNTRACED)).unwrap();
            // The pipe does not block, so this ends with an error once it is empty.
            log.read_to_end(&mut unread).ok();
            let mut has_come = false;
            while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = unread.drain(..=end).collect();
                std::io::stderr().write_all(&line).ok();
                has_come |= self.is_last(&line);
            }
            match status {
                WaitStatus::Stopped(..) => add_readers(process, pipe, &mut readers),
                WaitStatus::Exited(_, code) => return code,
                _ => return 1,
            }
            if has_come {
                write(self.0.join("frozen"), process.to_string());
            } else {
                kill(process, Signal::SIGCONT).ok();
            }
        }
    }
}

/// A signal goes to one thread, and the thread that wrote would run on until that one is scheduled. So each thread
/// gets a reader of its own to stop it.
fn add_readers(process: Pid, pipe: RawFd, readers: &mut BTreeMap<Pid, File>) {
    for task in std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten() {
        let thread = Pid::from_raw(task.file_name().to_string_lossy().parse().unwrap());
        readers.entry(thread).or_insert_with(|| {
            let reader = File::open(format!("/proc/self/fd/{pipe}")).unwrap();
            stop_on_write(reader.as_raw_fd(), thread).unwrap();
            reader
        });
    }
}

fn stop_on_write(reader: RawFd, thread: Pid) -> std::io::Result<()> {
    let owner = [F_OWNER_TID, thread.as_raw()];
    // SAFETY: `owner` has the layout of `struct f_owner_ex`, and the other arguments are integers.
    let failed = unsafe {
        libc::fcntl(reader, F_SETOWN_EX, owner.as_ptr()) == -1
            || libc::fcntl(reader, F_SETSIG, libc::SIGSTOP) == -1
            || libc::fcntl(reader, libc::F_SETFL, libc::O_ASYNC | libc::O_NONBLOCK) == -1
    };
    if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

/// Does not return if this program was started under the provider's name. Call it first in `main`.
pub fn run_if_started_as_provider() {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if program.ends_with(PROVIDER_NAME) {
        std::process::exit(Wrapper(program.parent().unwrap_or(Path::new(".")).into()).run());
    }
}

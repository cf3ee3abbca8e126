//! What happened on the hosts, by their own account: the runtimes' events, and the faults that the lab caused.

use super::Lab;
use super::journal::Journal;
use serde_json::Value;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// `{"type": ["container"], "event": ["start", "die", "pause", "unpause"]}`
const FILTERS: &str =
    "%7B%22type%22:[%22container%22],%22event%22:[%22start%22,%22die%22,%22pause%22,%22unpause%22]%7D";
/// A test may have frozen a Docker. Its events come through the stream once it runs again.
const DOCKER_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Event {
    pub time: SystemTime,
    pub host: usize,
    pub action: Action,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Start(Container),
    Die(Container),
    Pause(Container),
    Unpause(Container),
    Unplug,
    Plug,
    Boot,
    PowerOff,
}

impl std::fmt::Display for Action {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Start(container) => write!(formatter, "start {}", container.name),
            Self::Die(container) => write!(formatter, "die {}", container.name),
            Self::Pause(container) => write!(formatter, "pause {}", container.name),
            Self::Unpause(container) => write!(formatter, "unpause {}", container.name),
            Self::Unplug => write!(formatter, "unplug"),
            Self::Plug => write!(formatter, "plug"),
            Self::Boot => write!(formatter, "boot"),
            Self::PowerOff => write!(formatter, "power off"),
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Container {
    pub(super) id: String,
    pub(super) name: String,
    /// A container that somebody else made has no such label.
    pub member: Option<String>,
}

impl Event {
    /// Leaves out the provider's helper containers.
    fn parse(host: usize, line: &str) -> Option<Self> {
        let event: Value = serde_json::from_str(line).ok()?;
        let attribute = |name: &str| event["Actor"]["Attributes"][name].as_str().map(String::from);
        if attribute("io.flexkube.helper").is_some() {
            return None;
        }
        let id = event["Actor"]["ID"].as_str()?.into();
        let container = Container { id, name: attribute("name")?, member: attribute("io.flexkube.member") };
        let action = match event["Action"].as_str()? {
            "start" => Action::Start(container),
            "die" => Action::Die(container),
            "pause" => Action::Pause(container),
            "unpause" => Action::Unpause(container),
            _ => return None,
        };
        Some(Self { time: UNIX_EPOCH + Duration::from_nanos(event["timeNano"].as_u64()?), host, action })
    }
}

/// The hosts, as the events so far have left them.
#[derive(Default)]
pub struct Hosts {
    /// By host and container ID, without those that are paused.
    running: BTreeMap<(usize, String), Container>,
    unplugged: BTreeSet<usize>,
}

impl Hosts {
    pub fn apply(&mut self, Event { host, action, .. }: &Event) {
        match action {
            Action::Start(container) | Action::Unpause(container) => {
                self.running.insert((*host, container.id.clone()), container.clone());
            }
            Action::Die(container) | Action::Pause(container) => {
                self.running.remove(&(*host, container.id.clone()));
            }
            Action::Unplug => {
                self.unplugged.insert(*host);
            }
            Action::Plug | Action::Boot => {
                self.unplugged.remove(host);
            }
            Action::PowerOff => self.running.retain(|(other, _), _| other != host),
        }
    }

    /// The containers that run and can be reached, with their hosts.
    pub fn up(&self) -> impl Iterator<Item = (usize, &Container)> {
        let running = self.running.iter().map(|((host, _), container)| (*host, container));
        running.filter(|(host, _)| !self.unplugged.contains(host))
    }
}

#[derive(Default)]
pub struct Events {
    /// A set, because an event may be read twice.
    seen: Mutex<BTreeSet<Event>>,
    /// Docker's socket on each host that is on.
    sockets: Mutex<BTreeMap<usize, PathBuf>>,
    /// Of each host that is on, and has booted systemd.
    journals: Mutex<BTreeMap<usize, Journal>>,
}

thread_local! {
    /// Those of the lab that this thread is in.
    pub(super) static CURRENT: RefCell<Option<Arc<Events>>> = const { RefCell::new(None) };
}

impl Events {
    pub(super) fn note(&self, host: usize, action: Action) {
        if action == Action::PowerOff {
            self.sockets.lock().unwrap().remove(&host);
            self.journals.lock().unwrap().remove(&host);
        }
        self.seen.lock().unwrap().insert(Event { time: SystemTime::now(), host, action });
    }

    /// Streams a host's events until it is powered off. Docker replays its recent events to a new connection, so those
    /// from while it starts or restarts are not lost.
    pub(super) fn follow(self: &Arc<Self>, host: usize, socket: PathBuf) {
        self.sockets.lock().unwrap().insert(host, socket.clone());
        let events = self.clone();
        std::thread::spawn(move || {
            while events.sockets.lock().unwrap().get(&host) == Some(&socket) {
                events.read(host, get(&socket, &format!("/events?filters={FILTERS}&since=1"), None));
                std::thread::sleep(Duration::from_millis(50));
            }
        });
    }

    pub(super) fn follow_journal(&self, host: usize, home: PathBuf, init: u32) {
        self.journals.lock().unwrap().insert(host, Journal { home, init });
    }

    fn read(&self, host: usize, lines: impl Iterator<Item = String>) {
        for event in lines.filter_map(|line| Event::parse(host, &line)) {
            self.seen.lock().unwrap().insert(event);
        }
    }

    /// A time after the events of every Docker call that has returned. All events up to it have been read.
    pub(super) fn catch_up(&self) -> SystemTime {
        let (sockets, mut hosts) = (self.sockets.lock().unwrap().clone(), Hosts::default());
        self.seen.lock().unwrap().iter().for_each(|event| hosts.apply(event));
        // Docker may answer a stop just before it logs the death, but holds the container's lock until it has.
        for (host, id) in hosts.running.keys() {
            if let Some(socket) = sockets.get(host) {
                get(socket, &format!("/containers/{id}/json"), Some(DOCKER_PATIENCE)).for_each(drop);
            }
        }
        let now = SystemTime::now();
        let until = now.duration_since(UNIX_EPOCH).unwrap();
        let path = format!("/events?filters={FILTERS}&since=1&until={}.{:09}", until.as_secs(), until.subsec_nanos());
        for (host, socket) in sockets {
            self.read(host, get(&socket, &path, Some(DOCKER_PATIENCE)));
        }
        let journals = self.journals.lock().unwrap().clone();
        for (host, journal) in journals {
            let events = journal.events(host);
            self.seen.lock().unwrap().extend(events);
        }
        now
    }

    /// In order of time.
    pub(super) fn all(&self) -> Vec<Event> {
        self.catch_up();
        self.seen.lock().unwrap().iter().cloned().collect()
    }
}

/// The lines of Docker's answer, headers included, or none if it is down. HTTP/1.0 keeps the body free of chunks.
fn get(socket: &Path, path: &str, patience: Option<Duration>) -> impl Iterator<Item = String> + use<> {
    let stream = UnixStream::connect(socket).and_then(|mut stream| {
        stream.set_read_timeout(patience)?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).map(|()| stream)
    });
    stream.into_iter().flat_map(|stream| BufReader::new(stream).lines().map_while(Result::ok))
}

/// A moment, from which to ask what has happened since.
#[derive(Clone, Copy)]
pub struct Mark(SystemTime);

impl Lab {
    pub fn mark(&self) -> Mark {
        Mark(self.events.catch_up())
    }

    /// The member of each container that started, in order. One that somebody else made goes by its container's name.
    pub fn started_since(&self, mark: Mark) -> Vec<String> {
        self.names_since(mark, |action| if let Action::Start(container) = action { Some(container) } else { None })
    }

    /// Like `started_since`, for containers that were stopped or killed, or that exited.
    pub fn stopped_since(&self, mark: Mark) -> Vec<String> {
        self.names_since(mark, |action| if let Action::Die(container) = action { Some(container) } else { None })
    }

    fn names_since(&self, mark: Mark, pick: fn(Action) -> Option<Container>) -> Vec<String> {
        let since = self.events.all().into_iter().filter(|event| event.time > mark.0);
        since.filter_map(|event| pick(event.action)).map(|one| one.member.unwrap_or(one.name)).collect()
    }
}

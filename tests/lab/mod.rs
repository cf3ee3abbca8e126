//! A lab of separate hosts, each with its own network, sshd, and Docker or systemd. It needs root.
//!
//! A lab moves the thread that makes it into a new network namespace, so every lab has the same addresses, several
//! run side by side, and nothing that a test starts can reach beyond its lab.

pub mod backups;
pub mod events;
mod journal;
pub mod load;
mod quorum;
pub mod running;
pub mod s3;
pub mod secrets;
pub mod systemd;
pub mod terraform;
pub mod wrapper;

use events::{Action, Events};
use nix::sched::{CloneFlags, unshare};
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

pub const PROJECT: &str = env!("CARGO_MANIFEST_DIR");
/// Cargo gives the library's own tests, which use only the hosts, neither a provider nor a directory.
pub const BUILT_PROVIDER: &str = match option_env!("CARGO_BIN_EXE_terraform-provider-flexkube") {
    Some(path) => path,
    None => "",
};
const PROVIDER_NAME: &str = "terraform-provider-flexkube";
const SUITES: [&str; 3] = ["bookworm", "trixie", "forky"];

/// Debian's three builds of etcd, oldest first: a 3.4, and two of 3.5.
pub static VERSIONS: LazyLock<[String; 3]> =
    LazyLock::new(|| SUITES.map(|suite| read(format!("{PROJECT}/.tools/etcd/{suite}/version")).trim().to_owned()));

/// The provider under test: the one that was just built, unless `LAB_PROVIDER` names another.
pub fn provider() -> &'static str {
    static PATH: LazyLock<String> = LazyLock::new(|| {
        let path = std::env::var("LAB_PROVIDER").ok().filter(|path| !path.is_empty()).unwrap_or(BUILT_PROVIDER.into());
        let path = std::fs::canonicalize(&path).unwrap_or_else(|error| panic!("the provider {path}: {error}"));
        path.display().to_string()
    });
    &PATH
}

/// Settings for Terraform's and Docker's Go runtime, with which many labs on few cores take less CPU. A benchmark has none.
pub static GO_SETTINGS: OnceLock<[(&str, &str); 2]> = OnceLock::new();

pub fn go_settings() -> impl Iterator<Item = (&'static str, &'static str)> {
    GO_SETTINGS.get().into_iter().flatten().copied()
}

pub fn image(index: usize) -> String {
    format!("lab/etcd:v{}", VERSIONS[index])
}

/// A program of the newest etcd.
pub fn etcd_tool(name: &str) -> Command {
    Command::new(format!("{PROJECT}/.tools/etcd/forky/root/usr/local/bin/{name}"))
}

/// Where a host finds Docker's programs. Hosts alternate between a recent Docker and the machine's own, unless
/// `LAB_DOCKER` names one of them.
fn search_path(host: usize) -> String {
    let recent = match std::env::var("LAB_DOCKER").unwrap_or_default().as_str() {
        "recent" => true,
        "own" => false,
        "" | "both" => host % 2 == 1,
        other => panic!("LAB_DOCKER is {other:?}, and must be recent, own or both"),
    };
    let (own, programs) = (std::env::var("PATH").unwrap(), format!("{PROJECT}/.tools/docker/bin"));
    assert!(Path::new(&programs).exists(), "{programs} is missing: run scripts/tools.sh test");
    if recent { format!("{programs}:{own}") } else { own }
}

pub fn ip(host: usize) -> String {
    format!("10.77.0.{}", 10 + host)
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(&path, content).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()));
}

/// Gives what the command printed, and fails the test if the command does.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let printed = String::from_utf8_lossy(&output.stdout).trim().to_owned();
    assert!(output.status.success(), "{command:?} failed:\n{printed}\n{}", String::from_utf8_lossy(&output.stderr));
    printed
}

#[track_caller]
pub fn shell(script: &str) -> String {
    run(Command::new("bash").args(["-euo", "pipefail", "-c", script]))
}

/// The limit only keeps a broken test from hanging.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// A process that ends with the test.
pub struct Daemon(pub Child);

impl Daemon {
    pub fn start(command: &Command, log: &Path) -> Self {
        let log = std::fs::File::options().create(true).append(true).open(log).unwrap();
        let mut tied = Command::new("setpriv");
        tied.args(["--pdeathsig", "KILL"]).arg(command.get_program()).args(command.get_args());
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => tied.env(name, value),
                None => tied.env_remove(name),
            };
        }
        tied.current_dir(command.get_current_dir().unwrap_or(Path::new("/")));
        Self(tied.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap())
    }

    pub fn signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

static GROUND: OnceLock<PathBuf> = OnceLock::new();

static OUTSIDE: OnceLock<std::fs::File> = OnceLock::new();

fn in_network<T: Send>(network: &std::fs::File, work: impl FnOnce() -> T + Send) -> T {
    let events = events::CURRENT.with_borrow(Clone::clone);
    let entered = || {
        events::CURRENT.set(events);
        nix::sched::setns(network, CloneFlags::CLONE_NEWNET).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(entered).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `work` in the network that the tests were started in.
pub fn outside<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    in_network(OUTSIDE.get().unwrap(), work)
}

/// Mounts the memory that all labs live in, seen by this process alone. Call it before any thread starts.
pub fn prepare() {
    unshare(CloneFlags::CLONE_NEWNS).expect("the lab needs root");
    let ground = Path::new(PROJECT).join(option_env!("CARGO_TARGET_TMPDIR").unwrap_or("target/tmp")).join("lab");
    std::fs::create_dir_all(&ground).unwrap();
    run(Command::new("mount").args(["--make-rprivate", "/"]));
    run(Command::new("mount").args(["-t", "tmpfs", "-o", "mode=755,size=80%", "tmpfs"]).arg(&ground));
    OUTSIDE.set(std::fs::File::open("/proc/self/ns/net").unwrap()).unwrap();
    GROUND.set(ground.clone()).unwrap();
    // Images are imported once, and every host starts with links to their files.
    let seed = Lab::new(1);
    for suite in SUITES {
        run(Command::new(format!("{PROJECT}/scripts/etcd-image.sh"))
            .args([suite, "lab/etcd"])
            .env("DOCKER_HOST", seed.docker_host(1)));
    }
    std::fs::create_dir(ground.join("images")).unwrap();
    run(Command::new("cp")
        .arg("-al")
        .args(["image", "overlay2"].map(|part| seed.home(1).join("lib/docker").join(part)))
        .arg(ground.join("images")));
    std::fs::create_dir(ground.join("programs")).unwrap();
    for (suite, version) in SUITES.iter().zip(&*VERSIONS) {
        run(Command::new("cp")
            .arg("-a")
            .arg(format!("{PROJECT}/.tools/etcd/{suite}/root/usr/local/bin"))
            .arg(ground.join("programs").join(version)));
    }
}

pub struct Lab {
    /// Each host's `unshare`, and its init as we see it. Hosts count from 1.
    hosts: RefCell<Vec<Option<(Daemon, u32)>>>,
    events: Arc<Events>,
    name: String,
    directory: tempfile::TempDir,
    init_system: InitSystem,
}

#[derive(Clone, Copy, PartialEq)]
enum InitSystem {
    /// A script that starts sshd and Docker.
    Script,
    Systemd,
}

impl Lab {
    pub fn new(hosts: usize) -> Self {
        Self::start(hosts, InitSystem::Script)
    }

    fn start(hosts: usize, init_system: InitSystem) -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("the lab needs root");
        let directory =
            tempfile::Builder::new().prefix("").tempdir_in(GROUND.get().expect("prepare() comes first")).unwrap();
        let name = directory.path().file_name().unwrap().to_string_lossy().to_lowercase();
        let events = Arc::<Events>::default();
        events::CURRENT.set(Some(events.clone()));
        let lab =
            Self { hosts: RefCell::new((0..hosts).map(|_| None).collect()), events, name, directory, init_system };
        shell(
            "ip link set lo up; ip link add lab type bridge; ip addr add 10.77.0.1/24 dev lab; ip addr add fd77::1/64 dev lab nodad; ip link set lab up",
        );
        lab.keygen("id", "-t ed25519");
        for host in 1..=hosts {
            let home = lab.home(host);
            write(home.join("authorized_keys"), read(lab.file("id.pub")));
            lab.keygen(&format!("h{host}/host_key"), "-t ed25519");
            write(
                home.join("sshd_config"),
                "Include /run/lab/sshd_extra*\nHostKey /run/lab/host_key\nAuthorizedKeysFile /run/lab/authorized_keys\nStrictModes no\nPermitRootLogin yes\nUsePAM yes\n",
            );
            write(
                home.join("etc/hosts"),
                (1..=hosts).map(|other| format!("{} h{other}.lab\n", ip(other))).collect::<String>()
                    + "127.0.0.1 localhost\n",
            );
            std::fs::create_dir_all(home.join("lib")).unwrap();
            let images = GROUND.get().unwrap().join("images");
            if images.exists() {
                run(Command::new("cp").arg("-al").arg(images).arg(home.join("lib/docker")));
            }
        }
        lab.boot(&(1..=hosts).collect::<Vec<_>>());
        lab
    }

    /// The number of hosts.
    pub fn size(&self) -> usize {
        self.hosts.borrow().len()
    }

    /// A path in the lab's own directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn keygen(&self, name: &str, options: &str) -> PathBuf {
        shell(&format!("ssh-keygen -q -N '' {options} -f '{}'", self.file(name).display()));
        self.file(name)
    }

    /// What the host sees as `/run/lab`.
    pub fn home(&self, host: usize) -> PathBuf {
        self.file(&format!("h{host}"))
    }

    fn init(&self, host: usize) -> u32 {
        self.hosts.borrow()[host - 1].as_ref().expect("the host is off").1
    }

    /// One of the host's files, as we see it.
    pub fn path(&self, host: usize, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init(host)).into()
    }

    pub fn boot(&self, hosts: &[usize]) {
        for &host in hosts {
            self.events.note(host, Action::Boot);
            let mut command = Command::new("unshare");
            command
                .args(["-n", "-m", "-p", "-u", "-f", "--mount-proc", "--kill-child"])
                .arg(format!("{PROJECT}/tests/lab/host.sh"))
                .env("PATH", search_path(host))
                .envs(go_settings());
            command.arg(self.home(host)).arg(format!("{}-{host}", self.name));
            let daemon = Daemon::start(
                command.args((self.init_system == InitSystem::Systemd).then_some("systemd")),
                &self.home(host).join("init.log"),
            );
            let (pid, mut init) = (daemon.0.id(), None);
            eventually("a host's init", || {
                init = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
                    .ok()
                    .and_then(|children| children.trim().parse().ok());
                init.is_some()
            });
            let (init, address, last) = (init.unwrap(), ip(host), 10 + host);
            shell(&format!(
                "ip link add h{host} type veth peer name eth0 address 02:00:00:00:00:{last} netns {init}; ip link set h{host} master lab up
                 nsenter -t {init} -n sh -ec 'ip addr add {address}/24 dev eth0; ip addr add fd77::{last}/64 dev eth0 nodad; ip link set eth0 up'"
            ));
            self.hosts.borrow_mut()[host - 1] = Some((daemon, init));
        }
        for &host in hosts {
            let socket = self.path(host, "/run/docker.sock");
            if self.init_system == InitSystem::Systemd {
                self.await_systemd(host);
            } else {
                eventually("a host's Docker", || {
                    self.path(host, "/run/lab").exists() && std::os::unix::net::UnixStream::connect(&socket).is_ok()
                });
                self.docker(host, "version");
            }
            self.events.follow(host, socket);
        }
    }

    /// `settings` is the daemon's new configuration, in JSON.
    pub fn restart_docker(&self, host: usize, settings: &str) {
        write(self.home(host).join("docker.json"), settings);
        self.on(
            host,
            "daemon=$(cat /run/docker.pid); kill $daemon; tail --pid=$daemon -s 0.1 -f /dev/null; kill -USR1 1",
        );
        eventually("Docker to restart", || {
            std::os::unix::net::UnixStream::connect(self.path(host, "/run/docker.sock")).is_ok()
        });
        self.docker(host, "version");
    }

    /// Pulls the plug.
    pub fn power_off(&self, host: usize) {
        self.events.catch_up();
        shell(&format!("ip link del h{host}"));
        self.events.note(host, Action::Unplug);
        let (daemon, init) = self.hosts.borrow_mut()[host - 1].take().unwrap();
        drop(daemon);
        eventually("a host to die", || !Path::new(&format!("/proc/{init}/root/run")).exists());
        self.events.note(host, Action::PowerOff);
    }

    /// It runs on, but nothing reaches it.
    pub fn unplug(&self, host: usize) {
        shell(&format!("ip link set h{host} down"));
        self.events.note(host, Action::Unplug);
    }

    pub fn plug(&self, host: usize) {
        self.events.note(host, Action::Plug);
        shell(&format!("ip link set h{host} up; ip neigh flush all"));
    }

    /// Runs `work` in the host's network, with our own files.
    pub fn beside<T: Send>(&self, host: usize, work: impl FnOnce() -> T + Send) -> T {
        in_network(&std::fs::File::open(format!("/proc/{}/ns/net", self.init(host))).unwrap(), work)
    }

    pub fn command_on(&self, host: usize, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["-t", &self.init(host).to_string(), "-m", "-n", "-p", "-u", program]);
        command
    }

    #[track_caller]
    pub fn on(&self, host: usize, script: &str) -> String {
        run(self.command_on(host, "bash").args(["-euo", "pipefail", "-c", script]))
    }

    pub fn docker_host(&self, host: usize) -> String {
        format!("unix://{}", self.path(host, "/run/docker.sock").display())
    }

    /// The arguments are split at spaces.
    #[track_caller]
    pub fn docker(&self, host: usize, arguments: &str) -> String {
        run(Command::new("docker").args(["-H", &self.docker_host(host)]).args(arguments.split_whitespace()))
    }

    #[track_caller]
    pub fn logs(&self, host: usize, container: &str) -> String {
        shell(&format!("docker -H {} logs {container} 2>&1", self.docker_host(host)))
    }

    pub fn containers(&self, host: usize) -> Vec<String> {
        let mut names: Vec<_> = self.docker(host, "ps -a --format {{.Names}}").lines().map(String::from).collect();
        names.sort();
        names
    }

    /// For while a provider or a supervisor runs, whose helpers come and go with each inventory.
    pub fn lasting_containers(&self, host: usize) -> Vec<String> {
        self.containers(host).into_iter().filter(|name| !name.starts_with("flexkube-helper")).collect()
    }

    /// Changes whenever a container on one of the hosts is restarted or made anew.
    pub fn runs(&self, hosts: &[usize]) -> Vec<String> {
        let of = |&host: &usize| {
            self.docker(
                host,
                &format!("inspect -f {{{{.Id}}}}@{{{{.State.StartedAt}}}} {}", self.lasting_containers(host).join(" ")),
            )
        };
        hosts.iter().map(of).collect()
    }

    /// Settings that win over the lab's own.
    pub fn configure_sshd(&self, host: usize, settings: &str) {
        let starts = || read(self.home(host).join("sshd.log")).matches("Server listening on 0.0.0.0").count();
        let before = starts();
        write(self.home(host).join("sshd_extra"), settings);
        self.on(host, "kill -HUP $(cat /run/sshd.pid)");
        eventually("sshd to restart", || starts() > before);
    }

    /// How many SSH logins the hosts have accepted so far.
    pub fn logins(&self, hosts: &[usize]) -> usize {
        hosts.iter().map(|&host| read(self.home(host).join("sshd.log")).matches("Accepted ").count()).sum()
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        (1..=self.size()).for_each(|host| self.events.note(host, Action::PowerOff));
        let inits: Vec<_> = self.hosts.take().into_iter().flatten().map(|(_, init)| init).collect();
        let deadline = Instant::now() + Duration::from_secs(10);
        while inits.iter().any(|init| Path::new(&format!("/proc/{init}/root/run")).exists())
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        let groups = format!("find /sys/fs/cgroup -depth -type d -path '*/flexkube-lab-{}-*' -delete", self.name);
        Command::new("sh").args(["-c", &groups]).stderr(Stdio::null()).status().ok();
    }
}

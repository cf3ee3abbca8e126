//! Shares SSH connections within the process, among callers that have the same SSH settings and expect the same host
//! key.

use super::config_file::ConfigFiles;
use super::link::{Link, Trusted};
use super::local::Local;
use super::{BASTION, HostError, HostKeys, Ssh};
use crate::support::lock;
use anyhow::Result;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

#[derive(Default)]
pub struct Pool {
    /// The provider's own `ssh` block. It is merged only here, so its secrets never reach a state.
    defaults: OnceLock<Ssh>,
    /// The arguments of that block whose values are not known until the apply.
    unknown_defaults: OnceLock<Vec<String>>,
    config_files: ConfigFiles,
    links: Mutex<HashMap<Ssh, Vec<Arc<Link>>>>,
    pub(super) local: Arc<Local>,
}

impl Pool {
    pub fn set_defaults(&self, defaults: Ssh) {
        self.defaults.set(Ssh { address: None, ..defaults }).ok();
    }

    pub fn set_unknown_defaults(&self, arguments: Vec<String>) {
        self.unknown_defaults.set(arguments).ok();
    }

    /// Fails if `ssh` would inherit a value that is unknown until the apply. Treating a port, bastion or host key as
    /// unset could send the credentials to another machine.
    pub fn check_known(&self, ssh: &Ssh) -> Result<(), HostError> {
        let is_needed = |argument: &&String| match argument.as_str() {
            "address" | "connection_timeout" | "retry_timeout" | "retry_interval" => false,
            "port" => ssh.port.is_none(),
            "user" => ssh.user.is_none(),
            "password" => ssh.password.is_none(),
            "private_key" => ssh.private_key.is_none(),
            "private_key_passphrase" => ssh.private_key_passphrase.is_none(),
            "certificate" => ssh.certificate.is_none(),
            "host_key" => ssh.host_key.is_none(),
            "known_hosts_file" => ssh.known_hosts_file.is_none(),
            "host_key_check" => ssh.host_key_check.is_none(),
            "sudo" => ssh.sudo.is_none(),
            "config_file" => ssh.config_file.is_none(),
            _ => true,
        };
        match self.unknown_defaults.get().into_iter().flatten().find(is_needed) {
            Some(argument) => {
                Err(HostError::Denied(format!("{argument} in the provider block is not known until the apply")))
            }
            None => Ok(()),
        }
    }

    /// Fills in what `ssh` leaves out: from the provider's block, and then from `config_file`.
    pub(super) fn complete(&self, ssh: &Ssh) -> Result<Ssh, HostError> {
        let ssh = ssh.clone().or(self.defaults.get().unwrap_or(&Ssh::default()));
        self.config_files.complete(ssh).map_err(HostError::Denied)
    }

    /// `configured` says that a configuration names the host, which allows trusting its key on first use.
    pub(super) fn link(&self, ssh: Ssh, known: &HostKeys, configured: bool) -> (Arc<Link>, Trusted) {
        let knows_host = known.contains_key(&ssh.endpoint());
        let knows_bastion = ssh.jump().is_some_and(|jump| known.contains_key(&format!("{BASTION}{}", jump.endpoint())));
        let trusted = Trusted { host: configured || knows_host, bastion: configured || knows_bastion };
        (self.link_through_bastions(ssh, known, ""), trusted)
    }

    /// The name of a key in `known` has one `BASTION` in its `prefix` for each hop before the host.
    fn link_through_bastions(&self, ssh: Ssh, known: &HostKeys, prefix: &str) -> Arc<Link> {
        let bastion = ssh.jump().map(|jump| self.link_through_bastions(jump, known, &format!("{prefix}{BASTION}")));
        let first_seen = known.get(&format!("{prefix}{}", ssh.endpoint()));
        self.find_or_add(ssh, first_seen, bastion)
    }

    fn find_or_add(&self, ssh: Ssh, first_seen: Option<&String>, bastion: Option<Arc<Link>>) -> Arc<Link> {
        let ssh = ssh.with_defaults();
        let mut links = lock(&self.links);
        let links = links.entry(ssh.clone()).or_default();
        let same_bastion =
            || links.iter().filter(|link| link.bastion.as_ref().map(Arc::as_ptr) == bastion.as_ref().map(Arc::as_ptr));
        let has_the_key = |link: &&Arc<Link>| {
            link.presented.get().is_some_and(|presented| first_seen.is_none_or(|expected| expected == presented))
        };
        let expects_the_key = |link: &&Arc<Link>| link.first_seen.as_ref() == first_seen;
        if let Some(link) = same_bastion().find(has_the_key).or_else(|| same_bastion().find(expects_the_key)) {
            return link.clone();
        }
        let link = Arc::new(Link::new(ssh, first_seen.cloned(), bastion));
        links.push(link.clone());
        link
    }
}

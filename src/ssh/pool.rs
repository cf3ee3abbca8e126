//! Shares SSH connections within the process, among callers that have the same SSH settings and expect the same host
//! key.

use super::link::{Link, Trusted};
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
    links: Mutex<HashMap<Ssh, Vec<Arc<Link>>>>,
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
            _ => true,
        };
        match self.unknown_defaults.get().into_iter().flatten().find(is_needed) {
            Some(argument) => {
                Err(HostError::Denied(format!("{argument} in the provider block is not known until the apply")))
            }
            None => Ok(()),
        }
    }

    /// `configured` says that a configuration names the host, which allows trusting its key on first use.
    pub(super) fn link(&self, ssh: &Ssh, known: &HostKeys, configured: bool) -> (Arc<Link>, Trusted) {
        let ssh = ssh.clone().or(self.defaults.get().unwrap_or(&Ssh::default()));
        let (jump, host_key) = (ssh.jump(), known.get(&ssh.endpoint()));
        let bastion_key = jump.as_ref().and_then(|jump| known.get(&format!("{BASTION}{}", jump.endpoint())));
        let bastion = jump.map(|jump| self.find_or_add(jump, bastion_key, None));
        let trusted = Trusted { host: configured || host_key.is_some(), bastion: configured || bastion_key.is_some() };
        (self.find_or_add(ssh, host_key, bastion), trusted)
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

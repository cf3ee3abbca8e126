//! Shares SSH connections within the process, among those who log in alike and expect the same host key.

use super::link::{Link, Trusted};
use super::{BASTION, HostKeys, Ssh};
use crate::support::lock;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};

#[derive(Default)]
pub struct Pool {
    /// The provider's own `ssh` block. It is merged only here, so its secrets never reach a state.
    defaults: OnceLock<Ssh>,
    links: Mutex<HashMap<Ssh, Vec<Arc<Link>>>>,
}

impl Pool {
    pub fn set_defaults(&self, defaults: Ssh) {
        self.defaults.set(Ssh { address: None, ..defaults }).ok();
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

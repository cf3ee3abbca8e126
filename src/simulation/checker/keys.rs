//! What must hold of the CA's key, wherever it is kept.

use super::runs::Operation;
use super::{Checker, RunId};
use crate::cluster::config::Spec;
use crate::cluster::record::KeyFile;
use crate::pki::pem::holds_private_key;
use crate::simulation::state::{Instance, State};
use crate::simulation::world::disk::Node;
use crate::simulation::world::{Host, World};
use crate::support::json;

/// Those of this cluster.
pub fn key_files_on(host: &Host, spec: &Spec) -> Vec<KeyFile> {
    let parse = |(path, node): (&String, &Node)| match node {
        Node::File(stored) if path.ends_with(KeyFile::NAME) => KeyFile::parse(&stored.file, &spec.incarnation),
        _ => None,
    };
    host.disk.below("/etc").filter_map(parse).collect()
}

/// Whether somebody who has `spec` can get the key of its CA from this host.
pub fn has_ca_key(host: &Host, spec: &Spec) -> bool {
    let mut cas = key_files_on(host, spec).into_iter().filter_map(|file| file.open(spec)).flat_map(|keys| keys.cas);
    cas.any(|ca| spec.authority.ca.as_ref().is_some_and(|own| own.first().belongs_to(&ca.identity.key)))
}

/// Whether the key that a state with this `spec` withholds is on no host either.
pub fn is_ca_key_lost(world: &World, spec: &Spec) -> bool {
    spec.has_keys_on_hosts()
        && spec.authority.stored_signer().is_some()
        && !world.hosts.values().any(|host| has_ca_key(host, spec))
}

fn is_ca_in_use(world: &World, spec: &Spec) -> bool {
    let mut certificates = world.processes.iter().filter_map(|process| world.peer_certificate(process));
    certificates.any(|own| spec.authority.ca.as_ref().is_some_and(|ca| own.leads_to(ca.first())))
}

impl Checker {
    /// For any side effect. The run may be killed now, and leave the state as it was.
    pub(super) fn check_ca_key_is_kept(&mut self, id: RunId, world: &World) {
        let run = &self.runs[id];
        let may_delete = run.intent.operation == Operation::Destroy || self.has_unfinished_destroy;
        let is_lost = run.intent.spec_in_state.as_ref().is_some_and(|spec| is_ca_key_lost(world, spec));
        let is_lost_for_newer_state = run.newer_spec.as_ref().is_some_and(|spec| {
            is_ca_key_lost(world, spec) && is_ca_in_use(world, spec) && !self.has_had_fault_since(run.began)
        });
        if is_lost_for_newer_state && !may_delete {
            self.fail("the key of the CA in use is nowhere");
        } else if is_lost && !run.began_without_ca_key && !may_delete && self.is_alone_since_its_start(id) {
            self.fail("the CA's key is nowhere");
        }
    }

    /// For an apply that has succeeded, and whose state will have `spec`.
    pub fn check_ca_key_is_stored(&mut self, id: RunId, spec: &Spec, world: &World) {
        if is_ca_key_lost(world, spec) && self.is_alone_since_its_start(id) {
            self.fail("the CA's key is nowhere once the state is saved");
        }
    }

    fn is_alone_since_its_start(&self, id: RunId) -> bool {
        !self.has_had_fault_since(self.runs[id].began) && !self.has_had_stale_effect()
    }

    pub fn check_saved_state(&mut self, state: &State) {
        self.saved_spec = state.cluster.as_ref().map(|cluster| cluster.spec.clone());
        let instances = state.cluster.iter().chain(state.members.values());
        let mut without_keys = instances.filter(|instance| instance.spec.has_keys_on_hosts());
        let has_key = |Instance { spec, private }: &Instance| {
            let attempt = private.attempt.as_deref().and_then(|attempt| Spec::from_access(attempt).ok());
            holds_private_key(&json(&(spec, private, attempt)))
        };
        if without_keys.any(has_key) {
            self.fail("a private key is in the state");
        }
    }
}

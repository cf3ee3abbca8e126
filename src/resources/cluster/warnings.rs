//! The warnings that a cluster's plan gives when its data or its CA will be replaced, or its data deleted or exposed.

use crate::backup::Point;
use crate::cluster::config::Spec;
use crate::cluster::config::input::{Restore, Source};
use crate::cluster::config::placement::Hints;
use crate::pki::Identity;
use crate::plugin::{Diagnostics, Value};

pub fn warn_of_restore(diags: &mut Diagnostics, name: &str, restore: &Restore) {
    let detail = match &restore.source {
        Source::Backup(backup) => format!(
            "Every member stops, and starts again from {backup}. All writes since then are lost. The old data stays on disk."
        ),
        Source::Member(member) => format!(
            "The cluster is rebuilt from {member}, under a new cluster ID. Writes that {member} missed are lost. Members that \
             cannot be reached cannot be stopped, so their hosts must stay off until their containers are removed."
        ),
    };
    diags.warn(format!("The data of the cluster {name} will be replaced"), detail);
}

/// For a new cluster, whose plan would not show otherwise that it leaves the later changes of its backup out.
pub fn warn_of_earlier_point(diags: &mut Diagnostics, name: &str, restore: Option<&Restore>) {
    if let Some(Restore { source: Source::Backup(backup), .. }) = restore
        && backup.point != Point::Latest
    {
        diags.warn(
            format!("The cluster {name} will start at an earlier point"),
            format!("It gets the data of {backup}."),
        );
    }
}

pub fn warn_of_unfinished_restore(diags: &mut Diagnostics, name: &str, id: &str) {
    let detail = format!(
        "The restore {id:?} was interrupted after it began to stop members, so any apply finishes it. Later writes are lost. The old data stays on disk."
    );
    diags.warn(format!("The data of the cluster {name} will be replaced"), detail);
}

pub fn warn_of_unknown_restore(diags: &mut Diagnostics, name: &str) {
    let detail = "The restore block is not known until the apply. If its id is new, every member stops and starts again from it, and later writes are lost.";
    diags.warn(format!("The data of the cluster {name} may be replaced"), detail);
}

pub fn warn_of_emptying(diags: &mut Diagnostics, spec: &Spec, purge_data: Value<bool>) {
    let data = match purge_data {
        Value::Known(true) => "purge_data is set, so all of its data is deleted.",
        Value::Unknown => "All of its data is deleted if purge_data turns out to be true.",
        Value::Known(false) | Value::Null => "Its data stays on the hosts.",
    };
    let mut detail = format!("It has no members left, so all of its containers are removed. {data}");
    if spec.has_keys_on_hosts() && spec.authority.stored_signer().is_some() {
        detail += " The key of its CA is deleted from the hosts, so it gets a new CA if it gets members again.";
    }
    diags.warn(format!("The cluster {} will stop", spec.name), detail);
}

/// The plan of a destroy lists `purge_data` among all the other arguments, where it is easy to miss.
pub fn warn_of_purge(diags: &mut Diagnostics, spec: &Spec) {
    if spec.purge_data && !spec.members.is_empty() {
        let detail = "purge_data is set, so nothing is left on the hosts to resume. To keep the data, apply purge_data = false first.";
        diags.warn(format!("The data of the cluster {} will be deleted", spec.name), detail);
    }
}

/// `starts_anew` is set if the apply restores the cluster, or gives an emptied one members again.
pub fn warn_of_new_ca(diags: &mut Diagnostics, spec: &Spec, old: &Spec, hints: &Hints, starts_anew: bool) {
    let Some(signer) = spec.authority.signer.as_ref().filter(|_| spec.authority.own || spec.has_keys_on_hosts()) else {
        return;
    };
    let is_lost =
        |ca: &Identity| ca.key.is_withheld() && hints.cas_on_hosts.iter().all(|found| found.ca.identity.key != ca.key);
    let detail = if starts_anew && is_lost(signer) {
        "No host that can be reached has the key of its CA, so the apply makes a new one. Every client then needs the new \
         ca_certificate, and a new certificate of its own."
    } else if spec.authority.generation == old.authority.generation {
        return;
    } else if old.authority.stored_signer().is_none_or(is_lost) {
        "The old CA cannot sign the new one, because the provider does not have its key. Every client needs the new \
         ca_certificate at once, and a new certificate of its own unless the old CA is in extra_ca_certificates."
    } else if spec.authority.cross_signed.is_some() {
        "Clients of the old CA keep working until it is taken out of extra_ca_certificates."
    } else {
        "Every client needs the new ca_certificate, and a new certificate of its own. To give them time, put the old CA into \
         extra_ca_certificates in this same apply."
    };
    diags.warn(format!("The cluster {} will get a new CA", spec.name), detail);
}

pub fn warn_of_plain_text(diags: &mut Diagnostics, spec: &Spec) {
    if spec.defaults.pinned.plain_clients || spec.defaults.pinned.plain_peers {
        let detail = "It was imported that way, and stays so: anyone who reaches its ports can read and write its data. To get TLS, restore a snapshot into a new cluster.";
        diags.warn(format!("The cluster {} talks plain HTTP", spec.name), detail);
    }
}

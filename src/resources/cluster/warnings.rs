//! The warnings that a cluster's plan gives when its data will be replaced, deleted or exposed.

use crate::cluster::config::Spec;
use crate::cluster::config::input::{Restore, Source};
use crate::plugin::{Diagnostics, Value};

pub fn warn_of_restore(diags: &mut Diagnostics, name: &str, restore: &Restore) {
    let detail = match &restore.source {
        Source::Snapshot(location) => format!(
            "Every member stops, and starts again from {location}. All writes since that snapshot are lost. The old data stays on disk."
        ),
        Source::Member(member) => format!(
            "The cluster is rebuilt from {member}, under a new cluster ID. Writes that {member} missed are lost. Members that \
             cannot be reached cannot be stopped, so their hosts must stay off until their containers are removed."
        ),
    };
    diags.warn(format!("The data of the cluster {name} will be replaced"), detail);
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

pub fn warn_of_emptying(diags: &mut Diagnostics, name: &str, purge_data: Value<bool>) {
    let data = match purge_data {
        Value::Known(true) => "purge_data is set, so all of its data is deleted.",
        Value::Unknown => "All of its data is deleted if purge_data turns out to be true.",
        Value::Known(false) | Value::Null => "Its data stays on the hosts.",
    };
    let detail = format!("It has no members left, so all of its containers are removed. {data}");
    diags.warn(format!("The cluster {name} will stop"), detail);
}

/// The plan of a destroy lists `purge_data` among all the other arguments, where it is easy to miss.
pub fn warn_of_purge(diags: &mut Diagnostics, spec: &Spec) {
    if spec.purge_data && !spec.members.is_empty() {
        let detail = "purge_data is set, so nothing is left on the hosts to resume. To keep the data, apply purge_data = false first.";
        diags.warn(format!("The data of the cluster {} will be deleted", spec.name), detail);
    }
}

pub fn warn_of_plain_text(diags: &mut Diagnostics, spec: &Spec) {
    if spec.defaults.pinned.plain_clients || spec.defaults.pinned.plain_peers {
        let detail = "It was imported that way, and stays so: anyone who reaches its ports can read and write its data. To get TLS, restore a snapshot into a new cluster.";
        diags.warn(format!("The cluster {} talks plain HTTP", spec.name), detail);
    }
}

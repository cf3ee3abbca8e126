//! The attributes of `flexkube_etcd_snapshot`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::common::s3::S3Block;
use crate::resources::model::{computed, model, optional};

pub fn schema() -> Block {
    SnapshotModel::schema().top_level(
        "A verified snapshot, from a follower where there is one. A new one is also planned when the last has \
         vanished. Destroy deletes none.",
    )
}

model! {
    pub struct SnapshotModel {
        cluster: Value<String> = cluster_argument(),
        directory: Value<String> =
            optional("Where to keep snapshots, on the machine that runs Terraform. Use this or `s3`."),
        s3: List<S3Block> = S3Block::schema().at_most_one("Keep snapshots in S3, or on any compatible server."),
        recipients: List<String> =
            optional("age public keys. Snapshots are encrypted to these, and a new one is planned when they change."),
        max_age: Value<String> = optional("A new snapshot is planned once the last is older than this."),
        keep: Value<Number> =
            optional("After a success, delete all but so many of this cluster's snapshots there. Default: keep all."),
        triggers: Map<String> = optional("A new snapshot is planned whenever these change."),
        outputs: SnapshotOutputs = SnapshotOutputs::schema(),
    }
}

model! {
    pub struct SnapshotOutputs {
        url: Value<String> = computed("The newest snapshot: a path, or `s3://bucket/key`."),
        revision: Value<Number> = computed("It holds at least this revision."),
        sha256: Value<String> = computed("The SHA-256 of the whole file, as it is stored."),
        size_bytes: Value<Number> = computed("Its size."),
        taken_at: Value<String> = computed("When it was begun, in RFC 3339."),
    }
}

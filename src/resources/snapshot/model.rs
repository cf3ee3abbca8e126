//! The attributes of `flexkube_etcd_snapshot`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::common::s3::S3Block;
use crate::resources::model::{computed, model, optional};

pub fn schema() -> Block {
    SnapshotModel::schema().top_level(
        "A verified snapshot of a cluster, taken from a follower if there is one. The plan also takes a new snapshot \
         if the last one has been deleted. Destroying the resource deletes no snapshot.",
    )
}

model! {
    pub struct SnapshotModel {
        cluster: Value<String> = cluster_argument(),
        directory: Value<String> =
            optional(
                "The directory in which to store snapshots, on the machine that runs Terraform. Use either this or \
                 `s3`."
            ),
        s3: List<S3Block> = S3Block::schema().at_most_one(
            "The bucket in which to store snapshots, in S3 or on a compatible server."
        ),
        recipients: List<String> =
            optional("age public keys. Snapshots are encrypted to these, and a new one is planned when they change."),
        max_age: Value<String> = optional(
            "The plan takes a new snapshot once the last one is older than this duration."
        ),
        keep: Value<Number> =
            optional(
                "How many of this cluster's snapshots to keep. The provider deletes older ones after it has stored a \
                 new one. By default it keeps all."
            ),
        triggers: Map<String> = optional(
            "Arbitrary values. The plan takes a new snapshot whenever one of them changes."
        ),
        outputs: SnapshotOutputs = SnapshotOutputs::schema(),
    }
}

model! {
    pub struct SnapshotOutputs {
        url: Value<String> = computed("The location of the newest snapshot: a path, or `s3://bucket/key`."),
        revision: Value<Number> = computed(
            "The cluster's revision when the snapshot began. The snapshot has at least this revision."
        ),
        sha256: Value<String> = computed("The SHA-256 of the whole file, as it is stored."),
        size_bytes: Value<Number> = computed("The size of the snapshot's file, in bytes."),
        taken_at: Value<String> = computed("When the snapshot began, in RFC 3339."),
    }
}

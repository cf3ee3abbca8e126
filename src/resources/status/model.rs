//! The attributes of `flexkube_etcd_status`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::common::member_status::MemberStatus;
use crate::resources::model::{computed, model, optional};

pub fn schema() -> Block {
    StatusModel::schema().top_level(
        "The current status of a cluster. An unhealthy cluster causes no error, so this data source suits `check` \
         blocks.",
    )
}

model! {
    pub struct StatusModel {
        cluster: Value<String> = cluster_argument(),
        wait_timeout: Value<String> =
            optional(
                "How long to wait for the cluster to become healthy. Default `0s`, which checks once."
            ),
        healthy: Value<bool> = computed(
            "Whether every voting member serves requests, no member's data was found to differ from the others', and \
             etcd has no alarm."
        ),
        leader: Value<String> = computed("The name of the leader, or null if there is none."),
        members: Map<MemberStatus> = computed(
            "All members by name, whichever resource manages them. Each has the same attributes as in the `members` \
             of `flexkube_etcd_cluster`."
        ),
        endpoints: List<String> = computed(
            "The client URLs of all voters, sorted, those of `flexkube_etcd_member` resources included. Name those \
             resources in `depends_on`, so that this is read after they have changed."
        ),
        alarms: List<String> = computed("The alarms that etcd has raised, such as `NOSPACE`."),
        failures_tolerated: Value<Number> = computed("How many more voters may fail before the quorum is lost."),
    }
}

//! The attributes of `flexkube_etcd_status`.

use crate::plugin::schema::Block;
use crate::plugin::{List, Map, Number, Value};
use crate::resources::common::access::cluster_argument;
use crate::resources::common::member_status::MemberStatus;
use crate::resources::model::{computed, model, optional};

pub fn schema() -> Block {
    StatusModel::schema().top_level(
        "How a cluster is now. An unhealthy cluster is an answer and not an error, so this suits `check` blocks.",
    )
}

model! {
    pub struct StatusModel {
        cluster: Value<String> = cluster_argument(),
        wait_timeout: Value<String> =
            optional("How long to wait for the cluster to be healthy. Default `0s`, which looks once."),
        healthy: Value<bool> = computed("Whether every voter serves, no member was found to have other data, and there is no alarm."),
        leader: Value<String> = computed("The leader's name, or null."),
        members: Map<MemberStatus> = computed("Every member, whoever manages it, as in the cluster's `members`."),
        endpoints: List<String> = computed(
            "The client URLs of all voters, sorted, those of `flexkube_etcd_member` resources included. Name those \
             resources in `depends_on`, so that this is read after they have changed."
        ),
        alarms: List<String> = computed("Such as `NOSPACE`."),
        failures_tolerated: Value<Number> = computed("How many more voters may fail before the quorum is lost."),
    }
}

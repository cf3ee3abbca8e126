//! The attributes of `flexkube_etcd_member`.

use crate::plugin::Value;
use crate::plugin::schema::Block;
use crate::resources::common::access::cluster_argument;
use crate::resources::common::certainty::Certainty;
use crate::resources::common::member_model::MemberArguments;
use crate::resources::common::member_status::STATUSES;
use crate::resources::model::{computed, model};

pub fn schema() -> Block {
    MemberModel::schema().top_level(
        "A member of a cluster, as a resource of its own, for use with `for_each` and in modules. It inherits the \
         cluster's runtime, version and settings, and gets its certificates from the cluster's CA.",
    )
}

model! {
    pub struct MemberModel {
        cluster: Value<String> = cluster_argument(),
        member: MemberArguments = MemberArguments::schema(),
        outputs: MemberOutputs = MemberOutputs::schema(),
    }
}

model! {
    pub struct MemberOutputs {
        id: Value<String> = computed("etcd's ID of the member, in hex."),
        client_url: Value<String> = computed("The URL at which clients reach the member."),
        peer_url: Value<String> = computed("The URL at which other members reach this one."),
        status: Value<String> = computed(&format!("The member's status: {STATUSES}.")),
    }
}

impl MemberModel {
    pub fn certainty(&self) -> Certainty {
        if self.cluster.is_unknown() { Certainty::MembersUnknown } else { Certainty::of(&self.member) }
    }
}

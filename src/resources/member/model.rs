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
        "A member that is managed apart from its cluster, for `for_each` and modules. It inherits the cluster's image \
         and settings, gets certificates from its CA, and is repaired like any other.",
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
        client_url: Value<String> = computed("Where clients reach it."),
        peer_url: Value<String> = computed("Where peers reach it."),
        status: Value<String> = computed(&format!("{STATUSES}.")),
    }
}

impl MemberModel {
    pub fn certainty(&self) -> Certainty {
        if self.cluster.is_unknown() { Certainty::MembersUnknown } else { Certainty::of(&self.member) }
    }
}

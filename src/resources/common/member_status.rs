//! An element of `members`, in the cluster resource and in the status data source.

use crate::cluster::observer::report::MemberReport;
use crate::plugin::Value;
use crate::resources::model::object;

/// The values of `status`, for descriptions.
pub const STATUSES: &str = "`healthy`, `unhealthy`, `diverged`, `learner`, `stopped`, `drained`, `crashing`, `missing`, `no-data`, `removed` or `unreachable`";

object! {
    pub struct MemberStatus {
        id: Value<String>,
        host: Value<String>,
        client_url: Value<String>,
        peer_url: Value<String>,
        version: Value<String>,
        status: Value<String>,
        adopted: Value<bool>,
    }
}

impl MemberStatus {
    pub fn of(report: &MemberReport) -> Self {
        Self {
            id: report.id.clone().into(),
            host: report.host.clone().into(),
            client_url: report.client_url.clone().into(),
            peer_url: report.peer_url.clone().into(),
            version: report.version.clone().into(),
            status: report.status.into(),
            adopted: report.adopted.into(),
        }
    }
}

//! The data source `flexkube_etcd_status`.

mod model;

use super::common::access::read_access;
use super::common::context::Context;
use super::common::member_status::MemberStatus;
use super::model::{ConfigReader, read_config, reread_config};
use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::observer::Observer;
use crate::cluster::observer::report::Report;
use crate::cluster::planner::divergence::Compare;
use crate::plugin::schema::Block;
use crate::plugin::{DataSource, Diagnostics};
use crate::support::duration;
use async_trait::async_trait;
use model::StatusModel;
use std::time::Duration;
use tokio::time::Instant;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct Status {
    pub context: Context,
}

#[async_trait]
impl DataSource for Status {
    type Model = StatusModel;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &StatusModel) {
        read_config(diags, config, read_cluster_and_timeout);
    }

    async fn read(&self, diags: &mut Diagnostics, config: StatusModel) -> Option<StatusModel> {
        let (spec, timeout) = reread_config(diags, &config, read_cluster_and_timeout)??;
        let observer = Observer::new(self.context.env.clone(), Actor::as_applied(&spec));
        let deadline = Instant::now() + timeout;
        let wait_until_healthy = async {
            loop {
                let report = Report::new(&observer.take_compared_inventory(Compare::IfCheap).await?);
                if report.healthy || Instant::now() + POLL_INTERVAL > deadline {
                    return Ok(report);
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        let report =
            diags.check("The cluster cannot be read", self.context.unless_stopped(wait_until_healthy).await)?;
        Some(StatusModel {
            endpoints: report.endpoints().into_iter().collect(),
            healthy: report.healthy.into(),
            leader: report.leader.into(),
            members: report.members.iter().map(|member| (&member.name, MemberStatus::of(member))).collect(),
            alarms: report.alarms.into_iter().collect(),
            failures_tolerated: report.failures_tolerated.into(),
            ..config
        })
    }
}

fn read_cluster_and_timeout(config: &ConfigReader<StatusModel>) -> Option<(Spec, Duration)> {
    let timeout = config.wait_timeout().parse(duration::parse).unwrap_or_default();
    Some((read_access(&config.cluster())?, timeout))
}

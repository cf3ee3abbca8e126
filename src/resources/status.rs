//! The data source `flexkube_etcd_status`.

use super::cluster::{layout, outputs};
use super::config_reader::{ConfigReader, Reader, Tell};
use super::schema::{self, FLAG, NUMBER, TEXT, block, computed, list_of, optional};
use super::value::{Edit, list, map, object};
use super::{Flexkube, access_attribute, read_access};
use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::observer::Observer;
use crate::cluster::observer::report::Report;
use crate::support::duration;
use async_trait::async_trait;
use std::time::Duration;
use tf_provider::schema::Schema;
use tf_provider::value::ValueAny;
use tf_provider::{DataSource, Diagnostics};
use tokio::time::Instant;

const POLL: Duration = Duration::from_millis(500);

pub struct Status(pub Flexkube);

fn settings(config: ConfigReader) -> Option<(Spec, Duration)> {
    let time_limit = config.get("wait_timeout").parse(duration::parse).unwrap_or_default();
    Some((read_access(&config)?, time_limit))
}

#[async_trait]
impl DataSource for Status {
    type State<'a> = ValueAny;
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        let attributes = [
            access_attribute(),
            (
                "wait_timeout",
                optional(TEXT, "How long to wait for the cluster to be healthy. Default `0s`, which looks once."),
            ),
            ("healthy", computed(FLAG, "Whether every voter serves, and there is no alarm.")),
            ("leader", computed(TEXT, "The leader's name, or null.")),
            (
                "members",
                computed(layout::members_type(), "Every member, whoever manages it, as in the cluster's `members`."),
            ),
            ("alarms", computed(list_of(TEXT), "Such as `NOSPACE`.")),
            ("failures_tolerated", computed(NUMBER, "How many more voters may fail before the quorum is lost.")),
        ];
        schema::of(&block(
            "How a cluster is now. An unhealthy cluster is an answer and not an error, so this suits `check` blocks.",
            attributes,
            [],
        ))
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, settings).map(drop)
    }

    async fn read<'a>(&self, diags: &mut Diagnostics, config: ValueAny, _: ()) -> Option<ValueAny> {
        let (spec, time_limit) = Reader::quietly(diags, &config, settings)??;
        let (observer, deadline) =
            (Observer::new(self.0.env.clone(), Actor::as_applied(&spec)), Instant::now() + time_limit);
        let wait = async {
            loop {
                let report = Report::new(&observer.take_inventory(None).await?);
                if report.healthy || Instant::now() + POLL > deadline {
                    return Ok(report);
                }
                tokio::time::sleep(POLL).await;
            }
        };
        let report = diags.check("The cluster cannot be read", self.0.unless_stopped(wait).await)?;
        Some(config.with(object! {
            healthy: report.healthy,
            leader: report.leader,
            members: map(report.members.iter().map(|member| (&member.name, outputs::member_value(member)))),
            alarms: list(report.alarms),
            failures_tolerated: report.failures_tolerated,
        }))
    }
}

//! `flexkube_etcd_snapshot`.

mod config;
mod model;

use super::common::context::Context;
use super::model::{read_config, reread_config};
use crate::backup::{S3, SnapshotSet, StorageLocation, Verified};
use crate::cluster::Actor;
use crate::cluster::observer::Observer;
use crate::plugin::schema::Block;
use crate::plugin::{AnyValue, Diagnostics, Object, Refreshed, Resource, Value};
use crate::resources::common::access::planned_access;
use crate::support::{Timestamp, now, parse_rfc3339, rfc3339};
use async_trait::async_trait;
use config::{SnapshotConfig, read_snapshot};
use model::{SnapshotModel, SnapshotOutputs};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const REFRESH_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Snapshot {
    pub context: Context,
}

/// The private state. A plan must not use the clock or the network, so it relies on these facts.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LastRefresh {
    now: Timestamp,
    /// The newest snapshot is missing, or has the wrong size.
    vanished: bool,
}

#[async_trait]
impl Resource for Snapshot {
    type Model = SnapshotModel;
    type Private = LastRefresh;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &SnapshotModel) {
        read_config(diags, config, read_snapshot);
    }

    async fn read(
        &self,
        diags: &mut Diagnostics,
        state: SnapshotModel,
        _: LastRefresh,
    ) -> Option<Refreshed<SnapshotModel, LastRefresh>> {
        let s3 = match reread_config(diags, &state, read_snapshot)?.location {
            Some(StorageLocation::Object(bucket, _)) => bucket.settings,
            _ => S3::default(),
        };
        let location = StorageLocation::parse(state.outputs.url.as_str()?, &s3).ok()?;
        let size = tokio::time::timeout(REFRESH_TIMEOUT, location.size()).await;
        let vanished = match size.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(size) => size.is_none_or(|size| state.outputs.size_bytes != Value::from(size as i64)),
            Err(error) => {
                diags.warn("The snapshot could not be checked", format!("{location}: {error:#}"));
                false
            }
        };
        Some(Refreshed::Exists(state, LastRefresh { now: now(), vanished }))
    }

    fn plan_create(&self, _: &mut Diagnostics, config: SnapshotModel) -> Option<SnapshotModel> {
        Some(SnapshotModel { outputs: SnapshotOutputs::unknown(), ..config })
    }

    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: SnapshotModel,
        config: SnapshotModel,
        last_refresh: &LastRefresh,
    ) -> Option<SnapshotModel> {
        let new = reread_config(diags, &config, read_snapshot)?;
        let old = reread_config(diags, &prior, read_snapshot)?;
        let age = last_refresh.now - prior.outputs.taken_at.as_str().and_then(parse_rfc3339).unwrap_or(0);
        let is_too_old = new.max_age.is_some_and(|max_age| age > max_age.as_secs() as i64);
        let has_moved =
            new.location.map(|location| location.to_string()) != old.location.map(|location| location.to_string());
        let may_move_or_expire =
            config.directory.has_unknown() || config.s3.has_unknown() || config.max_age.has_unknown();
        // A null map and an empty map both mean that there are no triggers.
        let is_triggered = config.triggers != prior.triggers && (config.triggers.is_set() || prior.triggers.is_set());
        let has_new_recipients =
            config.recipients != prior.recipients && (config.recipients.is_set() || prior.recipients.is_set());
        let is_due = last_refresh.vanished
            || is_too_old
            || has_moved
            || may_move_or_expire
            || is_triggered
            || has_new_recipients;
        let cluster = planned_access(&prior.cluster, &config.cluster);
        Some(SnapshotModel {
            cluster,
            outputs: if is_due { SnapshotOutputs::unknown() } else { prior.outputs },
            ..config
        })
    }

    async fn create(&self, diags: &mut Diagnostics, planned: SnapshotModel) -> Option<(SnapshotModel, LastRefresh)> {
        let SnapshotConfig { spec, location, recipients, keep, .. } = reread_config(diags, &planned, read_snapshot)?;
        let (spec, location) = spec.zip(location)?;
        let observer = Observer::new(self.context.env.clone(), Actor::as_applied(&spec));
        let snapshots = SnapshotSet { location, incarnation: spec.incarnation, recipients };
        let take = async {
            let source = self.context.unless_stopped(observer.snapshot_source()).await?;
            snapshots.add(&source.client()?, &self.context.stop, |_, _| {}).await
        };
        let taken = diags.check("The snapshot failed", take.await)?;
        if let Some(keep) = keep
            && let Err(error) = self.context.unless_stopped(snapshots.prune(&taken, keep, &Verified::default())).await
        {
            diags.warn("Old snapshots were not deleted", format!("{error:#}"));
        }
        let outputs = SnapshotOutputs {
            url: taken.location.to_string().into(),
            revision: taken.revision.into(),
            sha256: taken.sha256.into(),
            size_bytes: (taken.size as i64).into(),
            taken_at: rfc3339(taken.taken_at.seconds()).into(),
        };
        Some((SnapshotModel { outputs, ..planned }, LastRefresh::default()))
    }

    async fn update(
        &self,
        diags: &mut Diagnostics,
        _: SnapshotModel,
        planned: SnapshotModel,
        last_refresh: LastRefresh,
    ) -> Option<(SnapshotModel, LastRefresh)> {
        let is_due = planned.outputs.url.is_unknown();
        if is_due { self.create(diags, planned).await } else { Some((planned, last_refresh)) }
    }

    async fn destroy(&self, _: &mut Diagnostics, _: SnapshotModel, _: LastRefresh) -> Option<()> {
        Some(())
    }
}

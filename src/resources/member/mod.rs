//! `flexkube_etcd_member`: one member that is managed apart from its cluster, by the same reconciler.

mod config;
mod model;

use super::common::access::read_access;
use super::common::context::Context;
use super::common::member_config::read_member;
use super::common::member_model::MemberArguments;
use super::common::reporting::{report_apply, report_forecast, report_refresh};
use super::model::{read_config, reread_config};
use crate::cluster::Actor;
use crate::cluster::config::{Member, Spec};
use crate::cluster::observer::Observer;
use crate::cluster::observer::report::Report;
use crate::cluster::planner::divergence::Compare;
use crate::cluster::planner::inventory::Inventory;
use crate::cluster::planner::{Forecast, version};
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::cluster::reconciler::destroy::leave;
use crate::cluster::record::Entry;
use crate::etcd::Url;
use crate::plugin::schema::Block;
use crate::plugin::{Diagnostics, Object, Refreshed, Resource};
use crate::resources::common::reporting::Subject;
use crate::resources::common::reporting::refuse_impossible_change;
use crate::resources::common::runtime::{MayUse, check_member};
use crate::support::{lock, now, random_id};
use async_trait::async_trait;
use model::{MemberModel, MemberOutputs};
use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

const TIME_LIMIT: Duration = Duration::from_secs(3600);

pub struct EtcdMember {
    context: Context,
    /// The cluster's incarnation and the name of each member that this process has planned, to find duplicates.
    planned_members: Mutex<BTreeSet<(String, String)>>,
}

#[async_trait]
impl Resource for EtcdMember {
    type Model = MemberModel;
    type Private = PrivateState;

    fn schema(&self) -> Block {
        model::schema()
    }

    fn validate(&self, diags: &mut Diagnostics, config: &MemberModel) {
        read_config(diags, config, |config| {
            read_access(&config.cluster());
            read_member(&config.member());
            check_member(&config.member().shared(), MayUse::ANY);
        });
    }

    async fn read(
        &self,
        diags: &mut Diagnostics,
        state: MemberModel,
        mut private_state: PrivateState,
    ) -> Option<Refreshed<MemberModel, PrivateState>> {
        let spec = read_config(diags, &state, |state| read_access(&state.cluster()))??;
        let member = private_state.member.clone()?;
        if self.context.must_skip_refresh(diags, &format!("the member {}", member.name), [&member]) {
            return Some(Refreshed::Exists(state, PrivateState { now: Some(now()), ..private_state }));
        }
        let observer = Observer::new(self.context.env.clone(), private_state.member_actor(&spec, Some(&member))?);
        let inventory = self.context.unless_stopped(observer.take_compared_inventory(Compare::IfCheap)).await;
        let inventory = diags.check("The member cannot be read", inventory)?;
        report_refresh(diags, &observer.actor, &inventory, &mut private_state);
        Some(Refreshed::Exists(with_observed_outputs(state, &member, Some(&inventory)), private_state))
    }

    fn plan_create(&self, diags: &mut Diagnostics, config: MemberModel) -> Option<MemberModel> {
        self.plan(diags, None, config, &PrivateState::default())
    }

    fn plan_update(
        &self,
        diags: &mut Diagnostics,
        prior: MemberModel,
        config: MemberModel,
        private_state: &PrivateState,
    ) -> Option<MemberModel> {
        self.plan(diags, Some(prior), config, private_state)
    }

    /// The second plan of the same resource must not count as a duplicate.
    fn begin_replacement(&self, config: &MemberModel) {
        if let Some(key) = incarnation_and_name(config) {
            lock(&self.planned_members).remove(&key);
        }
    }

    fn plan_destroy(&self, diags: &mut Diagnostics, prior: &MemberModel) -> Option<()> {
        let detail = "The apply takes it out of the cluster if the quorum allows that, and removes it and its keys from its host.";
        self.announce(diags, prior, "leave", detail);
        Some(())
    }

    async fn create(&self, diags: &mut Diagnostics, planned: MemberModel) -> Option<(MemberModel, PrivateState)> {
        let private_state = PrivateState { resource_id: Some(random_id()), ..PrivateState::default() };
        self.apply(diags, None, planned, private_state).await
    }

    async fn update(
        &self,
        diags: &mut Diagnostics,
        prior: MemberModel,
        planned: MemberModel,
        private_state: PrivateState,
    ) -> Option<(MemberModel, PrivateState)> {
        self.apply(diags, Some(prior), planned, private_state).await
    }

    async fn destroy(
        &self,
        diags: &mut Diagnostics,
        prior: MemberModel,
        mut private_state: PrivateState,
    ) -> Option<()> {
        let spec = read_config(diags, &prior, |state| read_access(&state.cluster()))??;
        if private_state.member.is_none() {
            private_state = self.recover_private_state(diags, &spec, &prior).await?;
        }
        let actor = private_state.member_actor(&spec, None)?;
        let mut reconciler = Reconciler::new(self.context.env.clone(), actor, &self.context.stop);
        reconciler.observer.suspect(private_state.unreachable_hosts());
        let outcome = leave(&mut reconciler, TIME_LIMIT).await;
        report_apply(diags, &reconciler, outcome, &mut PrivateState::default()).then_some(())
    }

    async fn import(&self, diags: &mut Diagnostics, id: &str) -> Option<(MemberModel, PrivateState)> {
        let summary = "The member cannot be imported";
        let (mut imported, name) = diags.check(summary, self.context.import_cluster_and_name(id).await)?;
        let Some(member) = imported.member_resources.remove(&name).or_else(|| imported.spec.members.remove(&name))
        else {
            diags.error(summary, format!("The cluster has no member {name:?}. Check the name after the #."));
            return None;
        };
        let state = MemberModel {
            cluster: imported.spec.to_access().into(),
            member: MemberArguments::imported(&member, &imported.spec.defaults),
            outputs: MemberOutputs::default(),
        };
        let resource_id = imported.record.and_then(|record| record.entry(&member.key())?.resource_id.clone());
        let (member, host_keys) = (imported.spec.member_for_state(&member), imported.spec.host_keys);
        Some((state, PrivateState { member: Some(member), resource_id, host_keys, ..PrivateState::default() }))
    }
}

impl EtcdMember {
    pub fn new(context: Context) -> Self {
        Self { context, planned_members: Mutex::default() }
    }

    fn plan(
        &self,
        diags: &mut Diagnostics,
        prior: Option<MemberModel>,
        config: MemberModel,
        private_state: &PrivateState,
    ) -> Option<MemberModel> {
        self.refuse_duplicate_name(diags, &config)?;
        let (old, plan_time) = (private_state.member.as_ref(), private_state.now.unwrap_or_else(now));
        let resolved = read_config(diags, &config, |config| config::resolve(config, old, plan_time))?;
        if prior.is_none() {
            if let Some((spec, member)) = &resolved {
                check_version_of_new_member(diags, &private_state.member_actor(spec, Some(member))?, member)?;
            }
            let program = resolved.as_ref().map_or("etcd".into(), |(_, member)| member.program());
            let detail = format!(
                "The apply adds it as a learner, starts {program}, and promotes it once it has caught up. The plan has \
                 not inspected its host, so only the apply checks that and the quorum."
            );
            self.announce(diags, &config, "join", &detail);
        }
        let Some((spec, member)) = resolved else {
            old.iter().for_each(|old| self.report(diags, old, private_state, None, &config));
            return Some(MemberModel { outputs: MemberOutputs::unknown(), ..config });
        };
        let earlier = prior.as_ref().and_then(|prior| Spec::from_access(prior.cluster.as_str()?).ok());
        let actor = private_state.member_actor(&spec, Some(&member))?.with_earlier_access(earlier.clone());
        let forecast = private_state.forecast(&actor);
        // A restore may take the whole cluster to another version.
        if !private_state.unfinished && earlier.as_ref().is_some_and(|earlier| earlier.is_reached_like(&spec)) {
            refuse_impossible_change(diags, &actor, private_state)?;
        }
        if forecast.is_some() {
            self.report(diags, &member, private_state, forecast.as_ref(), &config);
        }
        let is_idle =
            !private_state.unfinished && forecast.is_none_or(|forecast| forecast.is_idle()) && old == Some(&member);
        let keeps_cluster = earlier.is_some_and(|old| {
            old.is_reached_like(&spec) && (old.purge_data, &old.registry_auth) == (spec.purge_data, &spec.registry_auth)
        });
        if is_idle
            && keeps_cluster
            && let Some(prior) = prior.as_ref().filter(|prior| prior.member == config.member)
        {
            return Some(prior.clone());
        }
        let (client_url, peer_url) = (member.server.url().into(), member.peer.url().into());
        Some(MemberModel { outputs: MemberOutputs { client_url, peer_url, ..MemberOutputs::unknown() }, ..config })
    }

    fn report(
        &self,
        diags: &mut Diagnostics,
        member: &Member,
        private_state: &PrivateState,
        forecast: Option<&Forecast>,
        config: &MemberModel,
    ) {
        let id = private_state.resource_id.as_deref().unwrap_or(&member.name);
        let subject = Subject { name: format!("the member {}", member.name), id };
        report_forecast(&self.context, diags, subject, forecast, config.certainty());
    }

    /// Says in the plan that the member will join or leave. The plan of a create or a destroy has no observation of the
    /// hosts, so it cannot list the steps.
    fn announce(&self, diags: &mut Diagnostics, model: &MemberModel, verb: &str, detail: &str) {
        let Some(name) = model.member.name.as_str() else { return };
        let summary = format!("The member {name} will {verb} its cluster");
        if self.context.phase.is_reviewed(&summary) {
            diags.warn(summary, detail);
        }
    }

    fn refuse_duplicate_name(&self, diags: &mut Diagnostics, config: &MemberModel) -> Option<()> {
        let Some((incarnation, name)) = incarnation_and_name(config) else { return Some(()) };
        if lock(&self.planned_members).insert((incarnation, name.clone())) {
            return Some(());
        }
        let detail = format!("Another flexkube_etcd_member of this cluster is named {name:?}. Give each its own name.");
        read_config(diags, config, |config| config.member().name().error(detail))
    }

    async fn apply(
        &self,
        diags: &mut Diagnostics,
        prior: Option<MemberModel>,
        planned: MemberModel,
        mut private_state: PrivateState,
    ) -> Option<(MemberModel, PrivateState)> {
        let old = private_state.member.as_ref();
        let (spec, member) = reread_config(diags, &planned, |config| config::resolve(config, old, now()))??;
        let earlier = prior.as_ref().and_then(|prior| Spec::from_access(prior.cluster.as_str()?).ok());
        let actor = private_state.member_actor(&spec, Some(&member))?.with_earlier_access(earlier);
        private_state.resource_id = actor.resource_id.clone();
        let mut reconciler = Reconciler::new(self.context.env.clone(), actor, &self.context.stop);
        reconciler.observer.suspect(private_state.unreachable_hosts());
        let outcome = reconciler.update(None, TIME_LIMIT).await;
        let mut host_keys = reconciler.observer.network.host_keys();
        if !report_apply(diags, &reconciler, outcome, &mut private_state) {
            // The arguments stay as they were, so that the next plan shows the change again.
            let state = with_observed_outputs(prior?, private_state.member.as_ref()?, reconciler.last.as_ref());
            return Some((state, private_state));
        }
        host_keys.retain(|name, _| member.route.may_need_key(name));
        let member = spec.member_for_state(reconciler.observer.actor.wanted.first()?);
        let state = with_observed_outputs(planned, &member, reconciler.last.as_ref());
        Some((state, PrivateState { member: Some(member), host_keys, ..private_state }))
    }

    /// Terraform destroys a tainted resource without its private state. This rebuilds it from the arguments and from
    /// the record on the hosts.
    async fn recover_private_state(
        &self,
        diags: &mut Diagnostics,
        spec: &Spec,
        state: &MemberModel,
    ) -> Option<PrivateState> {
        let member_config = reread_config(diags, &state.member, read_member)??;
        let mut member = spec.member(&member_config, None, true, now(), &mut vec![]);
        let observer = Observer::new(self.context.env.clone(), Actor::as_applied(spec));
        let inventory = self.context.unless_stopped(observer.take_inventory(None)).await;
        let inventory = diags.check("The member cannot be read", inventory)?;
        let is_this_member = |entry: &&Entry| {
            entry.key.name == member.name && Some(&entry.key.peer_url) == state.outputs.peer_url.known()
        };
        let Some(entry) = inventory.record.entries.iter().find(is_this_member) else {
            return Some(PrivateState { member: Some(member), ..PrivateState::default() });
        };
        // An imported member may have a port and a data directory that its arguments leave out.
        member.peer.port = Url::parse(&entry.key.peer_url).map_or(member.peer.port, |url| url.port);
        (member.data_dir, member.wal_dir) = (entry.key.data_dir.clone(), entry.key.wal_dir.clone());
        member.route.recorded_keys = Some(entry.host_keys.clone());
        Some(PrivateState { member: Some(member), resource_id: entry.resource_id.clone(), ..PrivateState::default() })
    }
}

fn check_version_of_new_member(diags: &mut Diagnostics, actor: &Actor, member: &Member) -> Option<()> {
    let checked = version::check_stated_join(actor, member);
    if let Some(refusal) = checked.map_err(|error| diags.error(error.summary, error.detail)).ok()? {
        diags.warn(format!("The apply is likely to be refused. {}", refusal.summary), refusal.detail);
    }
    Some(())
}

/// Returns `None` while the cluster or the name is unknown.
fn incarnation_and_name(config: &MemberModel) -> Option<(String, String)> {
    let spec = Spec::from_access(config.cluster.as_str()?).ok()?;
    Some((spec.incarnation, config.member.name.as_str()?.trim().to_owned()))
}

/// The member keeps its old `id` if the inventory has none for it.
fn with_observed_outputs(state: MemberModel, member: &Member, inventory: Option<&Inventory>) -> MemberModel {
    let reports = inventory.map(|inventory| Report::new(inventory).members).unwrap_or_default();
    let report = reports.iter().find(|report| report.peer_url == member.peer.url());
    let outputs = MemberOutputs {
        id: report.and_then(|report| report.id.as_ref()).or(state.outputs.id.known()).cloned().into(),
        client_url: member.server.url().into(),
        peer_url: member.peer.url().into(),
        status: report.map_or("missing", |report| report.status).into(),
    };
    MemberModel { outputs, ..state }
}

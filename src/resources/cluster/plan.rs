//! Plans the create, the update and the destroy of a cluster.

use super::clients;
use super::config::{pending_restore, resolve};
use super::model::{ClusterArguments, ClusterModel, ClusterOutputs};
use super::planned_outputs::PlannedChange;
use super::ports::{members_needing_ports, picks_its_ports};
use super::protection::{self, refuse_if_protected};
use super::stored::stored_spec;
use super::warnings;
use crate::cluster::Actor;
use crate::cluster::config::placement::Hints;
use crate::cluster::config::{Member, Spec};
use crate::cluster::planner::Forecast;
use crate::cluster::private_state::PrivateState;
use crate::plugin::{AnyValue, Diagnostics};
use crate::resources::common::certainty::Certainty;
use crate::resources::common::context::Context;
use crate::resources::common::reporting::report_forecast;
use crate::resources::common::reporting::{Subject, refuse_impossible_change};
use crate::support::now;

pub fn plan_create(context: &Context, diags: &mut Diagnostics, arguments: ClusterArguments) -> Option<ClusterModel> {
    let (config, spec) = resolve(diags, &arguments, None, &Hints::default(), now())?;
    let certainty = Certainty::of(&arguments);
    if spec.members.is_empty() && certainty.knows_members() {
        diags.error("The cluster has no members", "A new cluster needs size and hosts, or a member block.");
        return None;
    }
    let forecast = certainty
        .knows_members()
        .then(|| Forecast::of_create(&Actor::for_cluster(&spec, None, None), config.restore.as_ref(), now()));
    warnings::warn_of_earlier_point(diags, &spec.name, config.restore.as_ref());
    let subject = Subject { name: format!("the cluster {}", spec.name), id: "" };
    report_forecast(context, diags, subject, forecast.as_ref(), certainty);
    let change = PlannedChange {
        spec: &spec.for_state(),
        old: None,
        certainty,
        picks_ports: picks_its_ports(&config),
        keeps_data: false,
        pki_yaml: &arguments.certificates.pki_yaml,
        unchanged_members: Default::default(),
    };
    Some(ClusterModel { outputs: change.outputs(&ClusterOutputs::default()), arguments })
}

pub fn plan_update(
    context: &Context,
    diags: &mut Diagnostics,
    prior: ClusterModel,
    arguments: ClusterArguments,
    private_state: &PrivateState,
) -> Option<ClusterModel> {
    let (old, certainty) = (stored_spec(diags, &prior)?, Certainty::of(&arguments));
    let (config, spec) = resolve(diags, &arguments, Some(&old), &private_state.hints, private_state.now.unwrap_or(0))?;
    let had_members = !old.members.is_empty();
    let restore = pending_restore(&config, &old).filter(|_| had_members);
    let has_no_members = protection::has_no_members(&arguments, &spec);
    if had_members {
        protection::refuse_unplanned_emptying(diags, &old, private_state, has_no_members)?;
    }
    if has_no_members == Some(true) && certainty.knows_all() && spec.has_keys_on_hosts() != old.has_keys_on_hosts() {
        let detail = "Change key_storage while the cluster has members, since only their hosts can hold its keys.";
        diags.error("The cluster's keys would be lost", detail);
        return None;
    }
    let is_emptied = had_members && has_no_members == Some(true);
    let actor = private_state.cluster_actor(&spec, &old);
    let forecast = match restore {
        _ if !certainty.knows_members() || spec.members.is_empty() => None,
        _ if !had_members => private_state.now.map(|now| Forecast::of_create(&actor, config.restore.as_ref(), now)),
        Some(restore) => private_state.forecast_of_restore(&actor, restore),
        None => private_state.forecast(&actor),
    };

    if is_emptied {
        refuse_if_protected(diags, &[&prior.arguments, &arguments], "remove every member")?;
        warnings::warn_of_emptying(diags, &spec, arguments.purge_data);
    } else if let Some(restore) = restore {
        if private_state.restoring() != Some(&restore.id) {
            refuse_if_protected(diags, &[&prior.arguments, &arguments], "replace its data")?;
        }
        warnings::warn_of_restore(diags, &spec.name, restore);
    }
    if !spec.members.is_empty() && certainty.knows_all() {
        warnings::warn_of_new_ca(diags, &spec, &old, &private_state.hints, restore.is_some() || !had_members);
    }
    if forecast.is_some() && restore.is_none() && !private_state.unfinished {
        refuse_impossible_change(diags, &actor, private_state)?;
    }
    if forecast.is_some() || !certainty.knows_members() {
        let subject = Subject { name: format!("the cluster {}", spec.name), id: &old.incarnation };
        report_forecast(context, diags, subject, forecast.as_ref(), certainty);
    }
    if let Some(id) = private_state.restoring().filter(|id| !is_emptied && restore.is_none_or(|own| own.id != **id)) {
        warnings::warn_of_unfinished_restore(diags, &spec.name, id);
    }
    let restore_id = arguments.restore.first().and_then(|block| block.id.as_str());
    let restore_was_done = restore_id.is_some() && restore_id == old.restore_id.as_deref();
    if config.restore.is_none() && arguments.restore.has_unknown() && !restore_was_done {
        warnings::warn_of_unknown_restore(diags, &spec.name);
    }
    warnings::warn_of_plain_text(diags, &spec);
    let changes_clients =
        spec.auth_enabled != old.auth_enabled || !spec.authority.clients.keys().eq(old.authority.clients.keys());
    if changes_clients && !context.phase.is_second_plan(&format!("the clients of {}", old.incarnation)) {
        clients::warn_of_lockout(diags, &spec, &old, private_state.users.as_ref());
        if !arguments.certificates.client_cns.has_unknown() {
            clients::warn_of_dropped_names(diags, &spec, &old);
        }
    }

    let is_idle = !private_state.unfinished && forecast.as_ref().is_none_or(|forecast| forecast.is_idle());
    let spec = spec.for_state();
    if is_idle && spec == old && arguments.equals_stored(&prior.arguments) {
        return Some(prior);
    }
    let may_restore = restore.is_some() || arguments.restore.has_unknown();
    let keeps_data = had_members && !is_emptied && !may_restore && !private_state.unfinished;
    let unchanged = spec.members.values().filter(|member| keeps_data && keeps_container(member, &old, private_state));
    let change = PlannedChange {
        spec: &spec,
        old: Some(&old),
        certainty,
        picks_ports: !members_needing_ports(&config, &spec, &old).is_empty(),
        keeps_data,
        pki_yaml: &arguments.certificates.pki_yaml,
        unchanged_members: unchanged.map(|member| member.name.as_str()).collect(),
    };
    Some(ClusterModel { outputs: change.outputs(&prior.outputs), arguments })
}

/// This compares hashes and does not use the forecast. The forecast may gain restarts once certificates are known, and
/// the second plan must not contradict the values that the first one had as known.
fn keeps_container(member: &Member, old: &Spec, private_state: &PrivateState) -> bool {
    let process =
        private_state.observation.as_ref().and_then(|observation| observation.member(&member.key())?.process());
    let applied_hash = || old.members.get(&member.name).filter(|old| old.key() == member.key()).map(Member::hash);
    process.map(|process| process.hash.clone()).or_else(applied_hash) == Some(member.hash())
}

pub fn plan_destroy(diags: &mut Diagnostics, prior: &ClusterModel) -> Option<()> {
    refuse_if_protected(diags, &[&prior.arguments], "destroy it")?;
    if let Some(spec) = stored_spec(&mut Diagnostics::default(), prior) {
        warnings::warn_of_purge(diags, &spec);
    }
    Some(())
}

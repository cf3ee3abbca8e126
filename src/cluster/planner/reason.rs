//! Says why a step is taken, for the plan and the log.

use super::certificates::has_broken_certificate;
use super::key_files::KeyFileForm;
use super::observation::{HostState, Observation, ObservedMember, Process};
use super::{DesiredMember, LeafCertificates, Step};
use crate::cluster::Actor;
use crate::cluster::config::Member;
use crate::cluster::config::trust::TrustBundle;
use crate::etcd::Alarm;
use crate::runtime::RunState;
use crate::support::join;
use std::collections::BTreeSet;

/// The step with its reason. `observation` is the one from which the step was planned.
pub fn explained(step: &Step, actor: &Actor, observation: &Observation) -> String {
    match reason(step, actor, observation).filter(|reason| !reason.is_empty()) {
        Some(reason) => format!("{step}: {reason}"),
        None => step.to_string(),
    }
}

fn reason(step: &Step, actor: &Actor, observation: &Observation) -> Option<String> {
    let member = || observation.member(step.key()?);
    Some(match step {
        Step::WriteRevocationList(_) => "it lacks a certificate that was revoked".into(),
        Step::WriteKeyFile(_, KeyFileForm::Plain) => "key_storage is hosts".into(),
        Step::WriteKeyFile(..) => "key_storage is state".into(),
        Step::Stop(..) => "it is drained".into(),
        Step::Start(_) => fault_of(member()?)?,
        Step::Write { leaf_certificates: LeafCertificates::Keep, .. } => "its CA file was changed".into(),
        Step::Write { .. } => certificate_change(member()?, actor).into(),
        Step::Recreate { member_key, .. }
            if member()?.lacks_data() || observation.revision().is_none() && member()?.process().is_none() =>
        {
            actor.member(member_key)?.program()
        }
        Step::Recreate { trust, .. } | Step::Restart { trust, .. } => why_a_new_container(member()?, trust, actor),
        Step::AddLearner(key) if actor.temporary_member.as_ref().is_some_and(|member| member.has_key(key)) => {
            "it holds the data while the only member is replaced".into()
        }
        Step::AddLearner(key) if actor.settled.iter().any(|old| old.name == key.name) => {
            "it rejoins with no data".into()
        }
        Step::AddLearner(_) => "it is new in the configuration".into(),
        Step::Promote(_) => "it has caught up".into(),
        Step::MoveLeader { from, .. } if observation.has_diverged(from) => {
            format!("the data of {} differs from that of other members", from.label())
        }
        Step::MoveLeader { from, .. } if !observation.may_be_copied(from) => {
            format!("the data of {} could not be compared", from.label())
        }
        Step::Remove(peer, _) if observation.has_diverged(peer) => "its data differs from that of other members".into(),
        Step::SetDataAside(key) if observation.member(key)?.has_damaged_data() => {
            "it is damaged, so purge_data does not delete it".into()
        }
        Step::SetDataAside(_) => "it may be the right copy, so purge_data does not delete it".into(),
        Step::MoveLeader { from, .. } => format!("{} is about to stop", from.label()),
        Step::Remove(peer, _) => why_it_leaves(observation.member_of(peer)?, peer.learner, actor),
        Step::CleanUp(..) => "it is out of the cluster".into(),
        Step::Disarm(Alarm::NoSpace) => "the database fits its quota again".into(),
        Step::Disarm(Alarm::Corrupt) => "all members have the same data".into(),
        Step::EnableDowngrade(_) => "the members must convert their files first".into(),
        Step::ConfirmDowngrade(_) => "every member has converted its files".into(),
        Step::CancelDowngrade => "the configuration does not ask for it".into(),
        Step::SetAuth(on) => format!("auth_enabled is {on}"),
        Step::StageSnapshot | Step::SwitchToRestoredData => "the restore has a new id".into(),
        Step::RemoveLeftovers(_) | Step::AllocateDataDir { .. } | Step::Defragment(_) => return None,
    })
}

/// What is wrong on the member's host, if anything is.
pub(super) fn fault_of(member: &ObservedMember) -> Option<String> {
    let Ok(HostState { process, has_data, .. }) = &member.host_state else {
        return Some("its host cannot be reached".into());
    };
    let noun = member.runtime.noun();
    let fault = match process {
        _ if !has_data => "its data is missing",
        None => &format!("its {noun} is missing"),
        Some(Process { damaged: true, .. }) => "its data is damaged",
        Some(Process { was_removed: true, .. }) => "etcd has removed it",
        Some(Process { status: RunState::Stopped, .. }) => &format!("its {noun} is stopped"),
        Some(Process { status: RunState::Paused, .. }) => &format!("its {noun} is paused"),
        Some(Process { status: RunState::Restarting, .. }) => "it keeps crashing",
        Some(_) if has_broken_certificate(member) => "its certificate is expired, missing or damaged",
        Some(_) => return None,
    };
    Some(fault.into())
}

fn certificate_change(member: &ObservedMember, actor: &Actor) -> &'static str {
    let certificates = |member: &Member| member.peer.identity.clone().map(|identity| identity.chain);
    let (old, new) = (actor.former_member(&member.key), actor.wanted_member(&member.key));
    let has_new_ca = old.zip(new).is_some_and(|(old, new)| {
        let cas = || old.trusted.iter().flat_map(|bundle| bundle.iter());
        certificates(new).is_some_and(|chain| !cas().any(|ca| chain.leads_to(ca)))
    });
    match () {
        _ if has_broken_certificate(member) => "they are expired, missing or damaged",
        _ if has_new_ca => "they come from a new CA",
        _ if old.map(DesiredMember::digest_of) == new.map(DesiredMember::digest_of) => "the files on its host differ",
        _ => "they are renewed or changed",
    }
}

fn why_a_new_container(member: &ObservedMember, trust: &TrustBundle, actor: &Actor) -> String {
    let mut reasons: Vec<_> = fault_of(member).into_iter().collect();
    let Some(process) = member.process() else { return reasons.concat() };
    if let Some(wanted) = actor.wanted_member(&member.key).filter(|wanted| wanted.hash() != process.hash) {
        match actor.known().find(|known| known.has_key(&member.key) && known.hash() == process.hash) {
            Some(running) => reasons.extend(differences(running, wanted)),
            None => reasons.push("it runs with other settings than the state has".into()),
        }
    }
    if trust.cas != process.trust.cas {
        let is_wider = trust.cas.is_superset(&process.trust.cas);
        let is_narrower = trust.cas.is_subset(&process.trust.cas);
        reasons.push(match (is_wider, is_narrower) {
            (true, _) => "it is to trust a new CA".into(),
            (_, true) => "it is to stop trusting an old CA".into(),
            _ => "its CA changes".into(),
        });
    }
    reasons.extend((trust.common_names != process.trust.common_names).then(|| "peer_cert_allowed_cn changes".into()));
    reasons.extend(
        (trust.checks_revocations != process.trust.checks_revocations)
            .then(|| "it is to reject revoked certificates".into()),
    );
    if reasons.is_empty() { "it does not serve, or cannot load new certificates".into() } else { join(reasons, "; ") }
}

/// It names flags and not their values, which the plan shows unless they are sensitive.
fn differences(old: &Member, new: &Member) -> Vec<String> {
    let program = match old.stated_version().zip(new.stated_version()) {
        Some((old, new)) if old != new => Some(format!("{old} to {new}")),
        _ if old.runtime == new.runtime && old.image != new.image => {
            Some(format!("{} to {}", old.program(), new.program()))
        }
        _ => None,
    };
    let runtime = (old.runtime != new.runtime).then(|| format!("{} to {}", old.runtime, new.runtime));
    let flags = old.args.keys().chain(new.args.keys()).filter(|flag| old.args.get(*flag) != new.args.get(*flag));
    let arguments = [
        ("server_address", old.server.address != new.server.address),
        ("client_port", old.server.port != new.server.port),
        ("listen_address", old.listen_address != new.listen_address),
        ("metrics_port", old.metrics_port != new.metrics_port),
        ("limits", old.limits != new.limits),
        ("extra_mount", old.mounts != new.mounts && old.runtime == new.runtime),
    ];
    let arguments = arguments.into_iter().filter(|(_, changes)| *changes).map(|(name, _)| name);
    let names: BTreeSet<_> = flags.map(String::as_str).chain(arguments).collect();
    let verb = if names.len() == 1 { "changes" } else { "change" };
    let settings = (!names.is_empty()).then(|| format!("{} {verb}", join(&names, ", ")));
    [program, runtime, settings].into_iter().flatten().collect()
}

fn why_it_leaves(member: &ObservedMember, is_learner: bool, actor: &Actor) -> String {
    let (old, namesake) = (&member.key, actor.wanted.iter().find(|wanted| wanted.name == member.key.name));
    let reason = match namesake.map(Member::key) {
        None if actor.wanted_member(old).is_some() => "it has handed the data over",
        None => "it is no longer in the configuration",
        Some(new) if new.peer_url != old.peer_url => "its peer URL changes",
        Some(new) if new.data_dir != old.data_dir => "its data_dir changes",
        Some(new) if new.wal_dir != old.wal_dir => "its wal_dir changes",
        Some(_) if is_learner => "it has not caught up",
        Some(_) => return fault_of(member).unwrap_or("its peers reject its certificate".into()),
    };
    reason.into()
}

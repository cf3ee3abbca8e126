//! Decides whether members may get their new images and flags, from what the images say of themselves.

use super::downgrade;
use super::inspection::Inspection;
use super::inventory::Inventory;
use super::observation::Observation;
use crate::cluster::Actor;
use crate::cluster::config::{Member, flags};
use crate::cluster::record::Record;
use crate::cluster::rule::Rule;
use crate::etcd::{Version, log};
use crate::runtime::Finished;
use crate::support::{Timestamp, UserError, join};
use anyhow::Result;
use std::collections::BTreeSet;

/// The wanted members on reachable hosts that need a new container.
pub fn changing_members<'a>(actor: &'a Actor, observation: &Observation) -> Vec<&'a Member> {
    let changes = |member: &&Member| {
        let observed =
            observation.member(&member.key()).filter(|observed| observed.host_state.is_ok() && !observed.is_drained);
        observed.is_some_and(|observed| observed.process().is_none_or(|process| process.hash != member.hash()))
    };
    actor.wanted.iter().filter(changes).collect()
}

/// The version that a serving member runs from the same image and with the same flags, which spares a trial run.
pub fn proven_version(
    actor: &Actor,
    inventory: &Inventory,
    member: &Member,
    image_id: &str,
    now: Timestamp,
) -> Option<Version> {
    let runs_alike = |inspection: &&Inspection| {
        let has_same_flags = |old: &Member| {
            old.has_key(&inspection.entry.key)
                && old.args == member.args
                && inspection.loaded_settings(Some(old), now).is_some_and(|loaded| loaded.hash == old.hash())
        };
        inspection.container.as_ref().is_some_and(|container| container.image_id == image_id)
            && actor.known().any(has_same_flags)
    };
    Some(inventory.status_of(inventory.serving_inspections().find(runs_alike)?)?.version)
}

/// Reads the output of etcd, run with the member's flags and `--version`. etcd parses its flags first.
pub fn read_trial_run(member: &Member, output: &str) -> Result<Version, UserError> {
    let (name, image) = (&member.name, &member.image);
    if let Some(version) = output.lines().find_map(|line| Version::parse(line.strip_prefix("etcd Version:")?)) {
        return Ok(version);
    }
    if ["flag provided", "invalid value", "invalid boolean"].iter().any(|words| output.contains(words)) {
        let complaint = output.lines().find(|line| line.contains("flag")).unwrap_or_default().trim();
        let detail = format!(
            "{name}: etcd in {image} says: {complaint}. Correct that in extra_args, or drop the flag by setting it to null."
        );
        return Err(UserError::new("etcd rejects a flag", detail));
    }
    let detail = format!("{name}: {image} gives no etcd version. Check image and version.\n{}", log::excerpt(output));
    Err(UserError::new("The image is not etcd", detail))
}

/// With no member to ask, the images of the last apply say what wrote the data. Restored data is new to any version.
pub fn members_that_wrote_the_data<'a>(actor: &'a Actor, record: &Record, changing: &[&Member]) -> Vec<&'a Member> {
    let gets_new_image = |old: &&Member| changing.iter().any(|new| new.key() == old.key() && new.image != old.image);
    actor.settled.iter().filter(|_| !record.is_just_restored()).filter(gets_new_image).collect()
}

/// Whether a member runs a minor version that the checks have not met, because another run has changed it since.
pub fn has_moved_on(observation: &Observation, checked: &[Version]) -> bool {
    observation.statuses.values().any(|status| checked.iter().all(|known| known.minor() != status.version.minor()))
}

/// Whether `check_change` must know if auth is on.
pub fn depends_on_auth(oldest: Option<Version>, new: Version) -> bool {
    oldest.is_some_and(|oldest| oldest.minor() == (3, 4)) && new.minor() > (3, 4)
}

fn runs_minor(observation: &Observation, version: Version) -> bool {
    observation.statuses.values().any(|status| status.version.minor() == version.minor())
}

/// Gives a warning for a version that works, but should not be used.
pub fn check_change(
    (actor, observation): (&Actor, &Observation),
    member: &Member,
    (oldest, new): (Option<Version>, Version),
    auth_is_on: bool,
) -> Result<Option<UserError>, UserError> {
    let drained = observation.drained_members();
    let outcome = match oldest.filter(|oldest| oldest.minor() != new.minor()) {
        // etcd raises or lowers the cluster's version only while every member answers.
        Some(_) if !drained.is_empty() && !runs_minor(observation, new) => Err(format!(
            "the minor version cannot change while a member is drained. Resume {} first.",
            join(drained, ", ")
        )),
        Some(from) if new.minor() < from.minor() => downgrade::check(actor, observation, member, (from, new)),
        // A downgrade that is reverted halfway may have gone to any patch release.
        Some(_) if new.can_be_downgraded() && runs_minor(observation, new) => Ok(()),
        _ => new.may_follow(oldest, auth_is_on),
    };
    if let Err(cause) = outcome
        && Rule::VersionsMoveOneStepUp.holds()
    {
        let detail = format!("{} with {}: {cause}", member.name, member.image);
        return Err(UserError::new("This change of version cannot work", detail));
    }
    let variables = member.as_imported.iter().flat_map(|as_imported| as_imported.container.env.keys());
    let mut settings =
        variables.filter_map(|name| flags::of_variable(name)).filter(|flag| !member.args.contains_key(flag));
    if let Some(flag) = settings.find(|flag| flag.starts_with("experimental-")).filter(|_| new.minor() >= (3, 7)) {
        let detail = format!(
            "{} sets {flag} by a variable, which etcd {new} would ignore. Set it to null in extra_args, and give its \
             successor there.",
            member.name
        );
        return Err(UserError::new("etcd rejects a flag", detail));
    }
    let corrupts_data = (Version(3, 5, 0)..=Version(3, 5, 2)).contains(&new);
    let detail = format!("{} is etcd {new}. Use 3.5.3 or later.", member.image);
    Ok(corrupts_data.then(|| UserError::new("This etcd can corrupt data", detail)))
}

/// The checks of this file that a plan can make, from the last refresh and from the versions that the images state.
pub fn check_stated_changes(actor: &Actor, observation: &Observation) -> Result<(), UserError> {
    let oldest = observation.statuses.values().map(|status| status.version).min();
    let changing = actor.wanted.iter().filter(|member| {
        observation
            .member(&member.key())
            .and_then(|observed| observed.process())
            .is_none_or(|process| process.hash != member.hash())
    });
    for member in changing {
        check_quota(actor, observation, member)?;
        // The tag of an image that is in use already may be wrong, and the members say what it is.
        let is_in_use = actor.settled.iter().any(|old| old.image == member.image);
        if let Some(new) = member.stated_version().filter(|_| !is_in_use) {
            check_change((actor, observation), member, (oldest, new), observation.auth_enabled == Some(true))?;
        }
    }
    Ok(())
}

/// Checks the version of a member resource that does not exist yet. Its plan has no refresh, so the cluster counts as running
/// what its own members' images state. An older minor version gives only a warning, as other member resources may still run it.
pub fn check_stated_join(actor: &Actor, member: &Member) -> Result<Option<UserError>, UserError> {
    let stated: Option<Vec<_>> = actor.spec.members.values().map(Member::stated_version).collect();
    let is_in_use = actor.spec.members.values().any(|other| other.image == member.image);
    let new = member.stated_version().filter(|_| !is_in_use);
    let Some((oldest, new)) = stated.and_then(|stated| stated.into_iter().min()).zip(new) else { return Ok(None) };
    let auth_is_on = actor.spec.auth_enabled == Some(true);
    match check_change((actor, &Observation::default()), member, (Some(oldest), new), auth_is_on) {
        Ok(_) => Ok(None),
        Err(refusal) if new.minor() < oldest.minor() => Ok(Some(refusal)),
        Err(refusal) => Err(refusal),
    }
}

/// Older versions take the whole of `--peer-cert-allowed-cn` for one name, and would reject every peer.
pub fn check_allowed_names(actor: &Actor, observation: &Observation, oldest: Option<Version>) -> Result<(), UserError> {
    let mut names: BTreeSet<_> =
        actor.wanted.iter().filter_map(|member| member.allowed_cns.as_ref()).flatten().collect();
    if !names.is_empty() {
        // Members admit the names in use too, for as long as a change of name lasts.
        names.extend(observation.peer_certificates_in_use().map(|certificate| &certificate.common_name));
    }
    let Some(version) = oldest.filter(|version| names.len() > 1 && !version.takes_several_allowed_cns()) else {
        return Ok(());
    };
    let detail = format!(
        "etcd {version} takes only one name in --{}, and members would have to admit {}. Use 3.5.15 or later, or leave \
         peer_cert_allowed_cn out until all have one name.",
        flags::ALLOWED_CN,
        join(names, ", ")
    );
    Err(UserError::new("Peers would reject each other", detail))
}

/// One member that is over its quota stops the writes of all.
pub fn check_quota(actor: &Actor, observation: &Observation, member: &Member) -> Result<(), UserError> {
    let quota_of = |member: &Member| member.quota(&actor.spec.defaults.pinned);
    let (quota, size) = (quota_of(member), observation.db_size());
    let largest_quota = actor.settled.iter().chain(actor.spec.members.values()).map(quota_of).max();
    let is_new = actor.former_member(&member.key()).is_none_or(|old| quota_of(old) != quota);
    if is_new && quota < size && Some(quota) < largest_quota {
        let detail = format!(
            "{} would have a quota of {quota} bytes, and the database has {size}. Raise quota-backend-bytes in extra_args.",
            member.name
        );
        return Err(UserError::new("The database is over a member's quota", detail));
    }
    Ok(())
}

/// Whether the members' data must be searched for what the v2 API has written, on which etcd 3.6 does not start.
pub fn needs_v2_check(observation: &Observation, new: &[Version]) -> bool {
    let is_first_3_6 = |new: &Version| new.minor() == (3, 6) && !runs_minor(observation, *new);
    new.iter().any(is_first_3_6) && Rule::V2DataBlocksTheUpgrade.holds()
}

/// Reads the result of `etcdutl check v2store`. Gives a warning if the tool could not tell.
pub fn read_v2_check(member: &Member, finished: &Finished) -> Result<Option<UserError>, UserError> {
    let name = &member.name;
    if let Some(found) = finished.output.lines().find(|line| line.contains("detected custom")) {
        let detail = format!(
            "{name}: etcdutl says: {}. etcd 3.6 would not start on that, so no member was restarted. Stay on 3.5, and:\n\
             1. Apply enable-v2 = true in extra_args, and delete all v2 keys, users and roles.\n\
             2. Apply again without enable-v2, and with snapshot-count = 1. The deletions themselves stay in the WAL until a \
             snapshot, which takes a few writes. That apply makes enough.\n\
             3. Take snapshot-count out, and upgrade.",
            found.trim().trim_start_matches("Error: ")
        );
        return Err(UserError::new("The cluster has data of etcd's v2 API", detail));
    }
    let detail =
        format!("If {name} has any, it will not start on 3.6, and is put back.\n{}", log::excerpt(&finished.output));
    Ok((!finished.succeeded).then(|| UserError::new("A member could not be checked for v2 data", detail)))
}

/// The same as `upgrade_needing_snapshot`, for a downgrade that is not enabled yet.
pub fn downgrade_needing_snapshot(observation: &Observation, new: &[Version]) -> Option<Version> {
    let from = observation.statuses.values().map(|status| status.version).min()?;
    new.iter().copied().min().filter(|to| to.minor() < from.minor() && observation.downgrade_target().is_none())
}

/// The version before whose first start a snapshot must be saved, since a minor upgrade cannot be undone otherwise.
/// An upgrade that an earlier apply began has its snapshot, unless this run began it while no member answered.
pub fn upgrade_needing_snapshot(observation: &Observation, new: &[Version], was_begun_blind: bool) -> Option<Version> {
    let running = observation.statuses.values().map(|status| status.version);
    let from = if was_begun_blind { running.min() } else { running.max() }?;
    new.iter().copied().max().filter(|to| from.minor() < to.minor())
}

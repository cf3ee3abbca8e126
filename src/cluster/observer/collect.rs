//! Collects the facts about one member within a time limit: inspects its host, and asks the member.

use super::cache::Cached;
use super::inspect::Inspector;
use super::{ETCD_TIMEOUT, Observer, data_dir};
use crate::cluster::planner::inspection::{FileAccess, Inspection};
use crate::cluster::planner::inventory::{FactsByMember, MemberFacts};
use crate::cluster::planner::record_choice;
use crate::cluster::planner::runtimes;
use crate::cluster::record::{Entry, Record};
use crate::etcd::Url;
use crate::runtime::Runtime;
use crate::ssh::HostError;
use crate::support::{boxed, lock};
use anyhow::{Result, anyhow};
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::error::Elapsed;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// Whatever the retry settings say: a host that is unreachable is reported, and not waited for.
const HOST_TIMEOUT: Duration = Duration::from_secs(10);
/// For a host that the refresh just before, or another resource, has found unreachable.
pub(super) const SUSPECT_TIMEOUT: Duration = Duration::from_secs(2);
/// For one that this very process has waited for in full, so that a plan's resources do not each wait again.
const KNOWN_DOWN_TIMEOUT: Duration = Duration::from_millis(500);

/// What the record says of a member.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Listing {
    Recorded,
    Unrecorded,
    /// The record may not even name its host, so nobody would find a helper container that a killed run left there.
    /// Its files are read only if it has a container.
    Candidate,
}

/// `given_up` ends the wait for the host before its time limit.
pub(super) async fn member_facts(
    observer: &Observer,
    entry: Entry,
    listing: Listing,
    given_up: CancellationToken,
) -> MemberFacts {
    let inspector = Inspector::new(observer, &entry);
    let (runtime, host_id) = (&*inspector.runtime, inspector.runtime.route().host_id());
    let known_failure = lock(&observer.unreachable).get(&host_id).cloned().filter(|_| !runtime.is_connected());
    if let Some(cause) = known_failure {
        return MemberFacts { entry, inspection: Err(HostError::Unreachable(cause).into()), answer: None };
    }
    let (time_limit, cached) = (time_limit(observer, runtime), observer.cache.get(&entry.key));
    if listing == Listing::Recorded && cached.is_none() {
        expect_connection(observer, &entry);
    }
    let (containers_found, early_inspection) = oneshot::channel();
    // Twice, since a connection that was idle may turn out to have died.
    let inspect_twice = async {
        let early = Some(containers_found).filter(|_| cached.is_none());
        match inspect(&inspector, listing, cached.as_ref(), early).await {
            Err(error) if !matches!(error.downcast_ref(), Some(HostError::Denied(_))) => {
                inspect(&inspector, listing, None, None).await
            }
            outcome => outcome,
        }
    };
    let (inspection, connected) = tokio::join!(
        given_up.run_until_cancelled(within_limit(time_limit, runtime, inspect_twice)),
        connect_early(observer, early_inspection)
    );
    let unreachable = |cause: String| {
        runtime.disconnect();
        lock(&observer.unreachable).insert(host_id.clone(), cause.clone());
        Err(HostError::Unreachable(cause).into())
    };
    let (route, down_for) = (runtime.route(), runtime.unreachable_for());
    let inspection = match inspection {
        Some(Ok(inspection)) => inspection,
        Some(Err(waited)) => unreachable(format!("{route} does not answer within {:.0?}", waited.max(down_for))),
        None => unreachable(format!("{route} does not answer, and the other members cannot connect to it either")),
    };
    let mut answer = None;
    match &inspection {
        Ok(inspection) => {
            lock(&observer.unreachable).remove(&host_id);
            observer.cache.insert(inspection.clone());
            observer.remember_keys(inspection);
            answer = match connected {
                _ if !inspection.runs() => None,
                Err(error) if error.is::<Elapsed>() => Some(Err(error)),
                _ => Some(
                    observer
                        .connections
                        .ask(&entry.key.peer_url, || observer.connect_options(inspection), ETCD_TIMEOUT)
                        .await,
                ),
            };
        }
        Err(error) if matches!(error.downcast_ref(), Some(HostError::Unreachable(_))) && !runtime.is_connected() => {
            lock(&observer.unreachable).insert(host_id, error.to_string());
        }
        Err(_) => {}
    }
    MemberFacts { entry, inspection, answer }
}

fn time_limit(observer: &Observer, runtime: &dyn Runtime) -> Duration {
    let was_waited_for = runtime.unreachable_for() + SUSPECT_TIMEOUT >= HOST_TIMEOUT;
    let is_suspect = was_waited_for || lock(&observer.suspects).contains(&runtime.route().host_id());
    if !is_suspect || runtime.is_connected() {
        HOST_TIMEOUT
    } else if runtime.unreachable_for() >= HOST_TIMEOUT {
        KNOWN_DOWN_TIMEOUT
    } else {
        SUSPECT_TIMEOUT
    }
}

/// Waits `limit` for `work`, or all of `HOST_TIMEOUT` if the host has connected within `limit`. On a timeout, the error
/// says how long this function waited.
async fn within_limit<T>(limit: Duration, runtime: &dyn Runtime, work: impl Future<Output = T>) -> Result<T, Duration> {
    let mut work = std::pin::pin!(work);
    match timeout(limit, &mut work).await {
        Err(_) if limit < HOST_TIMEOUT && runtime.is_connected() => {
            timeout(HOST_TIMEOUT - limit, work).await.map_err(|_| HOST_TIMEOUT)
        }
        outcome => outcome.map_err(|_| limit),
    }
}

/// `early` gets the inspection as soon as it has the containers.
#[boxed]
async fn inspect(
    inspector: &Inspector<'_>,
    listing: Listing,
    cached: Option<&Cached>,
    early: Option<oneshot::Sender<Inspection>>,
) -> Result<Inspection> {
    let mut inspection = inspector.containers(listing == Listing::Recorded).await?;
    if listing == Listing::Candidate && inspection.container.is_none() && !inspection.name_taken {
        return Ok(Inspection { file_access: FileAccess::Skipped, ..inspection });
    }
    if let Some(early) = early {
        early.send(inspection.clone()).ok();
    }
    inspector.read_files(&mut inspection, cached).await?;
    let data_path = inspection.mounted_data_path().unwrap_or(inspection.entry.data_path.clone());
    inspector.check_data(&mut inspection, &data_path).await?;
    Ok(inspection)
}

/// Most members listen where the record says, and accept the actor's first login.
fn expect_connection(observer: &Observer, entry: &Entry) {
    let actor = &observer.actor;
    if observer.connections.get(&entry.key.peer_url).is_none()
        && let Some(url) = Url::parse(&entry.client_url).filter(|url| !url.plain)
        && let Some(login) = actor.logins(observer.env.now()).into_iter().next()
    {
        observer.network.expect_connection(&actor.route_to(entry), url, actor.cas().into_values().collect(), login);
    }
}

/// Connects to the member while its files are read, with the certificates that the actor already has.
async fn connect_early(observer: &Observer, inspection: oneshot::Receiver<Inspection>) -> Result<()> {
    let Some(inspection) = inspection.await.ok().filter(Inspection::runs) else { return Ok(()) };
    let (peer_url, options) = (&inspection.entry.key.peer_url, observer.connect_options(&inspection));
    if observer.connections.get(peer_url).is_none() && !options.logins.is_empty() {
        observer.connections.open(peer_url, &options, ETCD_TIMEOUT).await?;
    }
    Ok(())
}

/// For when no host has the record. Each member's marker then says which of its directories is current.
pub(super) async fn record_from_state(observer: &Observer, collected: &mut FactsByMember) -> Record {
    let mut record = record_choice::from_state(&observer.actor, collected);
    for entry in &mut record.entries {
        let Some(facts) = collected.get_mut(&entry.key) else { continue };
        let Some(inspection) = facts.inspection.as_ref().ok().filter(|found| record_choice::needs_marker(found)) else {
            continue;
        };
        let files = observer.files(entry, inspection.container.as_ref());
        let marker = timeout(HOST_TIMEOUT, data_dir::read_marker(&*files, &entry.key.data_dir)).await;
        match marker.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(marker) => record_choice::recover_data_path(&observer.actor, entry, inspection, marker),
            Err(error) => facts.inspection = Err(error),
        }
    }
    record
}

/// The newest record may name another data directory than the one that was checked. And data that was missing is looked
/// for again now, after all answers are in: a member that was starting may have made it and answered since.
pub(super) async fn complete(observer: &Observer, entry: &Entry, facts: &mut MemberFacts) {
    facts.entry = entry.clone();
    let Ok(inspection) = &mut facts.inspection else { return };
    if std::mem::replace(&mut inspection.entry, entry.clone()).paths != entry.paths {
        inspection.files = inspection.files.with_paths_of(entry);
    }
    let inspector = Inspector::new(observer, entry);
    let check = async {
        runtimes::check_same_docker(inspection, inspector.runtime.docker_socket())?;
        inspector.check_data(inspection, &entry.data_path).await?;
        inspector.check_mount(inspection).await
    };
    match timeout(HOST_TIMEOUT, check).await.unwrap_or_else(|_| Err(anyhow!("{} stopped answering", entry.route))) {
        Ok(()) => observer.cache.note_data(&entry.key, inspection.data.clone()),
        Err(error) => facts.inspection = Err(error),
    }
}

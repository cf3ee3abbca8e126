//! What a create makes of the records, containers and data that earlier clusters left on its hosts.

use super::{Mode, Reconciler};
use crate::cluster::Actor;
use crate::cluster::config::placement::index_in;
use crate::cluster::config::{CONFIG_ROOT, Member, MemberKey, Spec, default_data_dir};
use crate::cluster::observer::{Inventory, Observer};
use crate::cluster::planner::Refusal;
use crate::cluster::planner::bootstrap::{self, DoesNotFit, InitialMember, Source};
use crate::cluster::planner::observation::Ownership;
use crate::cluster::record::data_dir::{Contents, Marker, may_hold_unmarked_data};
use crate::cluster::record::{Entry, Owner, PROVIDER_DIR, Phase, Record};
use crate::runtime::{Docker, Files};
use crate::ssh::Pool;
use crate::support::{UserError, all_ok, boxed, join, pending_create, random_id};
use anyhow::{Context, Result, bail};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

const DOES_NOT_FIT: &str = "The hosts hold data of other members";
const WAY_OUT: &str = "To resume it, create exactly the members that it had, with member blocks. To start empty, use other names or another data_dir, or delete the old data.";

/// The newest record of each cluster that has been on these hosts, the newest first.
pub(super) struct Past {
    /// Those that had a member's name, or whose unfinished create had its address.
    pub predecessors: Vec<Record>,
    others: Vec<Record>,
}

fn does_not_fit(observed_members: String, old: Option<&Record>) -> anyhow::Error {
    let had = old.map(|old| {
        format!(
            " It had {}.",
            join(old.entries.iter().map(|entry| format!("{} at {}", entry.key, entry.key.peer_url)), ", ")
        )
    });
    let detail = format!(
        "An earlier cluster left data in {observed_members}, which does not fit these members.{} {WAY_OUT}",
        had.unwrap_or_default()
    );
    UserError::new(DOES_NOT_FIT, detail).into()
}

impl Reconciler {
    pub(super) fn files<'a>(&self, docker: &'a Docker, member_key: &MemberKey) -> Files<'a> {
        Files { docker, helper: self.actor().helper(member_key), through: None }
    }

    pub(super) async fn read_the_past(&self) -> Result<Past> {
        let wanted = &self.actor().wanted;
        let hosts: BTreeMap<_, _> = wanted.iter().map(|member| (member.route.host_id(), member)).collect();
        let found = all_ok(hosts.iter().map(async |(host_id, member)| {
            let docker = self.observer.runtimes.get(&member.route);
            let mut config_dirs = BTreeMap::<String, BTreeMap<_, _>>::new();
            for (path, file) in self.files(&docker, &member.key()).read_directory(CONFIG_ROOT).await? {
                if let Some((config_dir, name)) = path.split_once('/') {
                    config_dirs.entry(config_dir.into()).or_default().insert(name.to_owned(), file);
                }
            }
            let in_the_way = |config_dir: &str, record: &Record| {
                let unfinished =
                    matches!(record.phase, Phase::Bootstrapping { .. }) || pending_create::exists(&record.incarnation);
                let here = || wanted.iter().filter(|member| member.route.host_id() == *host_id);
                record.entries.iter().filter(|old| old.key.name == config_dir).any(|old| {
                    here()
                        .any(|member| member.name == config_dir || unfinished && member.peer.url() == old.key.peer_url)
                })
            };
            let records =
                config_dirs.iter().filter_map(|(config_dir, files)| Some((config_dir, Record::read(files).ok()??)));
            anyhow::Ok(
                records.map(|(config_dir, record)| (in_the_way(config_dir, &record), record)).collect::<Vec<_>>(),
            )
        }));
        let mut found = found.await?.concat();
        found.sort_by_key(|(in_the_way, record)| std::cmp::Reverse((*in_the_way, record.age())));
        let mut met = BTreeSet::new();
        found.retain(|(_, record)| met.insert(record.incarnation.clone()));
        let pick = |which| found.iter().filter(|(kind, _)| *kind == which).map(|(_, record)| record.clone()).collect();
        Ok(Past { predecessors: pick(true), others: pick(false) })
    }

    /// A cluster that is created again may get other names, if it goes by size, or lose a `data_dir` that it had only
    /// inherited. It must not quietly start empty beside its data.
    pub(super) async fn refuse_to_start_empty(&self, past: &Past) -> Result<()> {
        let (wanted, cluster) = (&self.actor().wanted, &self.actor().spec.name);
        let by_size = wanted.iter().all(|member| member.placed);
        let destroyed = past.predecessors.iter().chain(&past.others).filter(|old| old.phase == Phase::Destroyed);
        let entries: Vec<_> = destroyed.flat_map(|old| old.entries.iter().map(move |entry| (old, entry))).collect();
        for (old, entry) in entries {
            let succeeds = |member: &&Member| {
                let renamed = by_size && old.name == *cluster && index_in(&entry.key.name).is_some();
                let moved = member.name == entry.key.name && member.data_dir == default_data_dir(&member.name);
                member.route.host_id() == entry.route.host_id() && (renamed || moved)
            };
            let Some(member) = wanted.iter().find(succeeds) else { continue };
            let docker = self.observer.runtimes.get(&member.route);
            if self.files(&docker, &member.key()).exists(&format!("{}/member/wal", entry.data())).await? {
                return Err(does_not_fit(format!("{} on {}", entry.data(), member.route), Some(old)));
            }
        }
        Ok(())
    }

    /// Removes the containers of a create that never finished. A cluster that did finish is somebody's, and is refused.
    pub(super) async fn clear_away(&self, pool: &Arc<Pool>, old: &mut Record) -> Result<()> {
        let spec = Spec { incarnation: old.incarnation.clone(), ..self.actor().spec.clone() };
        let actor = Actor { host_keys: self.observer.runtimes.hosts.keys(), ..Actor::for_cluster(&spec, None, None) };
        let mut reconciler =
            Self::on(Arc::new(Observer::new(pool, actor).following(old.entries.clone())), Mode::Apply, &self.stop);
        let inventory = reconciler.take_inventory().await?;
        *old = inventory.record.clone();
        let exists = inventory.observation.observed_members.iter().find(|observed| {
            observed.ownership != Ownership::Unrecorded
                && (observed.host_state.is_err() || observed.process().is_some())
        });
        let revision = inventory.observation.statuses.values().map(|status| status.revision).max().unwrap_or(i64::MAX);
        if let Some(observed) =
            exists.filter(|_| old.phase == Phase::Live && !pending_create::vouches_for(&old.incarnation, revision))
        {
            let detail = format!(
                "{} on {} belongs to the cluster {:?}, which this state does not know. To manage that cluster here, use \
                 `terraform import` with the ID {}. For a second cluster, use other member names and ports. \
                 create_before_destroy needs those too, or other hosts.",
                observed.key, observed.location.address, old.name, observed.location.address
            );
            bail!(UserError::new("Another cluster runs on these hosts", detail));
        }
        if old.phase == Phase::Live && exists.is_some() {
            let member_keys =
                |record: &Record| record.entries.iter().map(|entry| entry.key.clone()).collect::<BTreeSet<_>>();
            let untouched = revision <= 1 && member_keys(old) != self.wanted_keys();
            old.phase = Phase::Bootstrapping { token: untouched.then(random_id) };
        }
        // The claim fences off a create that is still running.
        reconciler.raise_fence(&Inventory { record: old.clone(), ..inventory.clone() }).await?;
        reconciler.clean_up_all(&inventory, false).await?;
        old.generation += 1;
        pending_create::forget(&old.incarnation);
        reconciler.take_warnings().into_iter().for_each(|warning| self.warn(warning.summary, warning.detail));
        Ok(())
    }

    fn wanted_keys(&self) -> BTreeSet<MemberKey> {
        self.actor().wanted.iter().map(Member::key).collect()
    }

    /// Collects what the hosts hold, for `bootstrap::first_record` to decide on.
    #[boxed]
    pub(super) async fn first_record(&self, inventory: &Inventory, old: Option<&Record>) -> Result<Record> {
        let actor = self.actor();
        let markers = all_ok(actor.wanted.iter().map(async |member| {
            Marker::read(&self.files(&self.observer.runtimes.get(&member.route), &member.key()), &member.data_dir).await
        }))
        .await?;
        let initial_members = actor
            .wanted
            .iter()
            .zip(&markers)
            .map(|(member, marker)| self.initial_member(inventory, member, old, marker));
        let initial_members = all_ok(initial_members).await?;
        let generations = markers.iter().flatten().map(|marker| marker.generation).chain(old.map(|old| old.generation));
        let blank = Record {
            generation: generations.max().unwrap_or(0),
            staging: old.and_then(|old| old.staging.clone()),
            ..Record::new(&actor.spec.incarnation, &actor.spec.name)
        };
        let random = (random_id(), blank.fresh_path());
        bootstrap::first_record(blank, &initial_members, old, random).map_err(|DoesNotFit| {
            let holders = initial_members.iter().filter(|initial_member| initial_member.contents == Contents::Data);
            does_not_fit(
                join(holders.map(|holder| format!("{} on {}", holder.entry.data(), holder.entry.route)), ", "),
                old,
            )
        })
    }

    async fn initial_member<'a>(
        &self,
        inventory: &Inventory,
        member: &Member,
        old: Option<&'a Record>,
        marker: &'a Option<Marker>,
    ) -> Result<InitialMember<'a>> {
        let (member_key, docker) = (member.key(), self.observer.runtimes.get(&member.route));
        let (files, wanted) = (self.files(&docker, &member_key), Entry::new(member, &Owner::Cluster));
        let source = Source::choose(&wanted, old, marker.as_ref());
        let entry = source.locate(wanted);
        let contents = Contents::of(&files, &entry.data()).await?;
        match source {
            Source::Record(_, Entry { mount_point: Some(mount_point), .. })
                if contents < Contents::Data
                    && files.mount_point_of(mount_point).await?.as_ref() != Some(mount_point) =>
            {
                let (address, mount_point) = (member.route.address().into(), mount_point.clone());
                let refusal = Refusal::DiskNotMounted { member_key, address, mount_point };
                bail!(UserError::new(refusal.summary(), refusal.to_string()));
            }
            Source::Nothing if may_hold_unmarked_data(&files, &member.data_dir).await? => {
                let detail = format!(
                    "{0}/{PROVIDER_DIR} on {1} may hold newer data of {member_key}, from a restore or a repair, and no record is left \
                     to say which copy is current. Put the `member` directory that you want at {0}/member, move \
                     {0}/{PROVIDER_DIR} elsewhere, and apply again.",
                    member.data_dir, member.route
                );
                bail!(UserError::new("A host holds several copies of a member's data", detail));
            }
            _ => {}
        }
        let (_, inspection) = inventory.inspections.get(&member_key).context("a host was not seen")?;
        Ok(InitialMember { entry, source, contents, has_record: inspection.record()?.is_some() })
    }

    /// A `restore` block may stay in the configuration after it has run, and must not then pass over newer data.
    pub(super) async fn refuse_to_repeat_restore(&self, past: &Past, id: &String) -> Result<()> {
        let ran_it = |old: &&Record| {
            old.name == self.actor().spec.name
                && old.restored.contains(id)
                && !matches!(old.phase, Phase::Bootstrapping { .. })
        };
        let earlier: Vec<_> = past.predecessors.iter().chain(&past.others).filter(ran_it).collect();
        for entry in earlier.iter().flat_map(|old| &old.entries) {
            let docker = self.observer.docker(entry);
            let (files, data) = (self.files(&docker, &entry.key), entry.data());
            let contents = tokio::time::timeout(Duration::from_secs(10), Contents::of(&files, &data)).await;
            if !matches!(contents, Ok(Ok(contents)) if contents < Contents::DatabaseOnly) {
                let detail = format!(
                    "An earlier cluster ran the restore {id:?}, and its later writes may still be in {data} on {}. To \
                     resume them, create exactly the members that it had, with member blocks: {}. To start from the \
                     snapshot again, give the restore a new id.",
                    entry.route,
                    join(
                        earlier[0].entries.iter().map(|entry| format!("{} at {}", entry.key, entry.key.peer_url)),
                        ", "
                    )
                );
                bail!(UserError::new("The restore has run before", detail));
            }
        }
        if !earlier.is_empty() {
            let detail = format!("An earlier cluster ran the restore {id:?} too, and its data has been deleted since.");
            self.warn("The restore runs again", detail);
        }
        Ok(())
    }

    /// Data that no record describes shows whose it is only once it runs.
    pub(super) fn check_the_fit(&self, bootstrapped: Result<()>) -> Result<()> {
        let observation = &self.last.as_ref().context("nothing was observed")?.observation;
        let others: Vec<_> =
            observation.peers().filter(|peer| observation.member_of(peer).is_none()).map(|peer| peer.label()).collect();
        match bootstrapped {
            Err(error) if observation.member_list.is_none() && !self.stop.is_cancelled() => {
                bail!(UserError::new(
                    DOES_NOT_FIT,
                    format!("The data on the hosts forms no quorum with these members. {WAY_OUT}\n\n{error:#}")
                ))
            }
            _ if !others.is_empty() => bail!(UserError::new(
                DOES_NOT_FIT,
                format!("The data on the hosts also has the members {}. {WAY_OUT}", join(others, ", "))
            )),
            bootstrapped => bootstrapped,
        }
    }
}

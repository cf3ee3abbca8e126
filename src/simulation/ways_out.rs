//! What a user does after a refusal, as the guides describe it. Each way out is open only where the world shows its
//! cause, and only once.

use super::checker::{self, Restore};
use super::config::{Config, Flags};
use super::faults::{self, Fault, FaultKind};
use super::shared::Shared;
use super::state::State;
use super::story::{Command, Event, Player};
use super::terraform::Action;
use super::world::address;
use super::world::disk::Node;
use super::world::{EtcdProcess, HOSTS, World, host_at, nat_address};
use crate::cluster::config::Member;
use crate::cluster::config::labels;
use crate::etcd::Peer;
use crate::pki::Chain;
use crate::runtime::InspectedContainer;
use std::collections::BTreeSet;
use std::time::Duration;

/// A new CA takes up to three passes, and a member resource does one with each apply.
pub const APPLIES_WITH_MEMBER_RESOURCES: usize = 4;

/// Takes out of the configuration what can never work.
pub fn correct_mistakes(player: &Player, config: &mut Config) {
    let shared = player.simulation.lock();
    if !matches!(config.flags, Flags::Working(_)) {
        config.flags = Flags::Working(0);
    }
    // A member resource cannot get a certificate from a CA whose key is write-only.
    config.has_keys_on_hosts &= config.ca.is_none() || config.member_resources.is_empty();
    config.names_nat_addresses |= shared.world.environment.is_behind_nat;
    if shared
        .world
        .stores
        .iter()
        .map(|store| &store.state)
        .chain(&shared.world.snapshots)
        .any(|state| state.minor_version > 4)
    {
        config.version = config.version.max(1);
    }
    let can_be_read = |restore: &Restore| matches!(restore, Restore::Snapshot { snapshot, .. } if *snapshot < shared.world.snapshots.len());
    config.restore = config.restore.filter(can_be_read);
}

#[derive(Default)]
pub struct WaysOut {
    taken: BTreeSet<&'static str>,
}

impl WaysOut {
    /// False if the world shows no cause for a refusal, or its way out has not worked.
    pub async fn take_one(&mut self, player: &mut Player, config: &mut Config) -> bool {
        let has_state = player.state(0).cluster.is_some();
        let is_being_destroyed = player.simulation.lock().checker.has_unfinished_destroy;
        if self.takes(player, "the destroy is finished", has_state && is_being_destroyed) {
            if !matches!(player.run(&Command::new(Action::Destroy, config.clone())).await, Some(Ok(()))) {
                forget(player, |state| (state.members, state.deposed) = Default::default());
                player.run(&Command::new(Action::Destroy, config.clone())).await;
            }
            return true;
        }
        self.forget_a_replaced_cluster(player)
            || self.remove_containers_of_earlier_clusters(player)
            || self.remove_containers_in_other_runtimes(player, config)
            || self.restart_members_that_miss_their_files(player)
            || self.remove_members_of_no_state(player)
            || self.move_away_foreign_data(player)
            || self.give_the_restore_a_new_id(player, config)
            || self.delete_old_data(player, config)
            || self.restore(player, config).await
            || self.repair_before_editing(player).await
            || self.change_the_ca_before_adding_members(player, config).await
            || self.remove_members_that_overlapping_runs_left(player, config)
            || self.restart_members_with_other_cas_than_labelled(player)
            || self.remove_containers_of_rejected_member_resources(player).await
            || self.start_member_resources_by_hand(player)
            || self.give_up_member_resources(player, config)
    }

    fn takes(&mut self, player: &Player, way_out: &'static str, has_cause: bool) -> bool {
        let takes_it = has_cause && self.taken.insert(way_out);
        if takes_it {
            player.simulation.lock().say(format_args!("! {way_out}"));
        }
        takes_it
    }

    /// A create with a lost state has put another cluster on the hosts.
    fn forget_a_replaced_cluster(&mut self, player: &mut Player) -> bool {
        let is_replaced = {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            let own = player.state(0).incarnation();
            let members = player.state(0).cluster.iter().flat_map(|cluster| cluster.spec.members.values());
            let hosts: Vec<_> =
                members.filter_map(|member| host_at(&member.peer.address)).map(|host| &world.hosts[&host]).collect();
            let mut containers = hosts.iter().flat_map(|host| &host.containers);
            let has_container = containers.any(|found| found.inspected.config.labels.get(labels::INCARNATION) == own);
            let is_anothers_record = |(path, node): (&String, &Node)| {
                path.ends_with("/record.json")
                    && matches!(node, Node::File(stored) if own.is_some_and(|own| !stored.file.text().contains(own)))
            };
            checker.has_had_create_without_state()
                && !has_container
                && hosts.iter().flat_map(|host| host.disk.below("/etc")).any(is_anothers_record)
        };
        if !self.takes(player, "the cluster is taken out of the state", is_replaced) {
            return false;
        }
        forget(player, |state| *state = State::default());
        player.simulation.lock().checker.clients.cluster = None;
        true
    }

    /// A destroy warns of the containers that it leaves on a host that it cannot reach.
    pub fn remove_containers_of_earlier_clusters(&mut self, player: &Player) -> bool {
        let mut left = vec![];
        {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            for (number, host) in world
                .hosts
                .iter()
                .filter(|_| checker.has_had_fault_since(Duration::ZERO) || checker.has_had_stale_effect())
            {
                let containers = host.containers.iter().map(|container| &container.inspected);
                let of_another = containers.filter(|found| {
                    found
                        .config
                        .labels
                        .get(labels::INCARNATION)
                        .is_some_and(|id| Some(id) != player.state(0).incarnation())
                });
                left.extend(of_another.map(|found| (*number, found.id.clone())));
            }
        }
        self.takes(player, "the containers of earlier clusters are removed", !left.is_empty()) && {
            change_world(player, |world| left.iter().for_each(|(host, id)| world.remove_container(*host, id)));
            true
        }
    }

    /// A warning names the container of a member that has left while its host was unreachable. The provider removes it by
    /// itself only if that host's next member has the same runtime.
    pub fn remove_containers_in_other_runtimes(&mut self, player: &Player, config: &Config) -> bool {
        let mut left = vec![];
        {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            let record = player.state(0).cluster.as_ref().and_then(|cluster| cluster.private.record.as_ref());
            let may_have_warned = checker.has_had_fault_since(Duration::ZERO) || checker.has_lost_a_reply();
            let state = checker::newest_state(world, checker.clients.cluster).filter(|_| may_have_warned);
            for (number, host) in &world.hosts {
                let is_left = |found: &&InspectedContainer| {
                    let mut entries = record.iter().flat_map(|record| &record.entries);
                    let is_looked_at = entries.any(|entry| {
                        host_at(entry.route.address()) == Some(*number) && entry.runtimes.contains(found.config.runtime)
                    });
                    let mut running = world.processes.iter().filter(|process| process.container == found.id);
                    let has_left = state.is_some_and(|state| {
                        running.all(|process| state.member(world.store_of(process).member).is_none())
                    });
                    has_left && !is_looked_at && found.config.runtime != config.runtime_on(*number)
                };
                left.extend(
                    host.containers
                        .iter()
                        .map(|container| &container.inspected)
                        .filter(is_left)
                        .map(|found| (*number, found.id.clone())),
                );
            }
        }
        self.takes(player, "the containers that were left in another runtime are removed", !left.is_empty()) && {
            change_world(player, |world| left.iter().for_each(|(host, id)| world.remove_container(*host, id)));
            true
        }
    }

    fn give_the_restore_a_new_id(&mut self, player: &Player, config: &mut Config) -> bool {
        let Some(Restore::Snapshot { id, .. }) = &mut config.restore else { return false };
        let has_run = player.simulation.lock().world.stores.iter().any(|store| store.state.restored_from.is_some());
        self.takes(player, "the restore gets a new id", player.state(0).cluster.is_none() && has_run) && {
            *id += 50;
            true
        }
    }

    /// One of two runs without a lease may write the record without a member that the other has added.
    pub fn remove_members_that_overlapping_runs_left(&mut self, player: &Player, config: &Config) -> bool {
        let is_configured = |peer: &Peer| {
            config.placements().any(|member| peer.peer_url.contains(&format!("//{}:", address(member.host))))
        };
        let has_overlapped = player.simulation.lock().checker.has_had_stale_effect();
        self.remove_with_etcdctl(player, "the members that the record has lost are removed with etcdctl", |peer| {
            has_overlapped && !is_configured(peer)
        })
    }

    /// One of two runs without a lease may write a member's CAs just before the other starts it.
    fn restart_members_with_other_cas_than_labelled(&mut self, player: &Player) -> bool {
        let mut mislabelled = vec![];
        {
            let Shared { world, checker, .. } = &mut *player.simulation.lock();
            let loaded: Vec<_> = world
                .processes
                .iter()
                .map(|process| {
                    (
                        process.host,
                        process.container.clone(),
                        process.cas.iter().map(|ca| ca.fingerprint()).collect::<Vec<_>>(),
                    )
                })
                .collect();
            for (host, id, cas) in loaded.into_iter().filter(|_| checker.has_had_stale_effect()) {
                let label =
                    world.container(host, &id).and_then(|found| found.inspected.config.labels.get(labels::TRUST));
                let differs = |label: &String| {
                    label.matches("fingerprint").count() != cas.len() || !cas.iter().all(|ca| label.contains(ca))
                };
                mislabelled.extend(label.is_some_and(differs).then_some((host, id)));
            }
        }
        self.takes(player, "the members that reject a CA are stopped", !mislabelled.is_empty()) && {
            change_world(player, |world| mislabelled.iter().for_each(|(host, id)| world.stop_container(*host, id)));
            true
        }
    }

    /// A member whose directory was deleted under it answers nobody, and may be what the quorum rests on. The provider
    /// cannot know, and so does not stop it while another voter is down.
    fn restart_members_that_miss_their_files(&mut self, player: &Player) -> bool {
        let blind: Vec<_> = {
            let world = &player.simulation.lock().world;
            let is_blind = |process: &&EtcdProcess| world.peer_certificate(process).is_none();
            world.processes.iter().filter(is_blind).map(|process| (process.host, process.container.clone())).collect()
        };
        self.takes(player, "the members that have lost their certificates are stopped", !blind.is_empty()) && {
            change_world(player, |world| blind.iter().for_each(|(host, id)| world.stop_container(*host, id)));
            true
        }
    }

    /// The cluster's resource refuses a change that needs them, and says to bring them back.
    fn start_member_resources_by_hand(&mut self, player: &Player) -> bool {
        let mut stopped = vec![];
        for (number, host) in &player.simulation.lock().world.hosts {
            let containers = host.containers.iter().map(|container| &container.inspected);
            let is_resting = |found: &&InspectedContainer| {
                found.config.name.starts_with("etcd-r") && found.restarts_itself && !found.is_running()
            };
            stopped.extend(containers.filter(is_resting).map(|found| (*number, found.id.clone())));
        }
        self.takes(player, "stopped member resources are started by hand", !stopped.is_empty()) && {
            change_world(player, |world| {
                for (host, id) in &stopped {
                    world.set_paused(*host, id, false);
                    world.start_container(*host, id).ok();
                }
            });
            true
        }
    }

    /// The refusals say so where a member resource that is down keeps one of the cluster's own from joining again, and
    /// where a disk that was mounted late has put old data under it.
    fn give_up_member_resources(&mut self, player: &Player, config: &mut Config) -> bool {
        let down: Vec<_> = {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            let state = checker::newest_state(world, checker.clients.cluster);
            let mut own = player.state(0).cluster.iter().flat_map(|cluster| cluster.spec.members.values());
            let is_out = |member: &Member| {
                state.is_some_and(|state| state.members.iter().all(|peer| peer.peer_url != member.peer.url()))
            };
            let has_cause = own.any(is_out) || checker.has_had_unmounted_disk;
            let serves = |host| world.processes.iter().any(|process| process.host == host && world.serves(process));
            config
                .member_resources
                .iter()
                .map(|member| member.host)
                .filter(|host| has_cause && !serves(*host))
                .collect()
        };
        self.takes(player, "the member resources that are down are given up", !down.is_empty()) && {
            config.member_resources.retain(|member| !down.contains(&member.host));
            true
        }
    }

    /// Only the peers know that they reject such a member, so the cluster's resource waits for its vote in vain.
    async fn remove_containers_of_rejected_member_resources(&mut self, player: &mut Player) -> bool {
        let rejected: Vec<_> = {
            let world = &player.simulation.lock().world;
            let is_rejected = |process: &&EtcdProcess| {
                let store = world.store_of(process);
                store.state.member(store.member).is_some_and(|peer| peer.name.starts_with('r'))
                    && world.peer_certificate(process).is_some_and(|own| lacks_nat_address(world, process, own))
            };
            world
                .processes
                .iter()
                .filter(is_rejected)
                .map(|process| (process.host, process.container.clone()))
                .collect()
        };
        self.takes(player, "the containers of rejected member resources are removed", !rejected.is_empty()) && {
            change_world(player, |world| rejected.iter().for_each(|(host, id)| world.remove_container(*host, id)));
            if let Some(applied) = player.state(0).applied_config() {
                apply_until_settled(player, Config { names_nat_addresses: true, ..applied }).await;
            }
            true
        }
    }

    /// Such are a member resource whose state was never saved, and a learner that a frozen run added as it woke up.
    pub fn remove_members_of_no_state(&mut self, player: &Player) -> bool {
        let state = player.state(0);
        let of_resources =
            state.members.values().chain(&state.deposed).filter_map(|found| found.private.member.as_ref());
        let known: BTreeSet<_> = of_resources.map(|member| member.peer.url()).collect();
        let has_overlapped = player.simulation.lock().checker.has_had_stale_effect();
        let is_unmanaged = |peer: &Peer| {
            peer.name.starts_with('r') && !known.contains(&peer.peer_url) || peer.learner && has_overlapped
        };
        self.remove_with_etcdctl(player, "the members that no state has are removed with etcdctl", is_unmanaged)
    }

    fn remove_with_etcdctl(&mut self, player: &Player, way_out: &'static str, must_go: impl Fn(&Peer) -> bool) -> bool {
        let removals: Vec<_> = {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            let Some(leader) = checker::leader_of(world, checker.clients.cluster) else { return false };
            world
                .store_of(leader)
                .state
                .members
                .iter()
                .filter(|peer| must_go(peer))
                .map(|peer| (leader.id, peer.id))
                .collect()
        };
        self.takes(player, way_out, !removals.is_empty()) && {
            change_world(player, |world| {
                for (leader, id) in removals {
                    world.change_member(leader, id, |members, index| drop(members.remove(index))).ok();
                }
            });
            true
        }
    }

    /// A disk that is mounted late may put another cluster's data under a member.
    fn move_away_foreign_data(&mut self, player: &Player) -> bool {
        let misled: Vec<_> = {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            let is_misled = |process: &&EtcdProcess| {
                checker.has_had_unmounted_disk
                    && checker.clients.cluster.is_some_and(|own| own != world.store_of(process).cluster)
            };
            world.processes.iter().filter(is_misled).map(|process| (process.host, process.container.clone())).collect()
        };
        self.takes(player, "another cluster's data is moved away", !misled.is_empty()) && {
            change_world(player, |world| {
                for (host, id) in misled {
                    world.stop_container(host, &id);
                    faults::wipe_data(world, host);
                }
            });
            true
        }
    }

    fn delete_old_data(&mut self, player: &Player, config: &Config) -> bool {
        let has_data = {
            let world = &player.simulation.lock().world;
            config.members.iter().any(|member| {
                world.hosts[&member.host].disk.below("/var").any(|(_, node)| matches!(node, Node::Data(_)))
            })
        };
        self.takes(player, "the old data is deleted", player.state(0).cluster.is_none() && has_data) && {
            player.simulation.lock().checker.clients.cluster = None;
            change_world(player, |world| {
                for host in 1..=HOSTS {
                    Fault(FaultKind::Reinstalled, host).strike(world);
                    faults::wipe_data(world, host);
                }
            });
            true
        }
    }

    /// The cluster's resource only warns where member resources cost it the quorum, even if no state has them.
    pub async fn restore_without_member_resources(&mut self, player: &mut Player, config: &mut Config) -> bool {
        let has_cause = {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            world.serving_leaders().next().is_none() && has_member_resources(player, world, checker.clients.cluster)
        };
        has_cause && self.restore(player, config).await
    }

    async fn restore(&mut self, player: &mut Player, config: &mut Config) -> bool {
        let has_lost_quorum = {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            let record = player.state(0).cluster.as_ref().and_then(|cluster| cluster.private.record.as_ref());
            // Nothing repairs a member resource's member that was taken off the record, or that no state has.
            let is_recorded = |peer: &Peer| {
                record.iter().flat_map(|record| &record.entries).any(|entry| entry.key.peer_url == peer.peer_url)
                    && player
                        .state(0)
                        .members
                        .values()
                        .filter_map(|found| found.private.member.as_ref())
                        .any(|member| member.peer.url() == peer.peer_url)
            };
            // Nor does anything give new certificates to a member that only an unsaved state has described.
            let can_have_certificates = |peer: &Peer| {
                let Some(host) = (1..=HOSTS).find(|host| peer.peer_url.contains(&format!("//{}:", address(*host))))
                else {
                    return true;
                };
                let mut saved = player.state(0).cluster.iter().flat_map(|cluster| cluster.spec.members.values());
                peer.name.starts_with('r')
                    || config.placements().any(|member| member.host == host)
                    || saved.any(|member| member.peer.url() == peer.peer_url)
                    || world.hosts[&host].disk.below("/etc").any(|(path, _)| path.ends_with("/peer.crt"))
            };
            let has_data = |peer: &&Peer| {
                checker::has_data_on_disk(world, peer.id)
                    && can_have_certificates(peer)
                    && (!peer.name.starts_with('r') || is_recorded(peer) || world.serving_leaders().next().is_some())
            };
            let newest =
                checker::newest_state(world, checker.clients.cluster.or(record.and_then(|record| record.cluster_id)));
            // A restore that was cut off may have members that only its own configuration describes.
            let is_stuck = checker.has_unfinished_restore
                && world.serving_leaders().next().is_none()
                && record.is_some_and(|record| record.is_just_restored());
            let has_lost_keys = player.state(0).cluster.as_ref().is_some_and(|cluster| {
                let in_record =
                    record.iter().flat_map(|record| &record.entries).filter_map(|entry| host_at(entry.route.address()));
                cluster.spec.has_keys_on_hosts()
                    && cluster.spec.authority.signer.is_some()
                    && !in_record.into_iter().any(|host| checker::keys::has_ca_key(&world.hosts[&host], &cluster.spec))
            });
            is_stuck
                || has_lost_keys
                || newest.is_some_and(|state| state.voters().filter(has_data).count() * 2 <= state.voters().count())
        };
        if !self.takes(player, "a snapshot is restored", player.state(0).cluster.is_some() && has_lost_quorum) {
            return false;
        }
        // Terraform would destroy these first, and they cannot leave without a quorum.
        let is_configured = |address: &u8| config.member_resources.iter().any(|member| member.name == *address);
        forget(player, |state| state.members.retain(|address, _| is_configured(address)));
        player.play(&Event::TakeSnapshot).await;
        let newest = player.simulation.lock().world.snapshots.len().checked_sub(1);
        // A cluster that has lost its only copy before any client used it has nothing to restore.
        let Some(snapshot) = newest else {
            return matches!(player.run(&Command::new(Action::ReplaceCluster, config.clone())).await, Some(Ok(())));
        };
        config.restore = Some(Restore::Snapshot { id: 100 + snapshot as u8, snapshot });
        true
    }

    /// No resource repairs another's member, and no member that is leaving gets a new certificate.
    async fn repair_before_editing(&mut self, player: &mut Player) -> bool {
        let has_cause = {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            let is_rejected = |process: &EtcdProcess| {
                world
                    .peer_certificate(process)
                    .is_some_and(|own| !world.accepts(process, own) || lacks_nat_address(world, process, own))
            };
            // Only the key of a write-only CA can replace the certificates of that CA.
            let needs_old_key =
                player.state(0).cluster.iter().any(|cluster| cluster.spec.authority.is_signer_write_only);
            (has_member_resources(player, world, checker.clients.cluster) || needs_old_key)
                && (checker.has_had_fault_since(Duration::ZERO) || checker.has_had_drain)
                || world.processes.iter().any(is_rejected)
                || player
                    .state(0)
                    .cluster
                    .iter()
                    .flat_map(|cluster| cluster.spec.members.values())
                    .flat_map(Member::identities)
                    .any(|own| own.certificate().expired(world.clock_of(1)))
        };
        let Some(applied) = player.state(0).applied_config() else { return false };
        self.takes(player, "the last applied configuration is applied again", has_cause) && {
            apply_until_settled(player, applied).await;
            true
        }
    }

    /// A member resource trusts a new CA only after the cluster's apply, so no member can join with that CA until then.
    async fn change_the_ca_before_adding_members(&mut self, player: &mut Player, config: &Config) -> bool {
        let Some(applied) = player.state(0).applied_config() else { return false };
        let has_cause = {
            let Shared { world, checker, .. } = &*player.simulation.lock();
            has_member_resources(player, world, checker.clients.cluster)
                && (config.ca.is_some() || config.ca_generation > 0)
        };
        self.takes(player, "the new CA is applied by itself", has_cause) && {
            apply_until_settled(player, Config { ca: config.ca, ca_generation: config.ca_generation, ..applied }).await;
            true
        }
    }
}

fn lacks_nat_address(world: &World, process: &EtcdProcess, own: &Chain) -> bool {
    world.environment.is_behind_nat && !own.first().covers(&nat_address(process.host))
}

fn has_member_resources(player: &Player, world: &World, cluster: Option<u64>) -> bool {
    !player.state(0).members.is_empty()
        || checker::newest_state(world, cluster)
            .is_some_and(|state| state.members.iter().any(|peer| peer.name.starts_with('r')))
}

async fn apply_until_settled(player: &mut Player, mut config: Config) {
    correct_mistakes(player, &mut config);
    for _ in 0..APPLIES_WITH_MEMBER_RESOURCES {
        if matches!(player.run(&Command::new(Action::ExpectNoChanges, config.clone())).await, Some(Ok(()))) {
            return;
        }
        player.run(&Command::new(Action::Apply, config.clone())).await;
    }
}

/// As by `terraform state rm`.
fn forget(player: &mut Player, change: impl FnOnce(&mut State)) {
    let mut state = player.state(0).clone();
    change(&mut state);
    player.states.push(state);
}

fn change_world(player: &Player, change: impl FnOnce(&mut World)) {
    let Shared { world, checker, .. } = &mut *player.simulation.lock();
    change(world);
    world.settle();
    checker.run_clients(world);
}

//! What may happen to hosts and members, whatever the provider does.

use super::world::disk::WAL_MOUNT;
use super::world::disk::{DATA_MOUNT, DataDisk};
use super::world::{ClusterState, Condition, HostNumber, World};
use crate::runtime::{Container, Mount};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fault(pub FaultKind, pub HostNumber);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    PoweredOff,
    Unplugged,
    SshDown,
    /// Ends the three above, sets the clock right, and makes the disks work again.
    Recovered,
    Rebooted,
    /// Only a data disk survives.
    Reinstalled,
    RebootedWithoutDataDisk,
    DiskFull,
    ReadErrors,
    ClockHoursBehind,
    ContainerStopped,
    ContainerPaused,
    ContainerRemoved,
    /// Somebody makes the container again with its certificates mounted as single files, as many imported ones are.
    SingleFilesMounted,
    DataWiped,
    WalDirWiped,
    DataDamaged,
    /// The member goes on serving.
    ValueChanged,
    /// The member gets the same wrong value as one that has changed before, as from a bug in etcd.
    ValueChangedAlike,
    ConfigDirectoryDeleted,
    CertificateDeleted,
    KeyFileDeleted,
    RemovedWithEtcdctl,
    SpaceAlarm,
    CorruptionAlarm,
    V2DataWritten,
    V2DataRemoved,
    /// With auth on, etcd then denies the provider everything.
    RootRoleRevoked,
    RootRoleGranted,
}

impl Fault {
    pub fn strike(self, world: &mut World) {
        use FaultKind::*;
        let Self(kind, host) = self;
        let members = world.hosts[&host].containers.iter().filter(|container| container.inspected.restarts_itself);
        let containers: Vec<_> = members.map(|container| container.inspected.clone()).collect();
        let is_off = world.hosts[&host].condition == Condition::Off;
        match kind {
            PoweredOff => world.power_off(host),
            Unplugged if !is_off => world.host(host).condition = Condition::Unplugged,
            SshDown if !is_off => world.host(host).condition = Condition::SshDown,
            Recovered => recover(world, host),
            Rebooted => reboot(world, host),
            Reinstalled => reinstall(world, host),
            RebootedWithoutDataDisk => {
                reboot(world, host);
                world.host(host).disk.unmount();
            }
            DiskFull => world.host(host).disk.is_full = true,
            ReadErrors => world.host(host).disk.has_read_errors = true,
            ClockHoursBehind => world.host(host).clock_offset = -3 * 3600,
            ContainerStopped => containers.iter().for_each(|container| world.stop_container(host, &container.id)),
            ContainerPaused => containers.iter().for_each(|container| world.set_paused(host, &container.id, true)),
            ContainerRemoved => containers.iter().for_each(|container| world.remove_container(host, &container.id)),
            SingleFilesMounted => {
                for container in containers
                    .iter()
                    .filter(|container| container.is_running() && !container.config.runtime.is_systemd())
                {
                    mount_single_files(world, host, &container.id, container.config.clone());
                }
            }
            DataWiped => wipe_data(world, host),
            WalDirWiped => world.delete(host, WAL_MOUNT),
            DataDamaged => damage_data(world, host),
            ConfigDirectoryDeleted => world.delete(host, "/etc/flexkube"),
            CertificateDeleted => {
                for path in paths_below(world, host, "/etc/flexkube").iter().filter(|path| path.ends_with("/peer.crt"))
                {
                    world.delete(host, path);
                }
            }
            KeyFileDeleted => {
                for path in paths_below(world, host, "/etc/flexkube").iter().filter(|path| path.ends_with("/keys.json"))
                {
                    world.delete(host, path);
                }
            }
            RemovedWithEtcdctl => remove_member(world, host),
            SpaceAlarm => commit(world, |state| state.has_space_alarm = true),
            CorruptionAlarm => commit(world, |state| state.has_corruption_alarm = true),
            V2DataWritten | V2DataRemoved => commit(world, |state| state.has_v2_data = kind == V2DataWritten),
            ValueChanged | ValueChangedAlike => {
                let earlier =
                    world.stores.iter().find_map(|store| store.changed_on).filter(|_| kind == ValueChangedAlike);
                for process in world.processes.iter().filter(|process| process.host == host) {
                    world.stores[process.store].changed_on = earlier.or(Some(host));
                }
            }
            RootRoleRevoked | RootRoleGranted => world.is_root_denied = kind == RootRoleRevoked,
            Unplugged | SshDown => {}
        }
        world.settle();
    }
}

fn commit(world: &mut World, change: impl Fn(&mut ClusterState)) {
    let leaders: Vec<_> = world.serving_leaders().map(|leader| leader.id).collect();
    leaders.into_iter().for_each(|leader| world.commit(leader, &change));
}

fn paths_below(world: &World, host: HostNumber, directory: &str) -> Vec<String> {
    world.hosts[&host].disk.below(directory).map(|(path, _)| path.clone()).collect()
}

fn reboot(world: &mut World, host: HostNumber) {
    world.power_off(host);
    world.host(host).condition = Condition::Up;
}

fn recover(world: &mut World, number: HostNumber) {
    if matches!(world.hosts[&number].disk.data_disk, DataDisk::Unmounted(_)) {
        world.power_off(number);
    }
    let host = world.host(number);
    host.disk.mount();
    (host.condition, host.clock_offset) = (Condition::Up, 0);
    (host.disk.is_full, host.disk.has_read_errors) = (false, false);
}

fn reinstall(world: &mut World, host: HostNumber) {
    reboot(world, host);
    world.delete(host, "/etc");
    if !world.environment.has_data_disks {
        world.delete(host, DATA_MOUNT);
    }
    world.host(host).containers.clear();
    world.host(host).images.clear();
}

pub fn wipe_data(world: &mut World, host: HostNumber) {
    paths_below(world, host, DATA_MOUNT).iter().for_each(|path| world.delete(host, path));
}

/// etcd notices at its next start, which this brings about.
fn damage_data(world: &mut World, host: HostNumber) {
    let running = world.processes.iter().filter(|process| process.host == host);
    for (store, container) in running.map(|process| (process.store, process.container.clone())).collect::<Vec<_>>() {
        world.stores[store].is_damaged = true;
        world.stop_container(host, &container);
        world.start_container(host, &container).ok();
    }
}

fn mount_single_files(world: &mut World, host: HostNumber, id: &str, mut config: Container) {
    let Some(path) = config.args.iter().find_map(|arg| arg.strip_prefix("--peer-cert-file=")) else { return };
    config.mounts.push(Mount::bind(path, path));
    world.remove_container(host, id);
    world.create_container(host, &config, true).and_then(|id| world.start_container(host, &id)).ok();
}

/// etcd refuses a removal that would cost the quorum.
fn remove_member(world: &mut World, host: HostNumber) {
    let Some(process) = world.processes.iter().find(|process| process.host == host && world.serves(process)) else {
        return;
    };
    let (member, Some(leader)) = (world.store_of(process).member, world.quorum_behind(process)) else { return };
    let has_spare = world.has_majority(leader, |other| other.id != process.id && world.serves(other));
    if has_spare {
        world.change_member(leader.id, member, |members, index| drop(members.remove(index))).ok();
    }
}

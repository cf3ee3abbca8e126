//! A connection to one member. Like gRPC's, it connects again by itself after the member has restarted.

use super::{Effect, FakeEnv};
use crate::etcd::{Alarm, ConnectionFailure, EndpointStatus, EtcdApi, KeyHash, LeaseGrant, Peer, Url, Version};
use crate::pki::{Certificate, Chain, Identity};
use crate::simulation::world::{ClusterState, EtcdProcess, HostNumber, Incident, World, host_at};
use crate::ssh::HostError;
use crate::support::lock;
use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use std::sync::Mutex;
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// How often a request that etcd does not answer is looked at again.
const POLL: Duration = Duration::from_millis(400);
/// etcd's own limit on a request that needs a quorum.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(7);

pub(super) struct FakeEtcd {
    env: FakeEnv,
    from: HostNumber,
    url: Url,
    anchors: Vec<Certificate>,
    login: Option<Chain>,
    /// The ID of the process with which the last handshake was made.
    connected_to: Mutex<Option<u64>>,
}

impl FakeEtcd {
    pub fn new(env: FakeEnv, from: HostNumber, url: &Url, anchors: &[Certificate], login: Option<&Identity>) -> Self {
        let login = login.map(|login| login.chain.clone());
        Self { env, from, url: url.clone(), anchors: anchors.to_vec(), login, connected_to: Mutex::default() }
    }

    /// None while the process accepts connections and does not answer them.
    fn dial<'a>(&self, world: &'a World) -> Result<Option<&'a EtcdProcess>> {
        let host = host_at(&self.url.host).unwrap_or(self.from);
        if !world.is_on_network(host) {
            return Ok(None);
        }
        let process = world.listener(host, self.url.port).ok_or_else(|| HostError::Closed(self.url.host.clone()))?;
        Ok(Some(process)
            .filter(|process| !process.is_paused && (process.is_ready || process.peer_port == self.url.port)))
    }

    /// Gives the certificate that the process shows.
    fn shake_hands<'a>(&self, world: &'a World, process: &'a EtcdProcess) -> Result<&'a Chain> {
        let is_peer_port = process.peer_port == self.url.port;
        let shown = if is_peer_port { world.peer_certificate(process) } else { world.server_certificate(process) };
        let shown = shown.context(ConnectionFailure::CannotLoadCertificate)?;
        let is_accepted = |login: &&Chain| match is_peer_port {
            true => world.accepts_peer(process, login, self.from),
            false => world.accepts(process, login),
        };
        self.login.as_ref().filter(is_accepted).context(ConnectionFailure::CertificateRejected)?;
        Ok(shown)
    }

    pub async fn handshake(&self) -> Result<Vec<u8>> {
        let exchange = self.until_answered((Effect::None, "handshake"), |world| {
            self.dial(world)?.map(|process| Ok(self.shake_hands(world, process)?.first().der.clone())).transpose()
        });
        timeout(Duration::from_secs(3), exchange).await.context("etcd does not answer")?
    }

    async fn until_answered<T>(
        &self,
        call: (Effect, &'static str),
        action: impl Fn(&mut World) -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            if let Some(answer) = self.env.call(self.from, call, &action).await? {
                return Ok(answer);
            }
            sleep(POLL).await;
        }
    }

    /// `action` gets the ID of the process, and gives None for as long as the request has to wait.
    pub async fn request<T>(
        &self,
        call: (Effect, &'static str),
        action: impl Fn(&mut World, u64) -> Result<Option<T>>,
    ) -> Result<T> {
        self.until_answered(call, |world| {
            let Some(process) = self.dial(world)? else { return Ok(None) };
            if *lock(&self.connected_to) != Some(process.id) {
                let shown = self.shake_hands(world, process)?;
                ensure!(
                    self.anchors.iter().any(|anchor| shown.leads_to(anchor)),
                    "the member's certificate is unknown"
                );
                *lock(&self.connected_to) = Some(process.id);
            }
            let id = process.id;
            action(world, id)
        })
        .await
    }

    /// `action` gets the ID of the leader's process, and the cluster's state.
    async fn through_quorum<T>(
        &self,
        call: (Effect, &'static str),
        action: impl Fn(&mut World, u64, &ClusterState) -> Result<T>,
    ) -> Result<T> {
        let request = self.request(call, |world, id| {
            let process = world.process(id).context("the connection failed")?;
            let store = world.store_of(process);
            ensure!(store.state.is_voter(store.member), "etcdserver: rpc not supported for learner");
            let Some(leader) = world.quorum_behind(process) else { return Ok(None) };
            let (leader, state) = (leader.id, store.state.clone());
            let is_root = self.login.as_ref().is_some_and(|login| login.first().profile.common_name == "root");
            if state.auth_enabled && (!is_root || world.is_root_denied) {
                bail!(anyhow!("etcdserver: permission denied").context(ConnectionFailure::PermissionDenied));
            }
            action(world, leader, &state).map(Some)
        });
        timeout(REQUEST_TIMEOUT, request).await.unwrap_or_else(|_| Err(anyhow!("etcdserver: request timed out")))
    }

    async fn change(&self, call: (Effect, &'static str), change: impl Fn(&mut ClusterState)) -> Result<()> {
        self.through_quorum(call, |world, leader, _| {
            world.commit(leader, &change);
            Ok(())
        })
        .await
    }

    fn check_is_leader(&self, leader: u64) -> Result<()> {
        ensure!(*lock(&self.connected_to) == Some(leader), "etcdserver: not leader");
        Ok(())
    }
}

fn status_of(world: &World, process: &EtcdProcess) -> EndpointStatus {
    let store = world.store_of(process);
    let alarms = [(Alarm::NoSpace, store.state.has_space_alarm), (Alarm::Corrupt, store.state.has_corruption_alarm)];
    let reported = |minor_version| Some(Version(3, minor_version, 0)).filter(|_| process.version.1 >= 6);
    EndpointStatus {
        id: store.member,
        cluster_id: store.cluster,
        leader: world.leader_of(process).map_or(0, |leader| world.store_of(leader).member),
        serving: false,
        applied: store.state.index,
        revision: store.state.revision,
        version: process.version,
        storage_version: reported(store.state.minor_version),
        downgrade_target: store.state.downgrade.and_then(|downgrade| reported(downgrade.minor_version)),
        db_size: 1 << 20,
        db_in_use: 1 << 20,
        alarms: alarms.iter().filter(|(_, is_raised)| *is_raised).map(|(alarm, _)| alarm.name().into()).collect(),
    }
}

#[async_trait]
impl EtcdApi for FakeEtcd {
    async fn status(&self, time_limit: Duration) -> Result<(EndpointStatus, Option<Vec<Peer>>)> {
        let status =
            self.request((Effect::None, "status"), |world, id| Ok(world.process(id).map(|own| status_of(world, own))));
        let members = self.through_quorum((Effect::None, "list members"), |_, _, state| Ok(Vec::clone(&state.members)));
        let (status, members) = tokio::join!(timeout(time_limit, status), timeout(time_limit, members));
        let status = status.context("it does not answer")??;
        let members = match members {
            Ok(Err(error)) if error.is::<ConnectionFailure>() => return Err(error),
            members => members.ok().and_then(Result::ok),
        };
        Ok((EndpointStatus { serving: members.is_some(), ..status }, members))
    }

    async fn commit_empty_write(&self) -> Result<()> {
        self.change((Effect::None, "write"), |_| {}).await
    }

    async fn add_learner(&self, peer_url: &str) -> Result<()> {
        self.through_quorum((Effect::Members, "add a learner"), |world, leader, _| world.add_learner(leader, peer_url))
            .await
    }

    async fn promote(&self, member_id: u64) -> Result<()> {
        self.through_quorum((Effect::Members, "promote"), |world, leader, state| {
            ensure!(!state.is_voter(member_id), "etcdserver: can only promote a learner member");
            world.change_member(leader, member_id, |members, index| members[index].learner = false)
        })
        .await
    }

    async fn move_leader(&self, member_id: u64) -> Result<()> {
        self.through_quorum((Effect::Members, "move the leader"), |world, leader, _| {
            self.check_is_leader(leader)?;
            world.move_leader(leader, member_id)
        })
        .await
    }

    async fn remove_member(&self, member_id: u64) -> Result<()> {
        self.through_quorum((Effect::Members, "remove a member"), |world, leader, _| {
            world.change_member(leader, member_id, |members, index| drop(members.remove(index)))
        })
        .await
    }

    async fn disarm(&self, alarm: Alarm) -> Result<()> {
        self.change((Effect::Minor, "disarm"), |state| match alarm {
            Alarm::NoSpace => state.has_space_alarm = false,
            Alarm::Corrupt => state.has_corruption_alarm = false,
        })
        .await
    }

    /// It takes no time and does not count as a call, so that the seeds which have found faults keep their course.
    async fn hash_keys(&self, revision: Option<i64>) -> Result<KeyHash> {
        let world = &self.env.simulation.lock().world;
        let process = self.dial(world)?.filter(|_| world.has_ssh(self.from)).context("the connection failed")?;
        let store = world.store_of(process);
        let (revision, hash) = (revision.unwrap_or(store.state.revision), store.changed_on.unwrap_or(0).into());
        let is_reached = revision <= store.state.revision;
        Ok(if is_reached { KeyHash::Hash { revision, compact_revision: 0, hash } } else { KeyHash::FutureRevision })
    }

    async fn auth_is_on(&self) -> Result<bool> {
        self.through_quorum((Effect::None, "ask for auth"), |_, _, state| Ok(state.auth_enabled)).await
    }

    async fn set_auth(&self, on: bool) -> Result<()> {
        self.change((Effect::Minor, "set auth"), |state| state.auth_enabled = on).await
    }

    async fn enable_downgrade(&self, to: Version) -> Result<()> {
        self.through_quorum((Effect::Minor, "enable the downgrade"), |world, leader, state| {
            ensure!(state.downgrade.is_none(), "etcdserver: cluster has a downgrade job in progress");
            ensure!(state.minor_version == to.1 + 1, "etcdserver: invalid downgrade target version");
            world.enable_downgrade(leader, to.1);
            Ok(())
        })
        .await
    }

    async fn cancel_downgrade(&self) -> Result<()> {
        self.change((Effect::Members, "cancel the downgrade"), |state| state.downgrade = None).await
    }

    async fn defragment(&self) -> Result<()> {
        self.request((Effect::Minor, "defragment"), |world, id| {
            let process = world.process(id).context("the connection failed")?;
            let voters = world.store_of(process).state.voters().count();
            let is_needed = voters > 2 && !world.has_majority(process, |other| other.id != id && world.serves(other));
            world.incidents.extend(is_needed.then_some(Incident::QuorumWaitsForDefragmentation));
            Ok(Some(()))
        })
        .await
    }

    /// The provider uses one lease ID only.
    async fn grant_lease(&self, _: i64, time_to_live: Duration) -> Result<LeaseGrant> {
        self.through_quorum((Effect::Minor, "grant the lease"), |world, leader, state| {
            ensure!(!state.has_alarm(), "etcdserver: an alarm is raised");
            if state.lease.is_some() {
                return Ok(LeaseGrant::AlreadyExists);
            }
            world.grant_lease(leader, time_to_live);
            Ok(LeaseGrant::Granted)
        })
        .await
    }

    async fn renew_lease(&self, _: i64) -> Result<()> {
        self.through_quorum((Effect::None, "renew the lease"), |world, leader, state| {
            world.grant_lease(leader, state.lease.context("etcdserver: requested lease not found")?.time_to_live);
            Ok(())
        })
        .await
    }

    async fn revoke_lease(&self, _: i64) -> Result<()> {
        self.through_quorum((Effect::None, "revoke the lease"), |world, leader, state| {
            state.lease.context("etcdserver: requested lease not found")?;
            world.commit(leader, |state| state.lease = None);
            Ok(())
        })
        .await
    }

    fn client(&self) -> Result<etcd_client::Client> {
        bail!("the simulation has no gRPC")
    }
}

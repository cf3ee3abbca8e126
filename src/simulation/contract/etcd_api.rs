//! What `EtcdApi` must do, and the rules of etcd that the provider relies on.

use super::{Cluster, eventually};
use crate::etcd::log::{self, CauseOfDeath};
use crate::etcd::{ConnectionFailure, EndpointStatus, Etcd, KeyHash, LeaseGrant, Peer, Url};
use crate::pki::{Algorithm, Identity, PrivateKey, Profile, Usage, issue};
use crate::runtime::{File, Item};
use crate::runtime::{InspectedContainer, RunState};
use crate::ssh::HostError;
use anyhow::Result;
use std::time::Duration;
use tokio::time::timeout;

const TIME_LIMIT: Duration = Duration::from_secs(3);

pub async fn check(cluster: &Cluster) {
    a_lease_has_one_holder(cluster).await;
    members_with_the_same_data_have_one_hash(cluster).await;
    only_the_leader_hands_over(cluster).await;
    there_is_one_learner_at_most(cluster).await;
    a_certificate_from_another_ca_is_rejected(cluster).await;
    a_new_certificate_needs_no_restart(cluster).await;
    with_auth_on_only_root_is_let_in(cluster).await;
    no_member_is_added_while_a_voter_is_down(cluster).await;
    without_a_quorum_a_member_answers_until_it_restarts(cluster).await;
    a_removed_member_exits(cluster).await;
    a_wiped_member_does_not_start(cluster).await;
}

impl Cluster {
    async fn connect_as(&self, number: usize, login: &Identity) -> Result<Etcd> {
        let (member, anchors) = (self.member(number), self.observer.actor.cas().into_values().collect::<Vec<_>>());
        let url = Url::parse(&member.server.url()).unwrap();
        timeout(TIME_LIMIT, self.observer.network.connect(&member.route, &url, &anchors, Some(login))).await?
    }

    fn root(&self) -> &Identity {
        self.observer.actor.spec.authority.root.as_ref().unwrap()
    }

    /// Waits until the member serves.
    async fn serving(&self, number: usize) -> (Etcd, EndpointStatus, Vec<Peer>) {
        eventually("the member serves", async || {
            let etcd = self.connect_as(number, self.root()).await.ok()?;
            let (status, peers) = etcd.status(TIME_LIMIT).await.ok()?;
            Some((etcd, status, peers?))
        })
        .await
    }

    /// Moves the leadership to the member, and gives the connection to it.
    async fn make_leader(&self, number: usize) -> Etcd {
        eventually("the member leads", async || {
            let (etcd, status, _) = self.serving(number).await;
            for other in (1..=3).filter(|other| *other != number && status.leader != status.id) {
                self.serving(other).await.0.move_leader(status.id).await.ok();
            }
            (status.leader == status.id).then_some(etcd)
        })
        .await
    }

    async fn container(&self, number: usize) -> InspectedContainer {
        self.runtime(number).inspect(&format!("etcd-m{number}")).await.unwrap().unwrap()
    }

    async fn stop(&self, number: usize) {
        self.runtime(number).stop(&self.container(number).await.id, Duration::ZERO).await.unwrap();
    }

    async fn start(&self, number: usize) -> Result<()> {
        self.runtime(number).start(&self.container(number).await.id).await
    }

    /// On a host of the cluster, at a port on which nothing listens.
    fn unused_peer_url(&self, port: u16) -> String {
        format!("https://{}:{port}", self.member(1).peer.address)
    }
}

async fn a_lease_has_one_holder(cluster: &Cluster) {
    let (one, other, life) = (cluster.serving(1).await.0, cluster.serving(2).await.0, Duration::from_secs(60));
    assert_eq!(one.grant_lease(7, life).await.unwrap(), LeaseGrant::Granted);
    assert_eq!(other.grant_lease(7, life).await.unwrap(), LeaseGrant::AlreadyExists);
    other.renew_lease(7).await.unwrap();
    one.revoke_lease(7).await.unwrap();
    assert!(one.renew_lease(7).await.is_err());

    one.grant_lease(7, Duration::from_secs(2)).await.unwrap();
    eventually("the lease expires", async || {
        (other.grant_lease(7, life).await.ok()? == LeaseGrant::Granted).then_some(())
    })
    .await;
}

async fn members_with_the_same_data_have_one_hash(cluster: &Cluster) {
    let ((one, status, _), other) = (cluster.serving(1).await, cluster.serving(2).await.0);
    let newest = one.hash_keys(None).await.unwrap();
    assert!(matches!(newest, KeyHash::Hash { revision, .. } if revision == status.revision));
    assert_eq!(other.hash_keys(Some(status.revision)).await.unwrap(), newest);
    assert_eq!(other.hash_keys(Some(status.revision + 1000)).await.unwrap(), KeyHash::FutureRevision);
}

async fn only_the_leader_hands_over(cluster: &Cluster) {
    cluster.make_leader(1).await;
    let third = cluster.serving(3).await.1.id;
    assert!(cluster.serving(2).await.0.move_leader(third).await.is_err());
}

async fn there_is_one_learner_at_most(cluster: &Cluster) {
    let leader = cluster.make_leader(1).await;
    eventually("a learner is added", async || leader.add_learner(&cluster.unused_peer_url(2390)).await.ok()).await;
    assert!(leader.add_learner(&cluster.unused_peer_url(2391)).await.is_err());
    let learner = cluster.serving(2).await.2.into_iter().find(|peer| peer.learner).unwrap();
    assert_eq!((learner.name.as_str(), learner.client_url), ("", None));
    leader.remove_member(learner.id).await.unwrap();
    assert!(leader.remove_member(learner.id).await.is_err());
}

async fn a_certificate_from_another_ca_is_rejected(cluster: &Cluster) {
    let (key, now) = (PrivateKey::generate(Algorithm::EcdsaP256).unwrap(), cluster.observer.env.now());
    let chain = issue(&Profile::new("root", &[Usage::CLIENT]), &key, None, None, (now, 3600)).unwrap().into();
    let stranger = Identity { chain, key };
    // The connection may be reset before etcd's alert has been read.
    eventually("etcd says why", async || {
        let error = cluster.connect_as(1, &stranger).await.err().expect("the stranger is not let in");
        (error.downcast_ref() == Some(&ConnectionFailure::CertificateRejected)).then_some(())
    })
    .await;
}

async fn a_new_certificate_needs_no_restart(cluster: &Cluster) {
    let (member, observer) = (cluster.member(1), &cluster.observer);
    let (old, ca) = (member.server.identity.as_ref().unwrap(), observer.actor.spec.authority.signer.as_ref());
    let new = issue(&old.certificate().profile, &old.key, ca, None, (observer.env.now(), 86_400)).unwrap();
    let items = [("server.crt".into(), Item::File(File::private(new.pem())))];
    observer.files_of(member).write(&member.key().config_dir(), &items, member.owner()).await.unwrap();
    let url = Url::parse(&member.server.url()).unwrap();
    assert!(observer.network.handshake(&member.route, &url, cluster.root()).await.unwrap() == new.der);
}

async fn with_auth_on_only_root_is_let_in(cluster: &Cluster) {
    let (root, other) = (cluster.serving(1).await.0, cluster.member(1).server.identity.as_ref().unwrap());
    root.set_auth(true).await.unwrap();
    assert!(root.auth_is_on().await.unwrap());
    let denied = async { cluster.connect_as(1, other).await?.status(TIME_LIMIT).await };
    assert_eq!(denied.await.unwrap_err().downcast_ref(), Some(&ConnectionFailure::PermissionDenied));
    root.set_auth(false).await.unwrap();
    assert!(!root.auth_is_on().await.unwrap());
}

async fn no_member_is_added_while_a_voter_is_down(cluster: &Cluster) {
    let leader = cluster.make_leader(1).await;
    cluster.stop(3).await;
    let error = cluster.connect_as(3, cluster.root()).await.err().unwrap();
    assert!(matches!(error.downcast_ref(), Some(HostError::Closed(_))), "{error:#}");
    tokio::time::sleep(Duration::from_secs(2)).await;
    let error = leader.add_learner(&cluster.unused_peer_url(2390)).await.unwrap_err();
    assert!(format!("{error:#}").contains("unhealthy cluster"), "{error:#}");
}

/// m3 is still stopped.
async fn without_a_quorum_a_member_answers_until_it_restarts(cluster: &Cluster) {
    let (etcd, ..) = cluster.serving(1).await;
    cluster.stop(2).await;
    let (status, peers) = etcd.status(TIME_LIMIT).await.unwrap();
    assert_eq!((status.serving, peers), (false, None));
    cluster.stop(1).await;
    cluster.start(1).await.unwrap();
    eventually("the member accepts connections and does not answer", async || {
        let error = cluster.connect_as(1, cluster.root()).await.err().expect("the member does not answer");
        error.is::<tokio::time::error::Elapsed>().then_some(())
    })
    .await;
    for number in [2, 3] {
        cluster.start(number).await.unwrap();
    }
}

async fn a_removed_member_exits(cluster: &Cluster) {
    let (leader, third, runtime) = (cluster.make_leader(1).await, cluster.serving(3).await.1.id, cluster.runtime(3));
    eventually("the member is removed", async || leader.remove_member(third).await.ok()).await;
    if cluster.member(3).runtime.is_systemd() {
        return eventually("its unit rests", async || {
            (cluster.container(3).await.status == RunState::Stopped).then_some(())
        })
        .await;
    }
    eventually("its log says why it exits", async || {
        let container = runtime.inspect("etcd-m3").await.unwrap().filter(|found| found.restart_count > 0)?;
        let last_run = runtime.logs_of_last_run(&container, log::LINES_TO_READ).await.unwrap();
        (log::cause_of_death(&last_run) == Some(CauseOfDeath::RemovedFromCluster)).then_some(())
    })
    .await;
}

async fn a_wiped_member_does_not_start(cluster: &Cluster) {
    cluster.stop(2).await;
    cluster.observer.files_of(cluster.member(2)).empty(&cluster.member(2).data_dir, &["member"], &[]).await.unwrap();
    assert!(cluster.start(2).await.is_err());
}

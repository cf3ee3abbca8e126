//! Gives a running member new certificates, and proves that those work before and after they are written.

use super::member_host::{self, MemberHost};
use crate::cluster::config::trust::TrustBundle;
use crate::cluster::config::{Member, MemberKey};
use crate::cluster::observer::ConnectOptions;
use crate::cluster::planner::LeafCertificates;
use crate::cluster::planner::observation::ObservedMember;
use crate::cluster::rule::Rule;
use crate::etcd::Url;
use crate::etcd::log::{self, CauseOfDeath};
use crate::pki::{Identity, Usage};
use crate::support::{UserError, boxed};
use anyhow::{Result, anyhow, bail};
use futures::future::join_all;
use tokio::time::error::Elapsed;

/// A handshake counts against the new certificates only if it works with the old ones. Otherwise the member is already
/// broken, or the port cannot be reached from its host, and the new certificates can do no harm.
#[boxed]
pub(super) async fn reload(host: &MemberHost<'_>, trust: &TrustBundle, certificates: LeafCertificates) -> Result<()> {
    let (observer, inspection, key) = (&host.run.observer, host.setup.inspection, &host.entry.key);
    let (written, container) = (host.setup.files(trust, certificates), inspection.container.as_ref());
    let needs_proof = inspection.runs() && Rule::NewCertificatesAreProved.holds();
    let Some(member) = host.setup.source_of(certificates).filter(|_| needs_proof) else {
        return host.write(&written, container).await;
    };
    let prober = Prober { host, member, options: observer.connect_options(inspection) };
    let (rejection, before) =
        tokio::join!(prober.first_rejection(), prober.own_handshakes(inspection.files.peer.as_ref()));
    if let Some(rejection) = rejection {
        let detail = format!(
            "{rejection} The new certificates of {key} were not written. Check their dates, names and CA, and the log of \
             that member. If the host connects from another address than its member's, add it to extra_sans."
        );
        bail!(UserError::new("A member rejects a new certificate", detail));
    }

    host.write(&written, container).await?;
    observer.connections.close(&key.peer_url);
    if prober.first_failure(&before).await.is_none() {
        return Ok(());
    }
    let Some(failure) = prober.first_failure(&before).await else { return Ok(()) };
    // The new certificate may have let the member reach its peers again, and learn that they have removed it.
    if let Some(container) = container
        && let Ok(lines) = host.runtime.logs(&container.id, log::LINES_TO_READ).await
        && log::cause_of_death(&lines) == Some(CauseOfDeath::RemovedFromCluster)
    {
        return Ok(());
    }
    // The files that this run finds wrong may be those of a newer run.
    host.run.lock.confirm().await?;
    let log = member_host::log_excerpt_of(host.run, host.setup.inventory, key).await;
    let outcome = match host.write(&inspection.files.current_versions_of(written.keys()), container).await {
        Ok(()) => "Its old files were put back, and no member was changed after it.".to_owned(),
        Err(error) => format!("Putting its old files back failed too: {error:#}. Revert the change and apply again."),
    };
    bail!(UserError::new("A new certificate does not work", format!("{failure} {outcome}{log}")))
}

/// Makes new TLS connections from the host of `member`, which has the new certificates.
struct Prober<'a> {
    host: &'a MemberHost<'a>,
    member: &'a Member,
    options: ConnectOptions,
}

/// A port that must accept one of the new certificates.
struct Acceptor<'a> {
    description: String,
    url: Url,
    old: &'a Identity,
    new: &'a Identity,
}

/// The certificates that a member shows on its client port and on its peer port.
type Shown = [Result<Vec<u8>>; 2];

impl Prober<'_> {
    async fn handshake(&self, url: &Url, login: &Identity) -> Result<Vec<u8>> {
        self.host.run.observer.network.handshake(&self.options.from, url, login).await
    }

    /// Whether the running member with this key admits the new peer certificate, going by the CAs that it has loaded.
    fn is_admitted_by(&self, key: &MemberKey) -> bool {
        let member = self.host.setup.inventory.observation.member(key);
        let trust =
            member.and_then(|member| member.process().map(|process| &process.trust).or(member.last_trust.as_ref()));
        let certificate = self.member.peer_certificate(self.host.run.observer.env.now());
        trust.zip(certificate).is_some_and(|(trust, certificate)| trust.admits(&certificate))
    }

    /// The peer ports of running members, and the member's own client port, to which etcd's JSON gateway connects.
    fn acceptors(&self) -> Vec<Acceptor<'_>> {
        let (old, member) = (&self.host.setup.inspection.files, self.member);
        let observation = &self.host.setup.inventory.observation;
        let may_run = |other: &&ObservedMember| {
            other.runs() || other.host_state.is_err() && observation.status_at(other).is_some()
        };
        let running = observation.observed_members.iter().filter(may_run).map(|other| &other.key);
        let peers = running.filter(|key| self.is_admitted_by(key)).filter_map(|key| {
            let (description, url) = (format!("The peer port of {key}"), Url::parse(&key.peer_url)?);
            Some(Acceptor { description, url, old: old.peer.as_ref()?, new: member.peer.identity.as_ref()? })
        });
        let gateway = || {
            let new = member.server.identity.as_ref().filter(|new| new.certificate().allows(Usage::CLIENT))?;
            let description = format!("The client port of {}", member.name);
            Some(Acceptor { description, url: self.options.urls.first()?.clone(), old: old.server.as_ref()?, new })
        };
        peers.chain(gateway()).filter(|acceptor| acceptor.old != acceptor.new).collect()
    }

    async fn first_rejection(&self) -> Option<String> {
        join_all(self.acceptors().into_iter().map(|acceptor| self.rejection_by(acceptor)))
            .await
            .into_iter()
            .flatten()
            .next()
    }

    async fn rejection_by(&self, Acceptor { description, url, old, new }: Acceptor<'_>) -> Option<String> {
        self.handshake(&url, new).await.err()?;
        self.handshake(&url, old).await.ok()?;
        let error = self.handshake(&url, new).await.err()?;
        Some(format!("{description} accepts the old certificate and rejects the new one: {error:#}."))
    }

    async fn own_handshakes(&self, peer_login: Option<&Identity>) -> Shown {
        let (peer_url, peer_login) = (Url::parse(&self.host.entry.key.peer_url), peer_login.cloned());
        let on_client_port = self.first_handshake(&self.options.urls, &self.options.logins);
        tokio::join!(on_client_port, self.first_handshake(peer_url.as_slice(), peer_login.as_slice())).into()
    }

    async fn first_handshake(&self, urls: &[Url], logins: &[Identity]) -> Result<Vec<u8>> {
        let mut outcome = Err(anyhow!("it does not use TLS"));
        for url in urls {
            for login in if url.plain { &[] } else { logins } {
                outcome = self.handshake(url, login).await;
                // A member with no quorum accepts clients and never answers them.
                if outcome.as_ref().err().is_none_or(|error| error.is::<Elapsed>()) {
                    return outcome;
                }
            }
        }
        outcome
    }

    /// A port that worked `before`, and does not show its new certificate now.
    async fn first_failure(&self, before: &Shown) -> Option<String> {
        let (member, key) = (self.member, &self.host.entry.key);
        let peer_login =
            if self.is_admitted_by(key) { &member.peer.identity } else { &self.host.setup.inspection.files.peer };
        let ports = [("client", &member.server.identity), ("peer", &member.peer.identity)];
        let shown = self.own_handshakes(peer_login.as_ref()).await;
        ports.into_iter().zip(shown).zip(before).find_map(|(((port, new), shown), before)| {
            let new = new.as_ref().filter(|_| before.is_ok())?;
            let cause = match shown {
                Ok(der) if der == new.certificate().der => return None,
                Ok(_) => "it still shows the old one. Restart its container, and apply again".to_owned(),
                Err(error) => format!("{error:#}"),
            };
            Some(format!("A new connection to the {port} port of {key} fails with its new certificate: {cause}."))
        })
    }
}

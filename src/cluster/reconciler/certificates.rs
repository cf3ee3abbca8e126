//! Gives running members new certificates, and proves that those work before and after they are written.

use super::Reconciler;
use crate::cluster::config::Member;
use crate::cluster::config::trust::{Ca, PeerCertificate, TrustBundle};
use crate::cluster::observer::{ConnectOptions, Inspection, Inventory};
use crate::cluster::planner::{DesiredMember, LeafCertificates};
use crate::cluster::record::Entry;
use crate::etcd::{Url, handshake};
use crate::pki::{Certificate, Identity, Usage};
use crate::ssh::Host;
use crate::support::{UserError, boxed, now, rfc3339};
use anyhow::{Result, bail, ensure};
use futures::future::join_all;

/// In seconds. A smaller difference does not explain a rejected certificate.
const NOTABLE_CLOCK_DIFFERENCE: i64 = 60;

/// A port that must accept a member's new certificate.
struct Acceptor<'a> {
    description: String,
    url: Url,
    old: &'a Identity,
    new: &'a Identity,
}

impl Reconciler {
    /// Every host judges a certificate's dates by its own clock, which need not agree with the issuer's.
    pub(super) fn check_clocks(&mut self, inventory: &Inventory) -> Result<()> {
        if std::mem::replace(&mut self.clocks_checked, true) {
            return Ok(());
        }
        let actor = self.actor();
        let stays = |entry: &Entry| {
            actor.wanted_member(&entry.key).is_some()
                || inventory.record.entry(&entry.key).is_some_and(|own| !actor.owns(own))
        };
        for member in &actor.wanted {
            for certificate in certificates_to_write(inventory, member) {
                let rejects = |inspection: &Inspection| {
                    certificate.is_not_yet_valid(inspection.clock) || certificate.expired(inspection.clock)
                };
                let Some((entry, inspection)) =
                    inventory.inspections.values().find(|(entry, inspection)| stays(entry) && rejects(inspection))
                else {
                    continue;
                };
                let detail = format!(
                    "The certificate {:?} for {} is valid from {} to {}. The clock of {} shows {}, and this machine's \
                     shows {}. No certificate was written. Correct the clock that is wrong, and apply again.",
                    certificate.profile.common_name,
                    member.name,
                    rfc3339(certificate.not_before),
                    rfc3339(certificate.not_after),
                    entry.route,
                    rfc3339(inspection.clock),
                    rfc3339(now())
                );
                bail!(UserError::new("A certificate is expired or not yet valid on a host", detail));
            }
        }
        Ok(())
    }

    /// A handshake counts against the new certificates only if it works with the old ones. Otherwise the member is
    /// already broken, or the port cannot be reached from its host, and the new certificates can do no harm.
    #[boxed]
    pub(super) async fn reload_certificates(
        &self,
        inventory: &Inventory,
        (entry, inspection): (&Entry, &Inspection),
        trust: &TrustBundle,
        leaf_certificates: LeafCertificates,
    ) -> Result<()> {
        let contents = self.contents(inventory, entry, trust, leaf_certificates);
        let Some(member) =
            self.source_of_leaf_certificates(&entry.key, leaf_certificates).filter(|_| inspection.runs())
        else {
            return self.put(entry, contents, inspection.found.as_ref()).await;
        };
        let (host, member_key) = (self.observer.docker(entry).host, &entry.key);
        let [old_server, old_peer] = inspection.identities(entry);
        let connect_options = ConnectOptions::new(&host, self.actor(), entry, inspection);
        let acceptors = acceptors(inventory, &member, &connect_options, (old_server.as_ref(), old_peer.as_ref()));
        let (rejections, worked_before) = tokio::join!(
            join_all(acceptors.iter().map(|acceptor| acceptor.rejection(&host))),
            own_handshakes(&connect_options, entry, old_peer.as_ref())
        );
        if let Some(rejection) = rejections.into_iter().flatten().next() {
            let detail = format!(
                "{rejection} The new certificates of {member_key} were not written. Check their dates, names and CA, and the \
                 log of that member. If the host connects from another address than its member's, add it to extra_sans."
            );
            bail!(UserError::new("A member rejects a new certificate", detail));
        }

        let originals = inspection.current_versions_of(contents.keys());
        self.put(entry, contents, inspection.found.as_ref()).await?;
        self.observer.connections.close(&member_key.peer_url);
        let admits_itself =
            member.peer_certificate(now()).is_some_and(|peer_certificate| admits(inventory, entry, &peer_certificate));
        let peer_login = if admits_itself { &member.peer.identity } else { &old_peer };
        let mut failure = None;
        for _ in 0..2 {
            let shown = own_handshakes(&connect_options, entry, peer_login.as_ref()).await;
            let ports = [("client", &member.server.identity), ("peer", &member.peer.identity)];
            failure = ports.into_iter().zip(shown).zip(&worked_before).find_map(|(((port, new), shown), before)| {
                let error = shows(shown, new.as_ref()?).err().filter(|_| before.is_ok())?;
                Some(format!(
                    "A new connection to the {port} port of {member_key} fails with its new certificate: {error:#}."
                ))
            });
            if failure.is_none() {
                return Ok(());
            }
        }
        let log = self.log_excerpts(inventory, member_key).await;
        let outcome = match self.put(entry, originals, inspection.found.as_ref()).await {
            Ok(()) => "Its old files were put back, and no member was changed after it.".to_owned(),
            Err(error) => {
                format!("Putting its old files back failed too: {error:#}. Revert the change and apply again.")
            }
        };
        bail!(UserError::new(
            "A new certificate does not work",
            format!("{} {outcome}{log}", failure.unwrap_or_default())
        ))
    }
}

impl Acceptor<'_> {
    async fn rejection(&self, from: &Host) -> Option<String> {
        handshake(from, &self.url, self.new).await.err()?;
        handshake(from, &self.url, self.old).await.ok()?;
        let error = handshake(from, &self.url, self.new).await.err()?;
        Some(format!("{} accepts the old certificate and rejects the new one: {error:#}.", self.description))
    }
}

/// The peer ports of running members, and the member's own client port, to which etcd's JSON gateway connects.
fn acceptors<'a>(
    inventory: &Inventory,
    member: &'a Member,
    connect_options: &ConnectOptions,
    (old_server, old_peer): (Option<&'a Identity>, Option<&'a Identity>),
) -> Vec<Acceptor<'a>> {
    let peer_certificate = member.peer_certificate(now()).unwrap_or_default();
    let running = inventory
        .inspections
        .values()
        .filter(|(entry, inspection)| inspection.runs() && admits(inventory, entry, &peer_certificate));
    let peers = running.filter_map(|(entry, _)| {
        let (description, url) = (format!("The peer port of {}", entry.key), Url::parse(&entry.key.peer_url)?);
        Some(Acceptor { description, url, old: old_peer?, new: member.peer.identity.as_ref()? })
    });
    let gateway = || {
        let new = member.server.identity.as_ref().filter(|new| new.certificate().allows(Usage::CLIENT))?;
        let description = format!("The client port of {}", member.name);
        Some(Acceptor { description, url: connect_options.urls.first()?.clone(), old: old_server?, new })
    };
    peers.chain(gateway()).filter(|acceptor| acceptor.old != acceptor.new).collect()
}

fn admits(inventory: &Inventory, entry: &Entry, peer_certificate: &PeerCertificate) -> bool {
    inventory
        .observation
        .member(&entry.key)
        .and_then(|observed| observed.process())
        .is_some_and(|process| process.trust.admits(peer_certificate))
}

/// The certificates that a member shows on its client port and on its peer port.
async fn own_handshakes(
    connect_options: &ConnectOptions,
    entry: &Entry,
    peer_login: Option<&Identity>,
) -> [Result<Vec<u8>>; 2] {
    let first_that_works = async |urls: &[Url], logins: &[Identity]| {
        let mut outcome = Err(anyhow::anyhow!("it does not use TLS"));
        for url in urls.iter().filter(|url| !url.plain) {
            for login in logins {
                outcome = handshake(&connect_options.host, url, login).await;
                match &outcome {
                    Ok(_) => return outcome,
                    // A member with no quorum accepts clients and never answers them.
                    Err(error) if error.is::<tokio::time::error::Elapsed>() => return outcome,
                    Err(_) => {}
                }
            }
        }
        outcome
    };
    let (peer_url, peer_login) = (Url::parse(&entry.key.peer_url), peer_login.cloned());
    tokio::join!(
        first_that_works(&connect_options.urls, &connect_options.logins),
        first_that_works(peer_url.as_slice(), peer_login.as_slice())
    )
    .into()
}

fn shows(shown: Result<Vec<u8>>, expected: &Identity) -> Result<()> {
    ensure!(shown? == expected.certificate().der, "it still shows the old one. Restart its container, and apply again");
    Ok(())
}

/// Those of a member's certificates and of the CAs behind them that its host does not have yet.
fn certificates_to_write<'a>(inventory: &Inventory, member: &'a Member) -> Vec<&'a Certificate> {
    let host_state = inventory.observation.member(&member.key()).and_then(|observed| observed.host_state.as_ref().ok());
    let has_leaf_certificates = host_state.is_some_and(|host_state| {
        host_state.leaf_certificates == DesiredMember::leaf_certificates(&member.leaf_files())
    });
    let has_ca = |ca: &Certificate| host_state.is_some_and(|host_state| host_state.ca_file.contains(&Ca::of(ca)));
    let newest_path = |identity: &'a Identity| {
        let cas = member.trusted.iter().flat_map(|bundle| bundle.iter());
        cas.filter_map(|ca| identity.chain.path_to(ca)).max_by_key(|path| path.last().map(|ca| ca.not_after))
    };
    let is_new = |path: &Vec<&Certificate>| {
        !has_leaf_certificates || path.last().is_some_and(|ca| !has_ca(ca) && !ca.expired(now()))
    };
    member.identities().filter_map(newest_path).filter(is_new).flatten().collect()
}

/// A line for each host whose clock is far from ours.
pub(super) fn clock_differences(inventory: &Inventory) -> String {
    let far = inventory
        .inspections
        .values()
        .filter(|(_, inspection)| (inspection.clock - now()).abs() > NOTABLE_CLOCK_DIFFERENCE);
    far.map(|(entry, inspection)| {
        format!(
            "\nThe clock of {} shows {}, and this machine's {}.",
            entry.route,
            rfc3339(inspection.clock),
            rfc3339(now())
        )
    })
    .collect()
}

//! Gives running members new certificates, and proves that those work before and after they are written.

use super::Engine;
use crate::cluster::config::Member;
use crate::cluster::config::trust::{Badge, Ca, Trust};
use crate::cluster::observer::{Door, Look, Survey};
use crate::cluster::planner::{Leaves, Target};
use crate::cluster::record::Entry;
use crate::etcd::{Url, handshake};
use crate::pki::{Certificate, Identity, Usage};
use crate::ssh::Host;
use crate::support::{Problem, boxed, now, rfc3339};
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

impl Engine {
    /// Every host judges a certificate's dates by its own clock, which need not agree with the issuer's.
    pub(super) fn vet_clocks(&mut self, survey: &Survey) -> Result<()> {
        if std::mem::replace(&mut self.clocks_checked, true) {
            return Ok(());
        }
        let actor = self.actor();
        let stays = |entry: &Entry| {
            actor.wanted_member(&entry.seat).is_some()
                || survey.record.entry(&entry.seat).is_some_and(|own| !actor.owns(own))
        };
        for member in &actor.wanted {
            for certificate in certificates_to_write(survey, member) {
                let rejects = |look: &Look| certificate.is_not_yet_valid(look.clock) || certificate.expired(look.clock);
                let Some((entry, look)) = survey.looks.values().find(|(entry, look)| stays(entry) && rejects(look))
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
                    rfc3339(look.clock),
                    rfc3339(now())
                );
                bail!(Problem::new("A certificate is expired or not yet valid on a host", detail));
            }
        }
        Ok(())
    }

    /// A handshake counts against the new certificates only if it works with the old ones. Otherwise the member is
    /// already broken, or the port cannot be reached from its host, and the new certificates can do no harm.
    #[boxed]
    pub(super) async fn reload_certificates(
        &self,
        survey: &Survey,
        (entry, look): (&Entry, &Look),
        trust: &Trust,
        leaves: Leaves,
    ) -> Result<()> {
        let contents = self.contents(survey, entry, trust, leaves);
        let Some(member) = self.source_of_leaves(&entry.seat, leaves).filter(|_| look.runs()) else {
            return self.put(entry, contents, look.found.as_ref()).await;
        };
        let (host, seat) = (self.observer.docker(entry).host, &entry.seat);
        let [old_server, old_peer] = look.identities(entry);
        let door = Door::new(&host, self.actor(), entry, look);
        let acceptors = acceptors(survey, &member, &door, (old_server.as_ref(), old_peer.as_ref()));
        let (rejections, worked_before) = tokio::join!(
            join_all(acceptors.iter().map(|acceptor| acceptor.rejection(&host))),
            own_handshakes(&door, entry, old_peer.as_ref())
        );
        if let Some(rejection) = rejections.into_iter().flatten().next() {
            let detail = format!(
                "{rejection} The new certificates of {seat} were not written. Check their dates, names and CA, and the \
                 log of that member. If the host connects from another address than its member's, add it to extra_sans."
            );
            bail!(Problem::new("A member rejects a new certificate", detail));
        }

        let originals = look.current_versions_of(contents.keys());
        self.put(entry, contents, look.found.as_ref()).await?;
        self.observer.lines.close(&seat.peer_url);
        let admits_itself = member.badge(now()).is_some_and(|badge| admits(survey, entry, &badge));
        let peer_login = if admits_itself { &member.peer.identity } else { &old_peer };
        let mut failure = None;
        for _ in 0..2 {
            let shown = own_handshakes(&door, entry, peer_login.as_ref()).await;
            let ports = [("client", &member.server.identity), ("peer", &member.peer.identity)];
            failure = ports.into_iter().zip(shown).zip(&worked_before).find_map(|(((port, new), shown), before)| {
                let error = shows(shown, new.as_ref()?).err().filter(|_| before.is_ok())?;
                Some(format!(
                    "A new connection to the {port} port of {seat} fails with its new certificate: {error:#}."
                ))
            });
            if failure.is_none() {
                return Ok(());
            }
        }
        let log = self.last_words(survey, seat).await;
        let outcome = match self.put(entry, originals, look.found.as_ref()).await {
            Ok(()) => "Its old files were put back, and no member was changed after it.".to_owned(),
            Err(error) => {
                format!("Putting its old files back failed too: {error:#}. Revert the change and apply again.")
            }
        };
        bail!(Problem::new(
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
    survey: &Survey,
    member: &'a Member,
    door: &Door,
    (old_server, old_peer): (Option<&'a Identity>, Option<&'a Identity>),
) -> Vec<Acceptor<'a>> {
    let badge = member.badge(now()).unwrap_or_default();
    let running = survey.looks.values().filter(|(entry, look)| look.runs() && admits(survey, entry, &badge));
    let peers = running.filter_map(|(entry, _)| {
        let (description, url) = (format!("The peer port of {}", entry.seat), Url::parse(&entry.seat.peer_url)?);
        Some(Acceptor { description, url, old: old_peer?, new: member.peer.identity.as_ref()? })
    });
    let gateway = || {
        let new = member.server.identity.as_ref().filter(|new| new.certificate().allows(Usage::CLIENT))?;
        let description = format!("The client port of {}", member.name);
        Some(Acceptor { description, url: door.urls.first()?.clone(), old: old_server?, new })
    };
    peers.chain(gateway()).filter(|acceptor| acceptor.old != acceptor.new).collect()
}

fn admits(survey: &Survey, entry: &Entry, badge: &Badge) -> bool {
    survey.seen.place(&entry.seat).and_then(|place| place.process()).is_some_and(|process| process.trust.admits(badge))
}

/// The certificates that a member shows on its client port and on its peer port.
async fn own_handshakes(door: &Door, entry: &Entry, peer_login: Option<&Identity>) -> [Result<Vec<u8>>; 2] {
    let first_that_works = async |urls: &[Url], logins: &[Identity]| {
        let mut outcome = Err(anyhow::anyhow!("it does not use TLS"));
        for url in urls.iter().filter(|url| !url.plain) {
            for login in logins {
                outcome = handshake(&door.host, url, login).await;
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
    let (peer_url, peer_login) = (Url::parse(&entry.seat.peer_url), peer_login.cloned());
    tokio::join!(
        first_that_works(&door.urls, &door.logins),
        first_that_works(peer_url.as_slice(), peer_login.as_slice())
    )
    .into()
}

fn shows(shown: Result<Vec<u8>>, expected: &Identity) -> Result<()> {
    ensure!(shown? == expected.certificate().der, "it still shows the old one. Restart its container, and apply again");
    Ok(())
}

/// Those of a member's certificates and of the CAs behind them that its host does not have yet.
fn certificates_to_write<'a>(survey: &Survey, member: &'a Member) -> Vec<&'a Certificate> {
    let site = survey.seen.place(&member.seat()).and_then(|place| place.site.as_ref().ok());
    let has_leaves = site.is_some_and(|site| site.leaves == Target::leaves(&member.leaf_files()));
    let has_ca = |ca: &Certificate| site.is_some_and(|site| site.ca_file.contains(&Ca::of(ca)));
    let newest_path = |identity: &'a Identity| {
        let cas = member.trusted.iter().flat_map(|bundle| bundle.iter());
        cas.filter_map(|ca| identity.chain.path_to(ca)).max_by_key(|path| path.last().map(|ca| ca.not_after))
    };
    let is_new =
        |path: &Vec<&Certificate>| !has_leaves || path.last().is_some_and(|ca| !has_ca(ca) && !ca.expired(now()));
    member.identities().filter_map(newest_path).filter(is_new).flatten().collect()
}

/// A line for each host whose clock is far from ours.
pub(super) fn clock_differences(survey: &Survey) -> String {
    let far = survey.looks.values().filter(|(_, look)| (look.clock - now()).abs() > NOTABLE_CLOCK_DIFFERENCE);
    far.map(|(entry, look)| {
        format!("\nThe clock of {} shows {}, and this machine's {}.", entry.route, rfc3339(look.clock), rfc3339(now()))
    })
    .collect()
}

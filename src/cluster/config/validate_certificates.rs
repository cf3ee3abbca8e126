//! What is wrong with a certificate that somebody else issued, or soon will be.

use super::{Authority, ConfigError};
use crate::pki::{Certificate, Chain, Identity, Usage};
use crate::support::{Timestamp, rfc3339};

impl Authority {
    pub(super) fn check(
        &self,
        name: &str,
        attribute: &'static str,
        identity: &Identity,
        address: &str,
        trusted: Option<&Chain>,
        now: Timestamp,
    ) -> Vec<ConfigError> {
        let (certificate, what) = (identity.certificate(), format!("The {} of {name}", attribute.replace('_', " ")));
        let fault = |message: String| ConfigError::new(attribute, message).of(name);
        let mut faults = vec![];
        if !certificate.covers(address) {
            faults.push(fault(format!(
                "{what} is not valid for its address {address}. Issue it with that among its subject alternative names."
            )));
        }
        let cas: Vec<_> = trusted.into_iter().flat_map(Chain::iter).filter(|ca| identity.chain.leads_to(ca)).collect();
        if cas.is_empty() {
            faults.push(fault(format!("{what} is not signed by a trusted CA. Give its CA in ca_certificate, and any intermediates after the certificate.")));
        }
        if !certificate.allows(Usage::SERVER) {
            faults.push(fault(format!("{what} lacks the usage serverAuth. Issue it with serverAuth and clientAuth.")));
        }
        if !certificate.allows(Usage::CLIENT) {
            let lack = |effect: &str| {
                fault(format!(
                    "{what} lacks the usage clientAuth, so {effect}. Issue it with serverAuth and clientAuth."
                ))
            };
            faults.push(if attribute == "peer_certificate" {
                lack("its peers would reject it")
            } else {
                lack("etcd's JSON gateway will not work").warning()
            });
        }
        if !cas.is_empty() && !cas.iter().any(|ca| ca.may_sign || *ca == certificate) {
            faults.push(fault(format!("{what} was signed by a certificate that is not a CA, so etcd would reject it. Issue it from one with CA:TRUE.")));
        }
        faults.extend(violation(name, attribute, identity, trusted));
        // A plan goes by the time of its refresh, which may lie before the certificate was made.
        if certificate.is_not_yet_valid(now.max(crate::support::now())) {
            let start = rfc3339(certificate.not_before);
            faults.push(
                fault(format!("{what} is not valid before {start}. Apply it then, or issue one that is valid now."))
                    .for_the_plan(),
            );
        }
        for intermediate in identity.chain.iter().skip(1) {
            let rest = Chain::of(identity.chain.iter().filter(|other| *other != intermediate).cloned());
            let needed = !cas.is_empty() && !cas.iter().any(|ca| rest.iter().any(|rest| rest.leads_to(ca)));
            let what = format!("The intermediate {:?} of {name}", intermediate.profile.common_name);
            let ending = self.ending(&what, intermediate, now).filter(|_| needed);
            faults.extend(
                ending.map(|message| ConfigError { fatal: intermediate.expired(now), ..fault(message).for_the_plan() }),
            );
        }
        faults.extend(
            self.ending(&what, certificate, now)
                .map(|message| ConfigError { fatal: certificate.expired(now), ..fault(message).for_the_plan() }),
        );
        faults
    }

    /// For a certificate that somebody else must renew.
    pub(super) fn ending(&self, what: &str, certificate: &Certificate, now: Timestamp) -> Option<String> {
        let threshold = self.lifetime().renew_threshold.min((certificate.not_after - certificate.not_before) / 3);
        let verb = if certificate.expired(now) { "expired" } else { "expires" };
        (certificate.not_after - threshold <= now).then(|| {
            format!(
                "{what} {verb} on {}, and the cluster cannot reissue it. Supply a renewed one.",
                rfc3339(certificate.not_after)
            )
        })
    }
}

/// A fault if the constraints of every trusted CA that signed the certificate forbid it.
pub(super) fn violation(
    name: &str,
    attribute: &'static str,
    identity: &Identity,
    trusted: Option<&Chain>,
) -> Option<ConfigError> {
    let usages: &[Usage] =
        if attribute == "peer_certificate" { &[Usage::SERVER, Usage::CLIENT] } else { &[Usage::SERVER] };
    let signers = trusted?.iter().filter(|ca| identity.chain.leads_to(ca));
    let violations: Option<Vec<_>> = signers.map(|ca| identity.chain.violation_under(ca, usages)).collect();
    let message = format!(
        "etcd would reject the {} of {name}, because {}. Use a CA that allows it, or other names.",
        attribute.replace('_', " "),
        violations?.first()?
    );
    Some(ConfigError::new(attribute, message).of(name))
}

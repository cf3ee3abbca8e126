//! Checks the certificates that the user supplies: whether etcd would accept them, and whether they expire soon.

use super::ConfigError;
use crate::pki::{Certificate, Chain, Identity, Lifetime, Usage};
use crate::support::{Timestamp, rfc3339};

/// Which of a member's two certificates is meant.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Peer,
    Server,
}

impl Role {
    pub fn attribute(self) -> &'static str {
        match self {
            Self::Peer => "peer_certificate",
            Self::Server => "server_certificate",
        }
    }

    fn in_words(self) -> &'static str {
        match self {
            Self::Peer => "peer certificate",
            Self::Server => "server certificate",
        }
    }

    fn required_usages(self) -> &'static [Usage] {
        match self {
            Self::Peer => &[Usage::SERVER, Usage::CLIENT],
            Self::Server => &[Usage::SERVER],
        }
    }
}

/// One certificate of one member, with the CAs that it should be valid under.
pub(super) struct MemberCertificate<'a> {
    pub member: &'a str,
    pub role: Role,
    pub identity: &'a Identity,
    pub trusted: Option<&'a Chain>,
}

impl MemberCertificate<'_> {
    pub fn validate(&self, address: &str, lifetime: Lifetime, now: Timestamp) -> Vec<ConfigError> {
        let (certificate, subject, issuers) = (self.identity.certificate(), self.subject(), self.trusted_issuers());
        let mut errors = vec![];
        if !certificate.covers(address) {
            errors.push(self.error(format!(
                "{subject} is not valid for its address {address}. Issue it with that among its subject alternative names."
            )));
        }
        if issuers.is_empty() {
            errors.push(self.error(format!(
                "{subject} is not signed by a trusted CA. Give its CA in ca_certificate, and any intermediates after the \
                 certificate."
            )));
        }
        errors.extend(self.usage_errors());
        if !issuers.is_empty() && !issuers.iter().any(|ca| ca.may_sign || *ca == certificate) {
            errors.push(self.error(format!(
                "{subject} was signed by a certificate that is not a CA, so etcd would reject it. Issue it from one with \
                 CA:TRUE."
            )));
        }
        errors.extend(self.constraint_violation());
        errors.extend(self.date_errors(lifetime, now).into_iter().map(ConfigError::at_plan_time));
        errors
    }

    /// An error if the constraints of every trusted CA that signed the certificate forbid it.
    pub fn constraint_violation(&self) -> Option<ConfigError> {
        let violation = |ca| self.identity.chain.violation_under(ca, self.role.required_usages());
        let violations: Vec<_> = self.trusted_issuers().into_iter().map(violation).collect::<Option<_>>()?;
        Some(self.error(format!(
            "etcd would reject the {} of {}, because {}. Use a CA that allows it, or other names.",
            self.role.in_words(),
            self.member,
            violations.first()?
        )))
    }

    fn usage_errors(&self) -> Vec<ConfigError> {
        let certificate = self.identity.certificate();
        let lacks = |what: &str| {
            self.error(format!("{} lacks the usage {what}. Issue it with serverAuth and clientAuth.", self.subject()))
        };
        let mut errors = vec![];
        if !certificate.allows(Usage::SERVER) {
            errors.push(lacks("serverAuth"));
        }
        if !certificate.allows(Usage::CLIENT) {
            errors.push(match self.role {
                Role::Peer => lacks("clientAuth, so its peers would reject it"),
                Role::Server => lacks("clientAuth, so etcd's JSON gateway will not work").warning(),
            });
        }
        errors
    }

    fn date_errors(&self, lifetime: Lifetime, now: Timestamp) -> Vec<ConfigError> {
        let (leaf, subject) = (self.identity.certificate(), self.subject());
        let mut errors = vec![];
        // In a plan, `now` is the time of the refresh, which may be earlier than the certificate was issued.
        if leaf.is_not_yet_valid(now.max(crate::support::now())) {
            let start = rfc3339(leaf.not_before);
            errors.push(self.error(format!(
                "{subject} is not valid before {start}. Apply it then, or issue one that is valid now."
            )));
        }
        let expiry_error = |subject: &str, certificate: &Certificate| {
            let message = expiry_message(subject, certificate, lifetime, now)?;
            Some(ConfigError { fatal: certificate.expired(now), ..self.error(message) })
        };
        for intermediate in self.identity.chain.iter().skip(1).filter(|certificate| self.depends_on(certificate)) {
            let subject = format!("The intermediate {:?} of {}", intermediate.profile.common_name, self.member);
            errors.extend(expiry_error(&subject, intermediate));
        }
        errors.extend(expiry_error(&subject, leaf));
        errors
    }

    /// Whether the chain leads to a trusted CA, and would not without `intermediate`.
    fn depends_on(&self, intermediate: &Certificate) -> bool {
        let issuers = self.trusted_issuers();
        let rest = Chain::of(self.identity.chain.iter().filter(|other| *other != intermediate).cloned());
        !issuers.is_empty() && !rest.is_some_and(|rest| issuers.iter().any(|ca| rest.leads_to(ca)))
    }

    fn trusted_issuers(&self) -> Vec<&Certificate> {
        self.trusted.into_iter().flat_map(Chain::iter).filter(|ca| self.identity.chain.leads_to(ca)).collect()
    }

    /// How messages start.
    fn subject(&self) -> String {
        format!("The {} of {}", self.role.in_words(), self.member)
    }

    fn error(&self, message: String) -> ConfigError {
        ConfigError::new(self.role.attribute(), message).of(self.member)
    }
}

/// A message if a certificate that the provider cannot renew has expired, or expires soon.
pub(super) fn expiry_message(
    subject: &str,
    certificate: &Certificate,
    lifetime: Lifetime,
    now: Timestamp,
) -> Option<String> {
    let threshold = lifetime.renew_threshold.min((certificate.not_after - certificate.not_before) / 3);
    if now < certificate.not_after - threshold {
        return None;
    }
    let verb = if certificate.expired(now) { "expired" } else { "expires" };
    let date = rfc3339(certificate.not_after);
    Some(format!("{subject} {verb} on {date}, and the cluster cannot reissue it. Supply a renewed one."))
}

//! Chooses each member's trusted CAs, peer certificate and server certificate.

use super::credentials::keep_or_issue;
use super::input::MemberConfig;
use super::validate_certificates::{MemberCertificate, Role};
use super::{Authority, ConfigError, Endpoint, Member, flags};
use crate::pki::{Chain, Identity, Profile, Usage};
use crate::support::{Timestamp, is_unspecified};

/// What one member's certificates are chosen from.
pub(super) struct CertificateSources<'a> {
    pub authority: &'a Authority,
    pub config: &'a MemberConfig,
    /// The member as the state has it.
    pub prior: Option<&'a Member>,
    /// Some certificates in the configuration are unknown until the apply.
    pub pending: bool,
    pub now: Timestamp,
}

impl CertificateSources<'_> {
    pub fn assign_to(&self, member: &mut Member, errors: &mut Vec<ConfigError>) {
        if !member.peer.has_certificate_files() && member.server.plain {
            return;
        }
        member.trusted = self.authority.bundle(self.own_ca());
        if self.pending {
            // Until the new certificates are known, the plan assumes that the member keeps the ones it has.
            if let Some(prior) = self.prior {
                member.trusted = prior.trusted.clone();
            }
            member.peer.identity = self.current(Role::Peer).cloned();
            member.server.identity = self.current(Role::Server).cloned();
            return;
        }
        if member.peer.has_certificate_files() {
            member.peer.identity = self.choose(member, Role::Peer, errors);
        }
        if member.paths().has_foreign_client_tls {
            let message = format!(
                "{} was imported with a separate CA for clients, so the provider leaves its server certificate alone. Replace the file on its host.",
                member.name
            );
            errors.extend(
                self.config
                    .server
                    .as_ref()
                    .map(|_| ConfigError::new("server_certificate", message).of(&member.name).warning()),
            );
        } else if !member.server.plain {
            member.server.identity = self.choose(member, Role::Server, errors);
        }
        errors.extend(self.shared_file_error(member));
    }

    /// Takes the configured certificate, else one that the provider issues, else the current one.
    fn choose(&self, member: &Member, role: Role, errors: &mut Vec<ConfigError>) -> Option<Identity> {
        let identity = match (self.configured(role), &self.authority.signer) {
            (None, Some(ca)) => self.keep_or_issue(member, role, ca, errors)?,
            (configured, _) => {
                let Some(identity) = configured.or(self.current(role)) else {
                    errors.push(missing_certificate_error(&member.name, role, self.authority));
                    return None;
                };
                errors.extend(self.validate_supplied(member, role, identity));
                identity.clone()
            }
        };
        let is_trusted = || member.trusted.iter().flat_map(Chain::iter).any(|ca| identity.chain.leads_to(ca));
        if self.authority.signer.is_some() && self.own_ca().is_some() && !is_trusted() {
            let (name, attribute) = (&member.name, role.attribute());
            let message = format!(
                "{name} has a ca_certificate of its own, which did not sign its {attribute}. Set {attribute} to a certificate that this CA has signed."
            );
            errors.push(ConfigError::new(attribute, message).of(name));
        }
        Some(identity)
    }

    /// From the member's block, or else from `pki_yaml`.
    fn configured(&self, role: Role) -> Option<&Identity> {
        let from_pki_yaml = self.authority.supplied_members.get(&self.config.name);
        match role {
            Role::Peer => self.config.peer.as_ref().or_else(|| from_pki_yaml?.peer.as_ref()),
            Role::Server => self.config.server.as_ref().or_else(|| from_pki_yaml?.server.as_ref()),
        }
    }

    /// The CA in the member's own block, as opposed to the cluster's.
    fn own_ca(&self) -> Option<&Chain> {
        self.config.shared.ca.as_ref()
    }

    fn current(&self, role: Role) -> Option<&Identity> {
        endpoint(self.prior?, role).identity.as_ref()
    }

    /// The current certificate, if the member was imported.
    fn imported(&self, role: Role) -> Option<&Identity> {
        self.current(role).filter(|_| self.prior.is_some_and(|prior| prior.as_imported.is_some()))
    }

    /// Issues a certificate from `ca`, unless the current one is still good.
    fn keep_or_issue(
        &self,
        member: &Member,
        role: Role,
        ca: &Identity,
        errors: &mut Vec<ConfigError>,
    ) -> Option<Identity> {
        let current = self.current(role).filter(|current| self.authority.may_keep_key_of(current));
        let identity = match self.imported(role).filter(|imported| self.can_keep_imported(imported, member, role, ca)) {
            Some(imported) => imported.clone(),
            None => {
                let profile = self.profile(member, role, ca);
                let issued = keep_or_issue(&profile, Some(ca), current, self.authority.lifetime(), self.now);
                let issued = issued.map_err(|error| errors.push(error.of(&member.name))).ok()?;
                if role == Role::Server { self.authority.as_served(issued) } else { issued }
            }
        };
        let certificate =
            MemberCertificate { member: &member.name, role, identity: &identity, trusted: Some(&ca.chain) };
        if let Some(error) = certificate.constraint_violation() {
            // A certificate that the member already runs with gives only a warning.
            errors.push(if Some(&identity) == current { error.warning() } else { error });
        }
        Some(identity)
    }

    /// An imported certificate need not match what the provider would issue. It only has to work.
    fn can_keep_imported(&self, imported: &Identity, member: &Member, role: Role, ca: &Identity) -> bool {
        let certificate = imported.certificate();
        self.required_names(member, role).iter().all(|name| certificate.covers(name))
            && imported.chain.leads_to(ca.certificate())
            && certificate.names().all(|name| ca.chain.permits_name(&name))
            && !self.authority.lifetime().needs_reissuing(certificate, self.now)
    }

    fn required_names<'a>(&'a self, member: &'a Member, role: Role) -> Vec<&'a str> {
        self.authority.extra_sans.iter().chain([&endpoint(member, role).address]).map(String::as_str).collect()
    }

    fn profile(&self, member: &Member, role: Role, ca: &Identity) -> Profile {
        // Peers and clients may see the member under either address, and an SSH tunnel arrives over loopback.
        let optional_names = [member.peer.address.as_str(), &member.server.address, "localhost", "127.0.0.1"];
        let profile = Profile::new(&member.name, &[Usage::CLIENT, Usage::SERVER])
            .named(self.required_names(member, role))
            .named(optional_names.into_iter().filter(|name| ca.chain.permits_name(name)));
        let Some(imported) = self.imported(role).map(Identity::certificate) else { return profile };
        // Peers may check the CN, so an imported member keeps its subject, and its names too.
        let imported_names: Vec<_> = imported.names().filter(|name| ca.chain.permits_name(name)).collect();
        Profile {
            common_name: imported.profile.common_name.clone(),
            organization: imported.profile.organization.clone(),
            ..profile.named(imported_names.iter().map(String::as_str))
        }
    }

    /// Checks a certificate that the provider did not issue.
    fn validate_supplied(&self, member: &Member, role: Role, identity: &Identity) -> Vec<ConfigError> {
        let address = &endpoint(member, role).address;
        let certificate = MemberCertificate { member: &member.name, role, identity, trusted: member.trusted.as_ref() };
        let mut errors = certificate.validate(address, self.authority.lifetime(), self.now);
        // A certificate that the member already runs with is no reason to refuse the configuration.
        let is_in_use = self.current(role) == Some(identity)
            && self
                .prior
                .is_some_and(|prior| endpoint(prior, role).address == *address && prior.trusted == member.trusted);
        // `terraform validate` has no state, so it knows neither the CA nor which certificates are in use.
        let ca_may_be_in_state = self.authority.own && self.own_ca().is_none();
        // An imported member's server certificate often lacks its address: one from `pki_yaml`, or one for 0.0.0.0.
        let may_be_in_use = role == Role::Server && (self.config.server.is_none() || is_unspecified(address));
        for error in &mut errors {
            error.fatal &= !is_in_use;
            error.needs_plan |= ca_may_be_in_state || may_be_in_use;
        }
        errors
    }

    fn shared_file_error(&self, member: &Member) -> Option<ConfigError> {
        let files = member.paths().files;
        let shares_one_file = files.get(flags::SERVER_CERTIFICATE) == files.get(flags::PEER_CERTIFICATE);
        if !shares_one_file || self.configured(Role::Server).is_none() || member.server.identity == member.peer.identity
        {
            return None;
        }
        let message = format!(
            "{} was imported with one certificate file for peers and clients. Give it the same certificate for both, or \
             replace the member.",
            member.name
        );
        Some(ConfigError::new("server_certificate", message).of(&member.name))
    }
}

fn endpoint(member: &Member, role: Role) -> &Endpoint {
    match role {
        Role::Peer => &member.peer,
        Role::Server => &member.server,
    }
}

fn missing_certificate_error(name: &str, role: Role, authority: &Authority) -> ConfigError {
    let attribute = role.attribute();
    let way_out = if authority.is_signer_write_only {
        "That is write-only, so only the cluster's own members get certificates from it, in an apply that has \
         ca_private_key_wo."
            .to_owned()
    } else if authority.key_storage.is_state() {
        format!(
            "Supply ca_certificate and ca_private_key, or an entry for {name} in pki_yaml, or the member's own \
             certificates and keys. Or set ca_generation to move to a new CA."
        )
    } else {
        "Supply ca_certificate and ca_private_key_wo, or set ca_generation to move to a new CA.".to_owned()
    };
    let message = format!("{name} has no {attribute}, and none can be issued without the CA's key. {way_out}");
    ConfigError::new(attribute, message).of(name).at_plan_time()
}

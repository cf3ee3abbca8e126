//! How much of a cluster's or a member's configuration is known at the time of a plan.

use crate::plugin::AnyValue;
use crate::plugin::Object;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Certainty {
    /// An argument other than a certificate is unknown, so the plan cannot rely on what the members will be.
    MembersUnknown,
    /// Only certificates and keys are unknown, so the plan can still forecast the steps.
    CertificatesUnknown,
    AllKnown,
}

pub trait HasCertificates: Object {
    /// Makes null every argument that only affects certificates.
    fn clear_certificates(&mut self);
}

impl Certainty {
    pub fn of(arguments: &impl HasCertificates) -> Self {
        if !arguments.has_unknown() {
            return Self::AllKnown;
        }
        let mut others = arguments.clone();
        others.clear_certificates();
        if others.has_unknown() { Self::MembersUnknown } else { Self::CertificatesUnknown }
    }

    pub fn knows_members(self) -> bool {
        self != Self::MembersUnknown
    }

    pub fn knows_all(self) -> bool {
        self == Self::AllKnown
    }
}

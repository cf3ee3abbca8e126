//! Certificate signing requests (PKCS #10). Only their key is used.

use super::pem::{self, PemError};
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::prelude::FromDer;

pub struct CertificateRequest {
    /// A `SubjectPublicKeyInfo` in DER.
    pub public_key_info: Vec<u8>,
    pub common_name: Option<String>,
}

impl CertificateRequest {
    /// An error is a sentence for the user.
    pub fn parse(text: &str) -> Result<Self, String> {
        let advice = "Give the output of `openssl req -new`.";
        let blocks = pem::decode(text).map_err(|error: PemError| format!("This value {error}"))?;
        let request = blocks.iter().find_map(|block| Some(X509CertificationRequest::from_der(&block.der).ok()?.1));
        let request = request.ok_or_else(|| format!("This is not a certificate request. {advice}"))?;
        request.verify_signature().map_err(|_| {
            format!("The request's signature is wrong, or its key is not RSA of 2048 bits or more, P-256, P-384 or Ed25519. {advice}")
        })?;
        let info = &request.certification_request_info;
        let common_name = info.subject.iter_common_name().find_map(|name| name.as_str().ok()).map(String::from);
        Ok(Self { public_key_info: info.subject_pki.raw.to_vec(), common_name })
    }
}

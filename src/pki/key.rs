//! Private keys.

use super::pem::{self, PemError};
use crate::support::{lock, stamp};
use anyhow::{Context, Result, bail};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{self, KeySize};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use der::Decode;
use der::asn1::Any;
use der::oid::db::{rfc5912, rfc8410};
use rustls::SignatureScheme;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::Signer;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use x509_cert::AlgorithmIdentifier;
use x509_cert::spki::SubjectPublicKeyInfoRef;

/// One for each kind of key that etcd accepts.
const SIGNATURE_SCHEMES: [SignatureScheme; 5] = [
    SignatureScheme::RSA_PKCS1_SHA256,
    SignatureScheme::ECDSA_NISTP256_SHA256,
    SignatureScheme::ECDSA_NISTP384_SHA384,
    SignatureScheme::ECDSA_NISTP521_SHA512,
    SignatureScheme::ED25519,
];

const WITHHELD_LABEL: &str = "PUBLIC KEY";

/// The kinds of key that the provider generates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Rsa { bits: u32 },
    EcdsaP256,
}

impl Algorithm {
    pub const RSA_SIZES: [u32; 3] = [2048, 3072, 4096];
}

/// A key that has been checked for consistency. Cheap to clone.
///
/// A key is *withheld* where only its public part is at hand, because the key itself is stored on the hosts. It equals
/// the key that it stands for, and can be given a certificate.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PrivateKey(Arc<Parsed>);

struct SecretPart {
    der: PrivateKeyDer<'static>,
    signer: Box<dyn Signer>,
}

struct Parsed {
    /// None if the key is withheld.
    secret: Option<SecretPart>,
    /// The SubjectPublicKeyInfo, in DER.
    public_key_info: Vec<u8>,
    /// The key inside `public_key_info`, without its algorithm.
    public_key: Vec<u8>,
}

impl PrivateKey {
    /// Accepts PKCS#1, SEC1 and PKCS#8, also from a file that holds other PEM blocks too.
    pub fn parse(text: &str) -> Result<Self, PemError> {
        let blocks = pem::decode(text)?;
        let key_labels = ["PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY"];
        match blocks.iter().find(|block| key_labels.contains(&block.label.as_str())) {
            Some(block) => Self::from_der_cached(&block.der).ok_or(PemError::BadKey),
            None if blocks[0].label == "CERTIFICATE" => Err(PemError::CertificateForKey),
            None => {
                Err(PemError::Other { found: blocks[0].label.clone(), wanted: "PKCS#1, SEC1 or PKCS#8 private key" })
            }
        }
    }

    /// Checking an RSA key is slow, and one plan parses each key about a dozen times, in separate calls from Terraform.
    /// The check cannot wait for the key's first use, because it is what detects a damaged key in a configuration or on
    /// a host. The result depends only on `bytes`, so the cache changes no behaviour.
    fn from_der_cached(bytes: &[u8]) -> Option<Self> {
        const CAPACITY: usize = 512;
        static CACHE: Mutex<BTreeMap<Vec<u8>, PrivateKey>> = Mutex::new(BTreeMap::new());
        if let Some(key) = lock(&CACHE).get(bytes) {
            return Some(key.clone());
        }
        let key = Self::from_der(bytes.to_vec())?;
        let mut cache = lock(&CACHE);
        if cache.len() == CAPACITY {
            cache.clear();
        }
        cache.insert(bytes.to_vec(), key.clone());
        Some(key)
    }

    /// Detects the format from the content, as Go does, because PEM labels are often wrong.
    fn from_der(bytes: Vec<u8>) -> Option<Self> {
        let der = PrivateKeyDer::try_from(bytes).ok()?;
        let key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&der).ok()?;
        let signer = key.choose_scheme(&SIGNATURE_SCHEMES)?;
        Self::from_parts(key.public_key()?.to_vec(), Some(SecretPart { der, signer }))
    }

    fn from_parts(public_key_info: Vec<u8>, secret: Option<SecretPart>) -> Option<Self> {
        let public_key = SubjectPublicKeyInfoRef::from_der(&public_key_info).ok()?.subject_public_key;
        let public_key = public_key.as_bytes()?.to_vec();
        Some(Self(Arc::new(Parsed { secret, public_key_info, public_key })))
    }

    pub fn withheld(&self) -> Self {
        let (public_key_info, public_key) = (self.0.public_key_info.clone(), self.0.public_key.clone());
        Self(Arc::new(Parsed { secret: None, public_key_info, public_key }))
    }

    pub fn is_withheld(&self) -> bool {
        self.0.secret.is_none()
    }

    fn secret(&self) -> Result<&SecretPart> {
        self.0.secret.as_ref().context("the private key has not been read from the hosts")
    }

    fn scheme(&self) -> Option<SignatureScheme> {
        Some(self.0.secret.as_ref()?.signer.scheme())
    }

    /// A digest of the public key. A certificate for this key has the same as its `key_digest`.
    pub fn digest(&self) -> String {
        stamp(self.public_bytes())
    }

    /// RSA keys come in PKCS#1 and ECDSA keys in SEC1, because every etcd version reads those, also for auth tokens.
    pub fn generate(algorithm: Algorithm) -> Result<Self> {
        let bytes = match algorithm {
            Algorithm::EcdsaP256 => {
                EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING)?.private_key().as_der()?.as_ref().to_vec()
            }
            Algorithm::Rsa { bits } => {
                let size = match bits {
                    2048 => KeySize::Rsa2048,
                    3072 => KeySize::Rsa3072,
                    4096 => KeySize::Rsa4096,
                    _ => bail!("cannot make an RSA key of {bits} bits: set rsa_bits to 2048, 3072 or 4096"),
                };
                let pkcs8 = rsa::KeyPair::generate(size)?.as_der()?;
                pkcs8::PrivateKeyInfoRef::from_der(pkcs8.as_ref())?.private_key.as_bytes().to_vec()
            }
        };
        Self::from_der_cached(&bytes).context("the generated key cannot be read back")
    }

    /// None for the kinds of key that the provider reads but never generates.
    pub fn algorithm(&self) -> Option<Algorithm> {
        match self.scheme()? {
            SignatureScheme::ECDSA_NISTP256_SHA256 => Some(Algorithm::EcdsaP256),
            SignatureScheme::RSA_PKCS1_SHA256 => {
                let modulus = pkcs1::RsaPublicKeyRef::from_der(self.public_bytes()).ok()?.modulus;
                Some(Algorithm::Rsa { bits: u32::from(modulus.len()) * 8 })
            }
            _ => None,
        }
    }

    pub fn is_rsa(&self) -> bool {
        SubjectPublicKeyInfoRef::from_der(self.public_key_info())
            .is_ok_and(|info| info.algorithm.oid == rfc5912::RSA_ENCRYPTION)
    }

    /// A withheld key gives its public key, which is how a state holds it.
    pub fn pem(&self) -> String {
        let Some(secret) = &self.0.secret else { return pem::encode(WITHHELD_LABEL, self.public_key_info()) };
        let label = match secret.der {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        pem::encode(label, secret.der.secret_der())
    }

    /// The Go provider labels an RSA key's SubjectPublicKeyInfo as if it were PKCS#1, so this does too.
    pub fn public_pem(&self) -> String {
        pem::encode(if self.is_rsa() { "RSA PUBLIC KEY" } else { "PUBLIC KEY" }, self.public_key_info())
    }

    pub fn der(&self) -> Result<PrivateKeyDer<'static>> {
        Ok(self.secret()?.der.clone_key())
    }

    pub fn public_bytes(&self) -> &[u8] {
        &self.0.public_key
    }

    pub fn public_key_info(&self) -> &[u8] {
        &self.0.public_key_info
    }

    pub(super) fn sign(&self, message: &[u8]) -> Result<Vec<u8>> {
        Ok(self.secret()?.signer.sign(message)?)
    }

    /// How a certificate names the algorithm that `sign` uses.
    pub(super) fn signature_algorithm(&self) -> AlgorithmIdentifier {
        let oid = match self.scheme().unwrap_or(SignatureScheme::ECDSA_NISTP256_SHA256) {
            SignatureScheme::RSA_PKCS1_SHA256 => rfc5912::SHA_256_WITH_RSA_ENCRYPTION,
            SignatureScheme::ECDSA_NISTP256_SHA256 => rfc5912::ECDSA_WITH_SHA_256,
            SignatureScheme::ECDSA_NISTP384_SHA384 => rfc5912::ECDSA_WITH_SHA_384,
            SignatureScheme::ECDSA_NISTP521_SHA512 => rfc5912::ECDSA_WITH_SHA_512,
            _ => rfc8410::ID_ED_25519,
        };
        AlgorithmIdentifier { oid, parameters: self.is_rsa().then(Any::null) }
    }
}

impl PartialEq for PrivateKey {
    fn eq(&self, other: &Self) -> bool {
        self.public_bytes() == other.public_bytes()
    }
}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<private key>")
    }
}

impl TryFrom<String> for PrivateKey {
    type Error = PemError;
    fn try_from(text: String) -> Result<Self, PemError> {
        if !text.starts_with(&format!("-----BEGIN {WITHHELD_LABEL}-----")) {
            return Self::parse(&text);
        }
        Self::from_parts(pem::decode(&text)?.swap_remove(0).der, None).ok_or(PemError::BadKey)
    }
}

impl From<PrivateKey> for String {
    fn from(key: PrivateKey) -> Self {
        key.pem()
    }
}

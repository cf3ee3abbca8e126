//! Private keys.

use super::der;
use super::pem::{self, PemError};
use crate::support::lock;
use anyhow::{Context, Result, bail};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use rcgen::{KeyPair, PublicKeyData, RsaKeySize};
use rustls::pki_types::PrivateKeyDer;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Rsa { bits: u32 },
    EcdsaP256,
}

impl Algorithm {
    pub const RSA_SIZES: [u32; 3] = [2048, 3072, 4096];
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PrivateKey {
    label: String,
    der: Arc<PrivateKeyDer<'static>>,
    pair: Arc<KeyPair>,
}

impl PrivateKey {
    /// Takes PKCS#1, SEC1 and PKCS#8, also from a file that holds other blocks too.
    pub fn parse(text: &str) -> Result<Self, PemError> {
        let blocks = pem::decode(text)?;
        let known = ["PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY"];
        match blocks.iter().find(|block| known.contains(&block.label.as_str())) {
            Some(block) => Self::from_der(block.der.clone()),
            None if blocks[0].label == "CERTIFICATE" => Err(PemError::CertificateForKey),
            None => {
                Err(PemError::Other { found: blocks[0].label.clone(), wanted: "PKCS#1, SEC1 or PKCS#8 private key" })
            }
        }
    }

    /// Checking an RSA key is slow, and one plan meets each key a dozen times.
    fn from_der(bytes: Vec<u8>) -> Result<Self, PemError> {
        const MOST_KEPT: usize = 512;
        static CHECKED: Mutex<BTreeMap<Vec<u8>, PrivateKey>> = Mutex::new(BTreeMap::new());
        if let Some(known) = lock(&CHECKED).get(&bytes) {
            return Ok(known.clone());
        }
        let (key, mut checked) = (Self::check(bytes.clone())?, lock(&CHECKED));
        if checked.len() == MOST_KEPT {
            checked.pop_first();
        }
        checked.insert(bytes, key.clone());
        Ok(key)
    }

    /// Goes by the content, as Go does, since labels are often wrong.
    fn check(bytes: Vec<u8>) -> Result<Self, PemError> {
        let der = PrivateKeyDer::try_from(bytes).map_err(|_| PemError::BadKey)?;
        let pair = KeyPair::try_from(&der).map_err(|_| PemError::BadKey)?;
        let label = match der {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        Ok(Self { label: label.into(), der: der.into(), pair: pair.into() })
    }

    /// RSA keys come in PKCS#1 and ECDSA keys in SEC1, which every etcd reads, for tokens too.
    pub fn generate(algorithm: Algorithm) -> Result<Self> {
        let bytes = match algorithm {
            Algorithm::EcdsaP256 => {
                EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING)?.private_key().as_der()?.as_ref().to_vec()
            }
            Algorithm::Rsa { bits } => {
                let size = match bits {
                    2048 => RsaKeySize::_2048,
                    3072 => RsaKeySize::_3072,
                    4096 => RsaKeySize::_4096,
                    _ => bail!("cannot make an RSA key of {bits} bits: set rsa_bits to 2048, 3072 or 4096"),
                };
                let pkcs8 = KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size)?.serialize_der();
                der::children(&pkcs8).and_then(|fields| der::content(fields.get(2)?)).context("malformed key")?.to_vec()
            }
        };
        Ok(Self::from_der(bytes)?)
    }

    /// None for kinds that we read but never make.
    pub fn algorithm(&self) -> Option<Algorithm> {
        if self.pair.algorithm() == &rcgen::PKCS_ECDSA_P256_SHA256 {
            return Some(Algorithm::EcdsaP256);
        }
        let modulus = self.is_rsa().then(|| der::content(der::children(self.pair.der_bytes())?.first()?))??;
        Some(Algorithm::Rsa { bits: modulus.iter().skip_while(|byte| **byte == 0).count() as u32 * 8 })
    }

    pub fn is_rsa(&self) -> bool {
        self.pair.algorithm() == &rcgen::PKCS_RSA_SHA256
    }

    pub fn pem(&self) -> String {
        pem::encode(&self.label, self.der.secret_der())
    }

    /// The Go provider labels an RSA key's SubjectPublicKeyInfo as if it were PKCS#1.
    pub fn public_pem(&self) -> String {
        pem::encode(if self.is_rsa() { "RSA PUBLIC KEY" } else { "PUBLIC KEY" }, &self.pair.subject_public_key_info())
    }

    pub fn der(&self) -> PrivateKeyDer<'static> {
        self.der.clone_key()
    }

    pub(super) fn pair(&self) -> &KeyPair {
        &self.pair
    }

    pub fn public_bytes(&self) -> &[u8] {
        self.pair.der_bytes()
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
        Self::parse(&text)
    }
}

impl From<PrivateKey> for String {
    fn from(key: PrivateKey) -> Self {
        key.pem()
    }
}

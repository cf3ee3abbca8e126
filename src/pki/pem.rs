//! Reads PEM leniently: it may have any line endings, indentation, a byte-order mark, or text around the blocks.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const LARGEST: usize = 4 << 20;

pub struct Block {
    pub label: String,
    pub der: Vec<u8>,
}

/// Each message completes "This value …".
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PemError {
    #[error("looks like a path. Give the file's content instead, as in file(\"…\").")]
    Path,
    #[error("holds no PEM block. Give the text that starts with -----BEGIN.")]
    NotPem,
    #[error("is cut off or damaged: its PEM block cannot be decoded. Copy it again, whole.")]
    Damaged,
    #[error("is larger than the limit of 4 MiB.")]
    TooLarge,
    #[error("is an encrypted private key. Decrypt it first, as with `openssl pkey -in key.pem`.")]
    Encrypted,
    #[error("is a private key, where a certificate belongs. Are the key and the certificate swapped?")]
    KeyForCertificate,
    #[error(
        "holds a private key, which Terraform would print in the plan because this attribute is not sensitive. Remove \
         the key from it. A file with both key and certificate may still be given where the key belongs."
    )]
    ExposedKey,
    #[error("is a certificate, where a private key belongs. Are the key and the certificate swapped?")]
    CertificateForKey,
    #[error("holds a {found}, where a {wanted} belongs.")]
    Other { found: String, wanted: &'static str },
    #[error("is not a valid X.509 certificate. Copy it again, whole.")]
    BadCertificate,
    #[error("is damaged, or not a supported key: RSA of 2048 to 8192 bits, ECDSA P-256, P-384 or P-521, or Ed25519.")]
    BadKey,
}

/// Returns at least one block.
pub fn decode(text: &str) -> Result<Vec<Block>, PemError> {
    if text.len() > LARGEST {
        return Err(PemError::TooLarge);
    }
    let mut blocks = Vec::new();
    for piece in text.split("-----BEGIN ").skip(1) {
        let (label, rest) = piece.split_once("-----").ok_or(PemError::Damaged)?;
        let (body, _) = rest.split_once(&format!("-----END {label}-----")).ok_or(PemError::Damaged)?;
        if label.len() > 40 || !label.chars().all(|c| c.is_ascii_alphanumeric() || c == ' ') {
            return Err(PemError::Damaged);
        }
        if label.contains("ENCRYPTED") || body.contains("Proc-Type:") {
            return Err(PemError::Encrypted);
        }
        // Text that was escaped twice has a literal \n in place of each line ending.
        let body: String = body.replace("\\n", "").split_whitespace().collect();
        let der = BASE64_STANDARD.decode(body).map_err(|_| PemError::Damaged)?;
        blocks.push(Block { label: label.to_owned(), der });
    }
    match blocks.is_empty() {
        true if looks_like_path(text) => Err(PemError::Path),
        true => Err(PemError::NotPem),
        false => Ok(blocks),
    }
}

/// Detects a private key in PEM, OpenSSH or PuTTY format, even a damaged one.
pub fn holds_private_key(text: &str) -> bool {
    text.contains("PRIVATE KEY-----") || text.contains("PuTTY-User-Key-File-")
}

pub fn looks_like_path(text: &str) -> bool {
    let text = text.trim();
    let suffixed =
        [".pem", ".crt", ".key", ".cer", ".yaml", ".yml", ".pub"].iter().any(|suffix| text.ends_with(suffix));
    text.len() < 1024 && !text.contains('\n') && (suffixed || text.starts_with(['/', '~', '.']))
}

pub fn encode(label: &str, der: &[u8]) -> String {
    let body = BASE64_STANDARD.encode(der);
    let mut text = format!("-----BEGIN {label}-----\n");
    for line in body.as_bytes().chunks(64) {
        text += &String::from_utf8_lossy(line);
        text.push('\n');
    }
    text + &format!("-----END {label}-----\n")
}

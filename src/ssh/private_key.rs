//! Reads the private keys that OpenSSH reads, encrypted or not.

use crate::pki::pem;
use crate::support::{Secret, tidy_lines};
use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockCipherDecrypt, BlockModeDecrypt, KeyInit, KeyIvInit};
use md5::{Digest, Md5};
use russh::keys::{PrivateKey, decode_secret_key};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum KeyError {
    #[error("private_key is encrypted. Set private_key_passphrase, or load the key into an SSH agent")]
    Locked,
    #[error("private_key_passphrase does not decrypt private_key. Check the passphrase")]
    WrongPassphrase,
    #[error(
        "private_key is encrypted with a cipher that is not supported. Rewrite it with `ssh-keygen -p -f <file>`, or \
         load it into an SSH agent"
    )]
    UnsupportedCipher,
    #[error("private_key is a public key. Give the file without .pub")]
    Public,
    #[error("private_key looks like a path. Give the file's content instead, as in file(\"…\")")]
    Path,
    #[error("private_key is cut off, or not an Ed25519, ECDSA or RSA key in OpenSSH or PEM form")]
    Damaged,
}

pub fn parse_private_key(text: &str, passphrase: Option<&Secret>) -> Result<PrivateKey, KeyError> {
    let text = tidy_lines(text);
    match decode_secret_key(&text, None) {
        Ok(key) => Ok(key),
        Err(error) if matches!(error, russh::keys::Error::KeyIsEncrypted) || text.contains("ENCRYPTED") => {
            unlock(&text, &passphrase.ok_or(KeyError::Locked)?.0)
        }
        _ if text.starts_with("ssh-") || text.starts_with("ecdsa-") => Err(KeyError::Public),
        _ if !text.contains('\n') && text.len() < 256 => Err(KeyError::Path),
        _ => Err(KeyError::Damaged),
    }
}

fn unlock(text: &str, passphrase: &str) -> Result<PrivateKey, KeyError> {
    if let Some(body) = pem_body(text, "ENCRYPTED PRIVATE KEY") {
        let der = decode_body(body)?;
        let info = pkcs8::EncryptedPrivateKeyInfoRef::try_from(&der[..]);
        if !info.is_ok_and(|info| info.encryption_algorithm.pbes2().is_some()) {
            return Err(KeyError::UnsupportedCipher);
        }
    }
    let traditional =
        ["RSA PRIVATE KEY", "EC PRIVATE KEY"].into_iter().find_map(|label| Some((label, pem_body(text, label)?)));
    match traditional {
        Some((label, body)) => decode_secret_key(&pem::encode(label, &decrypt_traditional(body, passphrase)?), None),
        None => decode_secret_key(text, Some(passphrase)),
    }
    .map_err(|_| KeyError::WrongPassphrase)
}

fn pem_body<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(&format!("-----BEGIN {label}-----"))?.1.split("-----END ").next()
}

/// Headers such as `DEK-Info:` are left out.
fn decode_body(body: &str) -> Result<Vec<u8>, KeyError> {
    let base64: String = body.lines().filter(|line| !line.contains(':')).collect();
    BASE64_STANDARD.decode(base64).map_err(|_| KeyError::Damaged)
}

/// OpenSSL's format from before PKCS#8, of which russh reads only RSA under AES-128.
fn decrypt_traditional(body: &str, passphrase: &str) -> Result<Vec<u8>, KeyError> {
    let header = body.lines().find_map(|line| line.strip_prefix("DEK-Info:")?.split_once(','));
    let (cipher, iv) = header.ok_or(KeyError::Damaged)?;
    let decrypt = match cipher.trim().to_uppercase().as_str() {
        "AES-128-CBC" => decrypt_cbc::<aes::Aes128>,
        "AES-192-CBC" => decrypt_cbc::<aes::Aes192>,
        "AES-256-CBC" => decrypt_cbc::<aes::Aes256>,
        "DES-EDE3-CBC" => decrypt_cbc::<des::TdesEde3>,
        _ => return Err(KeyError::UnsupportedCipher),
    };
    decrypt(decode_body(body)?, &hex::decode(iv.trim()).map_err(|_| KeyError::Damaged)?, passphrase)
}

fn decrypt_cbc<C: BlockCipherDecrypt + KeyInit>(
    mut data: Vec<u8>,
    iv: &[u8],
    passphrase: &str,
) -> Result<Vec<u8>, KeyError> {
    // The key is derived as by OpenSSL's EVP_BytesToKey, with MD5 and one round.
    let salt = iv.get(..8).ok_or(KeyError::Damaged)?;
    let (mut key, mut digest) = (vec![], vec![]);
    while key.len() < C::key_size() {
        digest = Md5::digest([&digest[..], passphrase.as_bytes(), salt].concat()).to_vec();
        key.extend(&digest);
    }
    key.truncate(C::key_size());
    let decryptor = cbc::Decryptor::<C>::new_from_slices(&key, iv).map_err(|_| KeyError::Damaged)?;
    decryptor.decrypt_padded::<Pkcs7>(&mut data).map(<[u8]>::to_vec).map_err(|_| KeyError::WrongPassphrase)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    /// A new key, plain and as `lock` encrypts it with the passphrase "sesame".
    fn key_pair(generate: &str, lock: &str) -> (String, String) {
        let directory = tempfile::tempdir().unwrap();
        for arguments in
            [format!("genpkey {generate} -out plain"), format!("{lock} -in plain -passout pass:sesame -out locked")]
        {
            let output = Command::new("openssl").args(arguments.split(' ')).current_dir(&directory).output().unwrap();
            assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        }
        let read = |name| std::fs::read_to_string(directory.path().join(name)).unwrap();
        (read("plain"), read("locked"))
    }

    fn unlocked(text: &str, passphrase: &str) -> Result<PrivateKey, KeyError> {
        parse_private_key(text, Some(&Secret(passphrase.into())))
    }

    const EC: &str = "-algorithm EC -pkeyopt ec_paramgen_curve:P-256";

    #[test]
    fn locked_pem_keys_open_with_their_passphrase_only() {
        for generate in ["-algorithm RSA", EC] {
            for lock in [
                "pkey -traditional -aes128",
                "pkey -traditional -aes192",
                "pkey -traditional -aes256",
                "pkey -traditional -des3",
                "pkcs8 -topk8 -v2 aes256",
                "pkcs8 -topk8 -v2 des3",
                "pkcs8 -topk8 -v2 aes128 -v2prf hmacWithSHA1",
            ] {
                let (plain, locked) = key_pair(generate, lock);
                assert_eq!(
                    unlocked(&locked.replace('\n', "\r\n"), "sesame"),
                    parse_private_key(&plain, None),
                    "{lock}"
                );
                assert_eq!(unlocked(&locked, "wrong").err(), Some(KeyError::WrongPassphrase), "{lock}");
                assert_eq!(parse_private_key(&locked, None).err(), Some(KeyError::Locked), "{lock}");
            }
        }
    }

    #[test]
    fn an_unsupported_cipher_is_not_blamed_on_the_passphrase() {
        for lock in ["pkey -traditional -camellia128", "pkcs8 -topk8 -v1 PBE-SHA1-3DES"] {
            assert_eq!(unlocked(&key_pair(EC, lock).1, "sesame").err(), Some(KeyError::UnsupportedCipher), "{lock}");
        }
    }

    #[test]
    fn a_damaged_locked_key_is_an_error() {
        let locked = key_pair(EC, "pkey -traditional -aes256").1;
        for cut in locked.find("DEK-Info").unwrap()..locked.find("-----END").unwrap() - 4 {
            assert!(unlocked(&locked[..cut], "sesame").is_err(), "{cut}");
        }
        assert_eq!(unlocked(&locked.replace("CBC,", "CBC,00"), "sesame").err(), Some(KeyError::Damaged));
    }
}

//! Encrypts backups with age, and decrypts them.

use crate::support::{decode_text, lock, tidy_lines};
use age::armor::ArmoredReader;
use age::stream::StreamWriter;
use anyhow::{Context, Result, anyhow, ensure};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

pub(super) const SUFFIX: &str = ".age";
const SECRET_KEY_PREFIX: &str = "AGE-SECRET-KEY-";

/// The public keys to encrypt to. With none, nothing is encrypted.
#[derive(Clone, Default)]
pub struct Recipients(Vec<Arc<dyn age::Recipient + Send + Sync>>);

impl Recipients {
    /// Each text is one key, or the content of a file of keys. An error never repeats a text, which may be a secret key.
    pub fn parse<'a>(texts: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let mut recipients = Self::default();
        for text in texts.into_iter().map(tidy_lines) {
            if Identities::is_in(&text) {
                return Err("This is a secret key. Give its public key, which `age-keygen -y` prints.".into());
            }
            let keys: Option<Vec<_>> =
                text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(parse_recipient).collect();
            let advice = "This is not an age public key. Give one that starts with age1, as `age-keygen` prints it.";
            recipients.0.extend(keys.filter(|keys| !keys.is_empty()).ok_or(advice)?);
        }
        recipients.begin().map_err(|error| format!("These keys cannot be used together: {error}"))?;
        Ok(recipients)
    }

    /// What the name of a file for these recipients ends in.
    pub(super) fn suffix(&self) -> &'static str {
        if self.0.is_empty() { "" } else { SUFFIX }
    }

    /// None if there is no recipient.
    pub(super) fn begin(&self) -> Result<Option<Encryptor>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let (encryptor, output) =
            (age::Encryptor::with_recipients(self.0.iter().map(|key| &**key as _))?, SharedBuffer::default());
        Ok(Some(Encryptor { writer: encryptor.wrap_output(output.clone())?, output }))
    }

    pub(super) fn encrypt(&self, plain: Vec<u8>) -> Result<Vec<u8>> {
        let Some(mut encryptor) = self.begin()? else { return Ok(plain) };
        let mut encrypted = encryptor.update(&plain)?;
        encrypted.extend(encryptor.finish()?);
        Ok(encrypted)
    }
}

#[expect(deprecated, reason = "X25519 keys are what age-keygen makes")]
fn parse_recipient(key: &str) -> Option<Arc<dyn age::Recipient + Send + Sync>> {
    match key.parse::<age::x25519::Recipient>() {
        Ok(classic) => Some(Arc::new(classic)),
        Err(_) => Some(Arc::new(key.parse::<age::pq::Recipient>().ok()?)),
    }
}

/// Encrypts one file, piece by piece.
pub(super) struct Encryptor {
    writer: StreamWriter<SharedBuffer>,
    output: SharedBuffer,
}

impl Encryptor {
    /// Gives the next bytes of the encrypted file.
    pub fn update(&mut self, plain: &[u8]) -> Result<Vec<u8>> {
        lock(&self.output.0).reserve(plain.len() + plain.len() / 8);
        self.writer.write_all(plain)?;
        Ok(self.output.take())
    }

    /// Gives its last bytes.
    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.writer.finish()?.take())
    }
}

/// age's writer gives no access to its output before the end.
#[derive(Clone, Default)]
struct SharedBuffer(Arc<Mutex<Vec<u8>>>);

impl SharedBuffer {
    fn take(&self) -> Vec<u8> {
        std::mem::take(&mut lock(&self.0))
    }
}

impl Write for SharedBuffer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The secret keys to decrypt with.
#[derive(Clone, Default)]
pub struct Identities(Arc<Vec<Box<dyn age::Identity + Send + Sync>>>);

/// The file may well be whole.
#[derive(Debug, thiserror::Error)]
pub enum CannotDecrypt {
    #[error("it is encrypted. Name the file of its age identity in identity_file, or with --identity-file")]
    NoIdentity,
    #[error("it is encrypted for another age identity than the one that was given")]
    OtherIdentity,
}

impl Identities {
    pub fn is_in(text: &str) -> bool {
        text.to_uppercase().contains(SECRET_KEY_PREFIX)
    }

    pub fn read(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let read = || {
            let text = tidy_lines(&decode_text(&std::fs::read(path)?));
            let identities = age::IdentityFile::from_buffer(text.as_bytes())?.into_identities()?;
            ensure!(!identities.is_empty(), "it holds no key");
            Ok(Self(identities.into()))
        };
        read().with_context(|| format!("cannot read an age identity, as age-keygen writes it, from {}", path.display()))
    }

    pub(super) fn decrypt<R: Read>(&self, encrypted: R) -> Result<impl Read + use<R>> {
        ensure!(!self.0.is_empty(), CannotDecrypt::NoIdentity);
        let decryptor = age::Decryptor::new_buffered(ArmoredReader::new(encrypted));
        match decryptor.and_then(|decryptor| decryptor.decrypt(self.0.iter().map(|key| &**key as _))) {
            Err(age::DecryptError::NoMatchingKeys) => Err(CannotDecrypt::OtherIdentity.into()),
            plain => plain.map_err(|error| anyhow!("it cannot be decrypted: {error}")),
        }
    }
}

/// Whether a file that starts with these bytes is age's, in binary or in PEM.
pub(super) fn is_encrypted(start: &[u8]) -> bool {
    start.starts_with(b"age-encryption.org/") || start.starts_with(b"-----BEGIN AGE ENCRYPTED FILE-----")
}

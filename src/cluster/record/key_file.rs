//! The key file, in which each member's host keeps the keys of the whole cluster under `key_storage = "hosts"`.
//!
//! An apply that moves the keys back into the state cannot delete these files, because Terraform saves the state only
//! afterwards. It seals them instead, with a key that both the old state and the new one have, and no host.

use crate::cluster::config::{ClusterKeys, MemberKey, Spec};
use crate::runtime::File;
use crate::support::{json, random_bytes};
use anyhow::{Context, Result};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

/// Later releases must read it: only add fields.
#[derive(Serialize, Deserialize)]
pub struct KeyFile {
    incarnation: String,
    #[serde(flatten)]
    content: Content,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Content {
    Keys(ClusterKeys),
    /// In hex: a nonce, and then `Keys` as JSON under AES-256-GCM.
    Sealed(String),
}

impl KeyFile {
    pub const NAME: &str = "keys.json";

    pub fn path(member_key: &MemberKey) -> String {
        format!("{}/{}", member_key.key_dir(), Self::NAME)
    }

    pub fn plain(spec: &Spec, keys: ClusterKeys) -> Self {
        Self { incarnation: spec.incarnation.clone(), content: Content::Keys(keys) }
    }

    pub fn sealed(spec: &Spec, keys: &ClusterKeys) -> Result<Self> {
        let (nonce, mut bytes) = (random_bytes::<NONCE_LEN>(), json(keys).into_bytes());
        let cipher = cipher(spec).context("the state has no key with which to seal a key file")?;
        cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut bytes)?;
        Ok(Self {
            incarnation: spec.incarnation.clone(),
            content: Content::Sealed(hex::encode(nonce) + &hex::encode(bytes)),
        })
    }

    /// None if it is damaged, or another cluster's.
    pub fn parse(file: &File, incarnation: &str) -> Option<Self> {
        serde_json::from_slice(&file.content).ok().filter(|parsed: &Self| parsed.incarnation == incarnation)
    }

    pub fn file(&self) -> File {
        File::private(json(self))
    }

    pub fn is_sealed(&self) -> bool {
        matches!(self.content, Content::Sealed(_))
    }

    /// None if it is sealed, and `spec` cannot open it.
    pub fn open(self, spec: &Spec) -> Option<ClusterKeys> {
        let mut bytes = match self.content {
            Content::Keys(keys) => return Some(keys),
            Content::Sealed(text) => hex::decode(text).ok()?,
        };
        let (nonce, sealed) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let opened = cipher(spec)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), sealed).ok()?;
        serde_json::from_slice(opened).ok()
    }
}

fn cipher(spec: &Spec) -> Option<LessSafeKey> {
    let key = hex::decode(&spec.authority.sealing_key.as_ref()?.0).ok()?;
    Some(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).ok()?))
}

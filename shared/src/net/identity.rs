//! A process's own Ed25519 key.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use ring::hmac;
use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::crypto::ring::sign::any_eddsa_type;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::sign::CertifiedKey;

use crate::digest::Digest;
use crate::files::{read_if_present, write_private};

#[derive(Clone)]
pub struct Identity(pub(super) Arc<CertifiedKey>, hmac::Key);

impl Identity {
    pub fn generate() -> Result<Self> {
        Self::from_pkcs8(&new_pkcs8()?)
    }

    pub fn load_or_create(path: &Path) -> Result<Self> {
        let pkcs8 = match read_if_present(path)? {
            Some(bytes) => bytes,
            None => new_pkcs8().and_then(|bytes| write_private(path, &bytes).map(|()| bytes))?,
        };
        Self::from_pkcs8(&pkcs8).with_context(|| {
            format!(
                "the key {} is damaged; restore it, or delete it to get a new one",
                path.display()
            )
        })
    }

    fn from_pkcs8(bytes: &[u8]) -> Result<Self> {
        let private = any_eddsa_type(&PrivatePkcs8KeyDer::from(bytes))?;
        let public = private.public_key().context("the key has no public half")?.to_vec();
        let certified = CertifiedKey::new(vec![CertificateDer::from(public)], private);
        Ok(Self(Arc::new(certified), hmac::Key::new(hmac::HMAC_SHA256, bytes)))
    }

    /// A secret for another purpose, which lasts as long as this key.
    pub(super) fn derive(&self, purpose: &str) -> hmac::Tag {
        hmac::sign(&self.1, purpose.as_bytes())
    }

    pub fn key(&self) -> Digest {
        Digest::of(&self.0.cert[0])
    }
}

fn new_pkcs8() -> Result<Vec<u8>> {
    let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new());
    Ok(document.map_err(|_| anyhow!("cannot generate a key"))?.as_ref().to_vec())
}

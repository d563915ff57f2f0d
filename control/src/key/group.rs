//! What a shared key or a credential gives for one group.

use std::net::SocketAddr;
use std::sync::Arc;

use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use spinwire_dataplane::multicast::{GroupKey, GroupKeys};
use spinwire_dataplane::wire::Key;
use spinwire_dataplane::wire::group::Signature;

use super::Secret;

pub type PublicKey = [u8; 32];
pub type GroupSecrets = Vec<Arc<GroupSecret>>;

pub struct GroupSecret {
    id: u32,
    /// The group key, with which anyone can subscribe.
    pub secret: Secret,
    signing: Signing,
}

enum Signing {
    Seed(Secret),
    PublicOnly(PublicKey),
}

fn with_signing_key<T>(seed: &Secret, work: impl FnOnce(SigningKey) -> T) -> T {
    seed.with_bytes(|seed| work(seed.try_into().expect("a tag is as long as a seed")))
}

impl GroupSecret {
    pub fn of_shared_key(key: &Secret, group: SocketAddr) -> Self {
        let seed = key.derive(format!("spinwire publish {group}"));
        Self::new(key.derive(format!("spinwire subscribe {group}")), Signing::Seed(seed))
    }

    pub fn of_credential(secret: Secret, public_key: PublicKey) -> Self {
        Self::new(secret, Signing::PublicOnly(public_key))
    }

    fn new(secret: Secret, signing: Signing) -> Self {
        Self { id: u32::from_le_bytes(secret.short_tag(b"id")), secret, signing }
    }

    pub fn public_key(&self) -> PublicKey {
        match &self.signing {
            Signing::Seed(seed) => with_signing_key(seed, |key| key.verifying_key().to_bytes()),
            Signing::PublicOnly(key) => *key,
        }
    }
}

impl GroupKey for GroupSecret {
    fn id(&self) -> u32 {
        self.id
    }

    fn epoch_key(&self, epoch: u64) -> Key {
        let mut purpose = *b"epoch\0\0\0\0\0\0\0\0";
        purpose[5..].copy_from_slice(&epoch.to_le_bytes());
        Key(self.secret.short_tag(&purpose))
    }

    fn sign(&self, claim: &[u8]) -> Option<Signature> {
        let Signing::Seed(seed) = &self.signing else { return None };
        Some(with_signing_key(seed, |key| key.sign(claim).to_bytes()))
    }

    fn is_signed(&self, claim: &[u8], signature: &[u8]) -> bool {
        let key = VerifyingKey::from_bytes(&self.public_key());
        key.and_then(|key| key.verify_strict(claim, &signature.try_into()?)).is_ok()
    }
}

pub fn for_worker(secrets: &GroupSecrets) -> GroupKeys {
    secrets.iter().map(|secret| secret.clone() as _).collect()
}

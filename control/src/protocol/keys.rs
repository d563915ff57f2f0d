//! The node's keys, and how a connection by key outlives the one that it began with.
//!
//! In each heartbeat, each end proves all the keys that it has. A connection lasts while this end still
//! has one that the peer has proven.

use super::connection::Credentials;
use super::message::{Body, KeyProof, Sealed};
use crate::key::{Keyring, Secret};

/// None until they are needed.
#[derive(Default)]
pub struct Keys(pub Option<Keyring>);

impl Keys {
    /// Returns whether they have changed.
    pub fn replace(&mut self, ring: Keyring) -> bool {
        let is_new = self.0.as_ref() != Some(&ring);
        self.0 = Some(ring);
        is_new
    }

    pub fn source(&self) -> &str {
        self.0.as_ref().map_or("", Keyring::source)
    }

    /// The secrets that a connection by key may be under, best first.
    pub fn secrets(&self, initiator: bool, name: &str) -> Vec<Secret> {
        let suitable =
            |ring: &Keyring| if initiator { ring.dials(name) } else { ring.accepts(name) };
        self.0.as_ref().map(suitable).unwrap_or_default()
    }

    pub fn secrets_of(&self, credentials: &Credentials) -> Vec<Secret> {
        self.secrets(credentials.key.initiator, &credentials.name)
    }

    /// As [`Sealed::open`], with the secret that fitted. The two ends do not move to another key at the
    /// same moment, so any may.
    pub fn open(
        &self,
        sealed: &Sealed<'_>,
        credentials: &Credentials,
    ) -> Option<(Option<Body>, Secret)> {
        let others = std::iter::once_with(|| self.secrets_of(credentials));
        let others = others.take(credentials.by_key.into()).flatten();
        let mut secrets = std::iter::once(credentials.secret.clone()).chain(others);
        secrets.find_map(|secret| Some((sealed.open(&secret)?, secret)))
    }
}

pub struct KeyProofs {
    /// Ties proofs to this connection's key exchange, so that nobody in the middle can pass them on.
    binding: [u8; 32],
    pub ours: Vec<KeyProof>,
    theirs: Vec<KeyProof>,
}

impl KeyProofs {
    pub fn new(binding: [u8; 32], keys: &Keys, credentials: &mut Credentials) -> Box<Self> {
        let mut this = Box::new(Self { binding, ours: Vec::new(), theirs: Vec::new() });
        this.renew(keys, credentials);
        this
    }

    /// For keys that have changed. Returns whether there is still one to use.
    pub fn renew(&mut self, keys: &Keys, credentials: &mut Credentials) -> bool {
        let (secrets, key) = (keys.secrets_of(credentials), credentials.key);
        self.ours =
            secrets.iter().map(|it| self.proof(it, key.connection, key.initiator)).collect();
        self.choose(&secrets, credentials);
        secrets.contains(&credentials.secret)
    }

    pub fn hear(&mut self, theirs: &[KeyProof], keys: &Keys, credentials: &mut Credentials) {
        if self.theirs != theirs {
            self.theirs = theirs.into();
            self.choose(&keys.secrets_of(credentials), credentials);
        }
    }

    /// Moves to the first of `secrets` that the peer has proven.
    fn choose(&self, secrets: &[Secret], credentials: &mut Credentials) {
        let key = credentials.key;
        let is_proven =
            |it: &&Secret| self.theirs.contains(&self.proof(it, key.connection, !key.initiator));
        if let Some(secret) = secrets.iter().find(is_proven) {
            credentials.secret = secret.clone();
        }
    }

    fn proof(&self, secret: &Secret, connection: u64, by_initiator: bool) -> KeyProof {
        let (number, side) = (connection.to_le_bytes(), [by_initiator.into()]);
        secret.short_tag(&[&b"spinwire proof"[..], &number, &side, &self.binding].concat())
    }
}

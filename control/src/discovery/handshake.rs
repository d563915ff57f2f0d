//! How the two ends of a Unix socket prove their keys, at first and whenever those change.
//!
//! Each keeps the other's proofs, also under keys that it lacks, since it may be given one later.

use std::fmt::Display;

use rustix::io::Result;
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::multicast::GroupKey;

use super::socket::{Message, Nonce, Proof, Socket};
use crate::key::{GroupSecret, GroupSecrets, TAG_LEN};

pub struct Handshake {
    role: Role,
    claim: Vec<u8>,
    theirs: Option<Vec<Proof>>,
}

impl Handshake {
    /// The socket's `name` is proved too, so that one who listens at another cannot pass a proof on.
    /// The publisher's nonce comes first.
    pub fn new(role: Role, name: &str, nonces: [Nonce; 2]) -> Self {
        Self { role, claim: [name.as_bytes(), nonces.as_flattened()].concat(), theirs: None }
    }

    pub fn is_proven(&self, socket: &Socket) -> bool {
        self.theirs.is_some() && !socket.status.is_refused()
    }

    pub fn prove(&self, socket: &Socket, keys: &GroupSecrets) -> Result<()> {
        let prove = |key: &GroupSecret| match self.role {
            Role::Publisher => key.sign(&self.claim).map(Vec::from),
            Role::Subscriber => Some(key.secret.tag(&self.claim).into()),
        };
        let proofs =
            keys.iter().filter_map(|key| Some(Proof { key: key.id(), bytes: prove(key)? }));
        socket.send(&Message::Proofs(proofs.collect()), &[])
    }

    /// Says whether they are the other end's first.
    pub fn on_proofs(&mut self, socket: &Socket, keys: &GroupSecrets, proofs: Vec<Proof>) -> bool {
        let is_first = self.theirs.replace(proofs).is_none();
        self.check(socket, keys);
        is_first
    }

    pub fn on_keys(&self, socket: &Socket, keys: &GroupSecrets) {
        self.check(socket, keys);
        // A publisher signs nothing for a stranger.
        if self.is_proven(socket) || self.theirs.is_none() && self.role == Role::Subscriber {
            let _ = self.prove(socket, keys);
        }
    }

    /// Refuses the other end for good, unless one of its proofs holds.
    fn check(&self, socket: &Socket, keys: &GroupSecrets) {
        let Some(theirs) = self.theirs.as_ref().filter(|_| self.is_proven(socket)) else { return };
        let holds = |key: &GroupSecret, proof: &[u8]| match self.role {
            Role::Publisher => proof.len() == TAG_LEN && key.secret.verifies(&self.claim, proof),
            Role::Subscriber => key.is_signed(&self.claim, proof),
        };
        let proof_under = |key: &GroupSecret| theirs.iter().find(|proof| proof.key == key.id());
        if !keys.iter().any(|key| proof_under(key).is_some_and(|proof| holds(key, &proof.bytes))) {
            socket.status.set_refused();
            let _ = socket.send(&Message::Proofs(Vec::new()), &[]);
        }
    }
}

pub fn no_common_key(group: impl Display, other_end: &str, key_source: &str) -> String {
    format!(
        "in group {group}, a {other_end} on this host is ignored, as the two ends prove no key in \
         common; this end's is from {key_source}; give them the same SPINWIRE_KEY, or credentials \
         made from it"
    )
}

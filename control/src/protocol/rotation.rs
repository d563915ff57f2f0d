//! How a connection by key outlives that key.
//!
//! In each heartbeat, each end proves all the keys that it has. A connection lasts while this end still
//! has one that the peer has proven.

use spinwire_dataplane::base::Cause;

use super::connection::{Connection, Credentials, State};
use super::message::{CloseReason, KeyProof};
use super::session::Session;
use super::{Engine, Host};
use crate::key::{Keyring, Secret};

#[derive(Default)]
pub struct KeyProofs {
    /// Ties proofs to this connection's key exchange, so that nobody in the middle can pass them on.
    pub binding: [u8; 32],
    pub ours: Vec<KeyProof>,
    theirs: Vec<KeyProof>,
}

impl KeyProofs {
    fn proof(&self, secret: &Secret, connection: u64, by_initiator: bool) -> KeyProof {
        let (number, side) = (connection.to_le_bytes(), [by_initiator.into()]);
        secret.short_tag(&[&b"spinwire proof"[..], &number, &side, &self.binding].concat())
    }
}

impl<H: Host> Engine<H> {
    /// The secrets that a connection by key may be under, best first.
    pub(super) fn secrets(&self, initiator: bool, name: &str) -> Vec<Secret> {
        let suitable =
            |ring: &Keyring| if initiator { ring.dials(name) } else { ring.accepts(name) };
        self.keys.as_ref().map(suitable).unwrap_or_default()
    }

    pub(super) fn secrets_of(&self, credentials: &Credentials) -> Vec<Secret> {
        self.secrets(credentials.key.initiator, &credentials.name)
    }

    /// Takes up the node's keys. Returns whether they have changed.
    pub fn set_keys(&mut self, keys: Keyring) -> bool {
        if self.keys.as_ref() == Some(&keys) {
            return false;
        }
        // Their initiators repeat them.
        self.pending_proposals.retain(|_, pending| !pending.credentials.by_key);
        self.keys = Some(keys);
        for key in self.connections.made_by_key() {
            let Some((mut connection, mut state)) = self.connections.take(key) else { continue };
            let secrets = self.secrets_of(&connection.credentials);
            let has_key = match &mut state {
                State::Session(session) => {
                    connection.timer = self.now();
                    self.prove_keys(&connection, session);
                    self.choose_key(&mut connection, session)
                }
                State::Attempt(attempt) if attempt.answered => {
                    secrets.contains(&connection.credentials.secret)
                }
                State::Attempt(_) | State::Closing(_) => true,
            };
            if has_key {
                self.connections.keep(connection, state);
                continue;
            }
            let text = format!(
                "has none of the keys that {} holds now; give it the new key, and connect again",
                self.key_source()
            );
            self.end(&connection, Cause::Refused, &text, None);
            self.await_release(connection, CloseReason::KeyDropped);
        }
        true
    }

    pub(super) fn key_source(&self) -> &str {
        self.keys.as_ref().map_or("", Keyring::source)
    }

    pub(super) fn prove_keys(&self, connection: &Connection, session: &mut Session) {
        let (Some(proofs), key) = (&mut session.key_proofs, connection.credentials.key) else {
            return;
        };
        let secrets = self.secrets_of(&connection.credentials);
        proofs.ours =
            secrets.iter().map(|it| proofs.proof(it, key.connection, key.initiator)).collect();
    }

    pub(super) fn hear_proofs(
        &mut self,
        connection: &mut Connection,
        session: &mut Session,
        theirs: &[KeyProof],
    ) {
        if let Some(proofs) = session.key_proofs.as_mut().filter(|it| it.theirs != theirs) {
            proofs.theirs = theirs.into();
            self.choose_key(connection, session);
        }
    }

    /// Moves to our first key that the peer has proven. Returns whether there is still a key to use.
    fn choose_key(&mut self, connection: &mut Connection, session: &Session) -> bool {
        let (credentials, Some(proofs)) = (&mut connection.credentials, &session.key_proofs) else {
            return true;
        };
        let (secrets, key) = (self.secrets_of(credentials), credentials.key);
        let is_proven = |it: &&Secret| {
            proofs.theirs.contains(&proofs.proof(it, key.connection, !key.initiator))
        };
        if let Some(secret) = secrets.iter().find(is_proven).filter(|&it| *it != credentials.secret)
        {
            credentials.secret = secret.clone();
        }
        secrets.contains(&credentials.secret)
    }
}

//! The keys that let an end into a group. `docs/multicast-protocol.md` tells how they are made.

use std::sync::Arc;

use crate::wire::Key;
use crate::wire::group::Signature;

/// What one shared key or credential gives for one group. The secrets stay with the control side.
pub trait GroupKey: Send + Sync {
    /// What datagrams call it by. It is no secret.
    fn id(&self) -> u32;

    /// The key for all that a publisher and its subscribers exchange, apart from data.
    fn epoch_key(&self, epoch: u64) -> Key;

    /// Only a shared key can sign.
    fn sign(&self, claim: &[u8]) -> Option<Signature>;

    fn is_signed(&self, claim: &[u8], signature: &[u8]) -> bool;
}

pub type GroupKeys = Vec<Arc<dyn GroupKey>>;

/// A key that seals datagrams, and the id that their headers give for it.
#[derive(Clone, Copy)]
pub struct SealingKey {
    pub id: u32,
    pub key: Key,
}

impl SealingKey {
    pub fn of_epoch(group_key: &dyn GroupKey, epoch: u64) -> Self {
        Self { id: group_key.id(), key: group_key.epoch_key(epoch) }
    }
}

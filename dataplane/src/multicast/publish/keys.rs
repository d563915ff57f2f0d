//! A publisher's keys: those that let subscribers in, and the stream key, which beacons give to them.

use std::sync::Arc;

use crate::base::{MILLISECOND, NEVER, Nanos};
use crate::multicast::keys::SealingKey;
use crate::multicast::{GroupControl, GroupKey, GroupKeys};
use crate::wire::Key;
use crate::wire::group::write_key_list;

const STREAM_KEY_LIFETIME: Nanos = 60_000 * MILLISECOND;

pub struct KeyEntry {
    pub group_key: Arc<dyn GroupKey>,
    pub epoch_key: SealingKey,
    /// Once it has been dropped: until when its holders are told so.
    forget_at: Nanos,
}

impl KeyEntry {
    pub fn is_accepted(&self) -> bool {
        self.forget_at == NEVER
    }
}

pub struct Keys {
    /// Those that are accepted come first.
    pub entries: Vec<KeyEntry>,
    /// Their ids, as a beacon has them.
    pub list: Vec<u8>,
    pub stream: SealingKey,
    pub renew_at: Nanos,
    epoch: u64,
    seed: Key,
}

impl Keys {
    /// It has no key until it has been [set](Self::set) and [renewed](Self::renew).
    pub fn new(epoch: u64, seed: Key) -> Self {
        let stream = SealingKey { id: 0, key: seed.derive(1) };
        Self { entries: Vec::new(), list: Vec::new(), stream, renew_at: 0, epoch, seed }
    }

    pub fn find(&self, id: u32) -> Option<&KeyEntry> {
        self.entries.iter().find(|entry| entry.epoch_key.id == id)
    }

    pub fn accepts(&self, id: u32) -> bool {
        self.find(id).is_some_and(KeyEntry::is_accepted)
    }

    /// If a key is dropped, the stream key is due for renewal, since its holders know that.
    pub fn set(&mut self, keys: GroupKeys, forget_at: Nanos, control: &dyn GroupControl) {
        let accept = |group_key: Arc<dyn GroupKey>| {
            let epoch_key = SealingKey::of_epoch(&*group_key, self.epoch);
            control.log_key(self.epoch, epoch_key.key);
            KeyEntry { group_key, epoch_key, forget_at: NEVER }
        };
        let accepted: Vec<_> = keys.into_iter().map(accept).collect();
        self.list = write_key_list(accepted.iter().map(|entry| entry.epoch_key.id));
        for mut entry in std::mem::replace(&mut self.entries, accepted) {
            if self.find(entry.epoch_key.id).is_none() {
                if entry.is_accepted() {
                    (entry.forget_at, self.renew_at) = (forget_at, 0);
                }
                self.entries.push(entry);
            }
        }
    }

    pub fn renew(&mut self, now: Nanos, control: &dyn GroupControl) {
        let id = self.stream.id + 1;
        self.stream = SealingKey { id, key: self.seed.derive(id) };
        self.renew_at = now + STREAM_KEY_LIFETIME;
        control.log_key(self.epoch, self.stream.key);
    }

    pub fn forget_dropped(&mut self, now: Nanos) {
        self.entries.retain(|entry| now < entry.forget_at);
    }
}

//! Signs of life on the network from an end whose worker is inside a handler or a batch.
//!
//! Rescue cannot enter the worker then, nor use its ports. So each end keeps a list of whom to tell,
//! and the control thread does that through transmitters of its own.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use zerocopy::IntoBytes;

use super::Resources;
use super::keys::SealingKey;
use crate::base::{Clock, MILLISECOND, MemoryOptions, Nanos, Pool};
use crate::link::group::Membership;
use crate::link::{Destination, Transmitter};
use crate::wire::TAG;
use crate::wire::group::{FAR, HEADER, Header, Keepalive, Kind, seal};

/// How many are sent in the shortest timeout.
const PER_TIMEOUT: Nanos = 8;
/// A transmitter may keep some buffers while it is idle, and a publisher may have many to tell.
const BUFFERS: usize = 32;
/// How often an end lists its targets anew, when nobody has joined.
const RELIST_EVERY: Nanos = 50 * MILLISECOND;

pub struct Target {
    pub epoch: u64,
    pub key: SealingKey,
    pub feed: usize,
    pub to: Destination,
}

struct End {
    /// A subscriber's identity, or zero.
    subscriber: u64,
    clock: Clock,
    born_at: Nanos,
    /// Random. With the age it makes each nonce.
    nonce: u128,
    feeds: Vec<Arc<dyn Membership>>,
    targets: Vec<Target>,
    timeout: Nanos,
    /// When the last was sent, or the worker was first found occupied.
    sent_at: Option<Nanos>,
    /// One for each feed, and then the pool that they have registered.
    spare: Option<(Vec<Option<Transmitter>>, Pool)>,
}

impl End {
    fn send_if_due(&mut self) {
        let now = self.clock.now();
        let due = self.sent_at.get_or_insert(now).saturating_add(self.timeout / PER_TIMEOUT);
        if now < due || self.targets.is_empty() {
            return;
        }
        self.sent_at = Some(now);
        let open = || {
            let pool = Pool::new(BUFFERS * self.feeds.len(), MemoryOptions::default()).ok()?;
            Some((self.feeds.iter().map(|feed| feed.spare_transmitter(&pool)).collect(), pool))
        };
        self.spare = self.spare.take().or_else(open);
        let Some((transmitters, pool)) = &mut self.spare else { return };
        let age = now - self.born_at;
        let body = Keepalive { subscriber: self.subscriber.into(), age: age.into() };
        // Targets with one key share the nonce, and get the very same datagram.
        let number = 2 * FAR + (self.nonce as u64).wrapping_add(age) % (2 * FAR);
        let salt = (self.nonce >> 64) as u32;
        for Target { epoch, key, feed, to } in &self.targets {
            let Some(transmitter) = &mut transmitters[*feed] else { continue };
            transmitter.reap_now(pool);
            let Some(packet) = pool.take() else { continue };
            let header = Header::new(Kind::KEEPALIVE, *epoch, 0);
            let header =
                Header { number: number.into(), salt: salt.into(), key: key.id.into(), ..header };
            let len = HEADER + size_of::<Keepalive>() + TAG;
            let bytes = &mut pool.bytes_mut(packet)[..len];
            bytes[..HEADER].copy_from_slice(header.as_bytes());
            bytes[HEADER..len - TAG].copy_from_slice(body.as_bytes());
            seal(&key.key, bytes);
            transmitter.send(to, packet, len, pool);
            pool.release(packet);
        }
    }
}

/// A publisher's or a subscriber's list of targets.
pub struct Targets {
    end: Arc<Mutex<End>>,
    relist_at: Nanos,
}

impl Targets {
    pub fn new<T>(with: &Resources<T>, subscriber: u64, born_at: Nanos) -> Self {
        let end = End {
            subscriber,
            clock: with.clock.clone(),
            born_at,
            // Its other nonces and its stream keys are derived from 0 on.
            nonce: u128::from_le_bytes(with.seed.derive(u32::MAX).0),
            feeds: with.feeds.iter().map(|feed| feed.membership.clone()).collect(),
            targets: Vec::new(),
            timeout: with.timeout,
            sent_at: None,
            spare: None,
        };
        Self { end: Arc::new(Mutex::new(end)), relist_at: 0 }
    }

    /// Has `list` fill the list anew and give the shortest timeout, if that is due or it `has_changed`.
    #[inline]
    pub fn relist(
        &mut self,
        now: Nanos,
        has_changed: bool,
        list: impl FnOnce(&mut Vec<Target>) -> Nanos,
    ) {
        if has_changed {
            self.relist_at = 0;
        }
        if now >= self.relist_at
            && let Ok(mut end) = self.end.try_lock()
        {
            end.targets.clear();
            (end.timeout, self.relist_at) = (list(&mut end.targets), now + RELIST_EVERY);
        }
    }
}

/// The ends of one worker, as its rescuer sees them.
#[derive(Clone, Default)]
pub struct Keepalives {
    ends: Arc<Mutex<Vec<Weak<Mutex<End>>>>>,
    is_occupied: bool,
}

impl Keepalives {
    fn ends(&self) -> MutexGuard<'_, Vec<Weak<Mutex<End>>>> {
        self.ends.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, targets: &Targets) {
        let mut ends = self.ends();
        if ends.len() == ends.capacity() {
            ends.retain(|end| end.strong_count() > 0);
        }
        ends.push(Arc::downgrade(&targets.end));
    }

    /// For each look at the worker.
    pub fn tend(&mut self, is_occupied: bool) {
        if !std::mem::replace(&mut self.is_occupied, is_occupied) && !is_occupied {
            return;
        }
        for end in self.ends().iter().filter_map(Weak::upgrade) {
            match end.lock() {
                Ok(mut end) if is_occupied => end.send_if_due(),
                Ok(mut end) => (end.sent_at, end.spare) = (None, None),
                Err(_) => {}
            }
        }
    }
}

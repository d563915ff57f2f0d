//! An endpoint as a target: the domain's registered memory as its worker has it, and what peers have
//! done to that.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, mpsc};

use spinwire::{Notification, Region, RegionKey, Remote, Rights, Served, Worker};

use crate::attributes::{DATA_SIZE, TARGET};
use crate::buffer::UserBuffer;
use crate::counter::Counter;
use crate::errno::Result;
use crate::queue::Entry;
use crate::sys::*;

/// The one channel of active messages that we use.
const NOTIFICATIONS: u8 = 0;
/// In a notification's immediate data, above the program's bits.
const IS_ATOMIC: u64 = 1 << (8 * DATA_SIZE);

/// Has an access of `kind` at `place` make an entry with `data` at its target.
pub fn with_data(place: Remote, kind: u64, data: u64) -> Remote {
    let is_atomic = if kind & FI_ATOMIC == 0 { 0 } else { IS_ATOMIC };
    place.notify(NOTIFICATIONS, data & (IS_ATOMIC - 1) | is_atomic)
}

/// Memory that the program has opened to peers.
pub struct Registration {
    pub memory: UserBuffer,
    pub access: u64,
    /// Of remote writes.
    pub counter: Option<Arc<Counter>>,
}

struct Exposed {
    region: Region,
    /// What the counters have been given so far.
    counted: Served,
    counter: Option<Arc<Counter>>,
}

pub struct Regions {
    by_key: HashMap<u64, Exposed>,
    /// Those of `FI_REMOTE_READ` and `FI_REMOTE_WRITE` that the endpoint allows.
    access: u64,
    pub reads: Option<Arc<Counter>>,
    pub writes: Option<Arc<Counter>>,
    /// How many regions have a counter of their own.
    own_counters: usize,
    notifications: mpsc::Receiver<Notification>,
}

impl Regions {
    pub fn new(worker: &mut Worker, caps: u64) -> Self {
        let (heard, notifications) = mpsc::channel();
        worker.on_message(NOTIFICATIONS, move |_, message| {
            Notification::of(message.data()).map(|it| heard.send(it));
        });
        let (by_key, reads, writes, own_counters) = Default::default();
        Self { by_key, access: caps & TARGET, reads, writes, own_counters, notifications }
    }

    pub fn expose(&mut self, worker: &mut Worker, key: u64, what: &Registration) -> Result<()> {
        let rights = match what.access & self.access {
            0 => return Ok(()),
            FI_REMOTE_READ => Rights::READ,
            FI_REMOTE_WRITE => Rights::WRITE | Rights::ATOMIC,
            _ => Rights::ALL,
        };
        let mut region = worker.register(what.memory.alias().into_buffer())?;
        worker.grant_as(&mut region, rights, RegionKey::from_bits(key))?;
        self.by_key.insert(key, Exposed { region, counted: Served::default(), counter: None });
        what.counter.iter().for_each(|counter| self.bind(key, counter));
        Ok(())
    }

    pub fn bind(&mut self, key: u64, counter: &Arc<Counter>) {
        if let Some(exposed) = self.by_key.get_mut(&key) {
            exposed.count(&self.reads, &self.writes);
            exposed.counter = Some(counter.clone());
            self.own_counters += 1;
        }
    }

    /// Nothing touches the memory afterwards.
    pub fn withdraw(&mut self, worker: &mut Worker, key: u64) {
        if let Some(mut exposed) = self.by_key.remove(&key) {
            exposed.count(&self.reads, &self.writes);
            self.own_counters -= usize::from(exposed.counter.is_some());
            // A worker that is unusable serves nobody.
            let _ = worker.deregister(exposed.region);
        }
    }

    pub fn counts_on(&self, counter: &Arc<Counter>) -> bool {
        let regions = self.by_key.values().take_while(|_| self.own_counters > 0);
        let bound = [&self.reads, &self.writes].into_iter().chain(regions.map(|it| &it.counter));
        bound.flatten().any(|bound| Arc::ptr_eq(bound, counter))
    }

    /// Brings the counters up to date.
    pub fn count(&mut self) {
        if self.reads.is_some() || self.writes.is_some() || self.own_counters > 0 {
            self.by_key.values_mut().for_each(|exposed| exposed.count(&self.reads, &self.writes));
        }
    }

    /// The entry for the next access that came with data.
    pub fn next_notification(&mut self) -> Option<Entry> {
        if self.access == 0 {
            return None;
        }
        let Notification { immediate, len, .. } = self.notifications.try_recv().ok()?;
        let kind = if immediate & IS_ATOMIC == 0 { FI_RMA } else { FI_ATOMIC };
        let (flags, data) =
            (kind | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, immediate & (IS_ATOMIC - 1));
        Some(Entry { flags, len: len as usize, data, ..Entry::default() })
    }
}

impl Exposed {
    fn count(&mut self, reads: &Option<Arc<Counter>>, writes: &Option<Arc<Counter>>) {
        let served = self.region.served();
        let before = std::mem::replace(&mut self.counted, served);
        let (read, written) = (served.reads - before.reads, served.writes - before.writes);
        for (counter, more) in [(reads, read), (writes, written), (&self.counter, written)] {
            if let (Some(counter), 1..) = (counter, more) {
                counter.successes.fetch_add(more, Release);
            }
        }
    }
}

//! A worker: what it is, and how it is driven. The other files hold its calls by topic.

mod active;
mod descriptor;
mod groups;
mod peers;
mod rma;
mod shared;
mod tagged;

use std::sync::Arc;
use std::time::{Duration, Instant};

use spinwire_control::WorkerLink;
use spinwire_control::settings::Values;
use spinwire_dataplane::base::new_failure;
use spinwire_dataplane::link::shm::Doorbell;
use spinwire_dataplane::worker::handoff::{byte_handoff, handoff};
use spinwire_dataplane::worker::{Core, Driver, IdlePolicy, Idler, Waker, give_way};

use crate::alarm::Alarm;
use crate::cores::Placement;
use crate::ring::ring;
use crate::topology::Topology;
use crate::{
    Address, Cause, Completion, Counters, Error, Event, Failure, Idle, Interrupter, Message,
    Operation, Rejected, RingReader, RingWriter, SendError, Sender, SetupError,
};

/// Polls between two looks at the clock in a blocking call.
const POLLS_PER_LOOK: u32 = 64;

/// One endpoint, with its own queues, buffers and peers. One thread at a time drives it.
///
/// Messages arrive, and handlers run, only inside [`poll`](Self::poll) and the calls that wait. If
/// the owner stops polling, the node's control thread still repairs and acknowledges for it.
///
/// Dropping a worker delivers all that it has accepted, and closes every connection. Peers take the
/// bytes whether or not their programs have asked for them, so that is normally prompt; one that has
/// no room, or has yet to answer a put or an atomic, is waited for as long as it lives. [`abort`](Self::abort) gives up on a peer, and a panic on
/// all. [`finish`](Self::finish) also says whether that went well. The process's exit does the same
/// for a worker that is never dropped.
pub struct Worker {
    // Dropped before the link, which passes on its last words.
    driver: Driver,
    idler: Idler,
    alarm: Arc<Alarm>,
    interrupter: Interrupter,
    waker: Option<Waker>,
    placement: Option<Placement>,
    link: WorkerLink,
    /// Room for what a blocking call fetches.
    spare: Vec<u8>,
    /// An interrupt has ended `finish`, so the drop does not wait either.
    has_given_up: bool,
}

impl Worker {
    pub(crate) fn new(node: &spinwire_control::Node) -> Result<Self, Error> {
        Topology::of(node).near_device(|| Self::attach(node))
    }

    fn attach(node: &spinwire_control::Node) -> Result<Self, Error> {
        let (parts, link) = node.attach()?;
        let (driver, rescue) =
            Driver::new(parts).map_err(|error| SetupError::Memory(error.to_string()))?;
        link.set_rescue(rescue);
        let policy = match Values::of(node.settings()).idle {
            Idle::Yield => IdlePolicy::Yield,
            Idle::Park => IdlePolicy::Park,
            _ => IdlePolicy::Spin,
        };
        let alarm = Arc::new(Alarm::new(driver.doorbell().clone(), policy == IdlePolicy::Park));
        Ok(Self {
            driver,
            idler: Idler::new(policy),
            interrupter: Interrupter::new(alarm.clone()),
            alarm,
            waker: None,
            placement: None,
            link,
            spare: Vec::new(),
            has_given_up: false,
        })
    }

    /// What another worker needs to reach this one. It holds a secret: whoever has it may send here.
    pub fn address(&self) -> Address {
        self.link.address()
    }

    /// Does a bounded amount of work, handlers included, and returns how much. It never blocks.
    ///
    /// # Panics
    ///
    /// Once, if the control thread panicked while it drove the worker, which is then unusable.
    #[inline]
    pub fn poll(&mut self) -> usize {
        self.driver.poll().unwrap_or_else(|| self.poll_unusable())
    }

    /// As [`poll`](Self::poll), but a worker that is [unusable](SendError::Unusable) gives an error.
    #[inline]
    pub fn try_poll(&mut self) -> Result<usize, SendError> {
        self.driver.poll().ok_or(SendError::Unusable)
    }

    #[cold]
    fn poll_unusable(&mut self) -> usize {
        assert!(
            !self.driver.take_rescue_panic(),
            "a rescue of this worker panicked; make a new node"
        );
        0
    }

    /// As [`try_poll`](Self::try_poll), and `sink` gets every completion that has not been collected, oldest
    /// first. With a [word](crate::Buffer::user_data) on each buffer, the caller needs no table of its
    /// operations.
    #[inline(always)]
    pub fn poll_completions(&mut self, sink: impl FnMut(Completion)) -> Result<usize, SendError> {
        self.driver.poll_completions(sink).ok_or(SendError::Unusable)
    }

    /// As [`poll`](Self::poll), and `handler` takes the messages of channels that have no handler.
    ///
    /// It may borrow from the caller, and is compiled into the loop, so this is the fastest way.
    #[inline(always)]
    pub fn poll_with(&mut self, handler: impl FnMut(&mut Sender<'_>, Message<'_>)) -> usize {
        self.driver.poll_with(handler).unwrap_or_else(|| self.poll_unusable())
    }

    /// Applies the `idle` setting. Call it in a polling loop, with the work that the turn did.
    #[inline(always)]
    pub fn idle(&mut self, work: usize) {
        self.idler.idle(work, &mut self.driver, None);
    }

    /// The oldest event that polls have left. It does not poll.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.driver.core(Core::next_event).flatten()
    }

    /// Polls until there is an event.
    pub fn wait_event(&mut self, timeout: Duration) -> Result<Event, Error> {
        let event = self.wait_for(timeout, Core::next_event)?;
        event.ok_or_else(|| Error::TimedOut(format!("there was no event within {timeout:?}")))
    }

    /// A handle by which a signal handler or another thread ends this worker's waits.
    pub fn interrupter(&self) -> Interrupter {
        self.interrupter.clone()
    }

    /// Takes an interrupt that is pending, as a wait would, and then gives [`Error::Interrupted`].
    #[inline]
    pub fn check_interrupt(&mut self) -> Result<(), Error> {
        if self.interrupter.take() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Pins the calling thread to `core`, or to the allowed core that polling threads use least, and keeps
    /// the control thread off it. Returns the core. A [`Poller`](crate::Poller) does this itself.
    pub fn pin(&mut self, core: Option<usize>) -> Result<usize, Error> {
        self.unpin();
        let placement = Placement::choose(self.link.node(), core)?;
        placement.pin_this_thread()?;
        Ok(self.placement.insert(placement).core())
    }

    pub(crate) fn unpin(&mut self) {
        self.placement = None;
    }

    /// A ring of `capacity` items from other threads to this worker's. A new item wakes it if it sleeps.
    ///
    /// All of it is allocated at once, and a capacity of 0 counts as 1.
    pub fn ring_in<T>(&self, capacity: usize) -> (RingWriter<T>, RingReader<T>) {
        ring(handoff(capacity.max(1)), Some(self.alarm.clone()))
    }

    /// As [`ring_in`](Self::ring_in), from this worker's thread to another. A new item wakes nobody.
    pub fn ring_out<T>(&self, capacity: usize) -> (RingWriter<T>, RingReader<T>) {
        ring(handoff(capacity.max(1)), None)
    }

    /// As [`ring_in`](Self::ring_in), for items of `item_len` bytes that are written and read in place.
    pub fn byte_ring_in(
        &self,
        capacity: usize,
        item_len: usize,
    ) -> (RingWriter<[u8]>, RingReader<[u8]>) {
        ring(byte_handoff(capacity.max(1), item_len), Some(self.alarm.clone()))
    }

    /// As [`byte_ring_in`](Self::byte_ring_in), from this worker's thread to another.
    pub fn byte_ring_out(
        &self,
        capacity: usize,
        item_len: usize,
    ) -> (RingWriter<[u8]>, RingReader<[u8]>) {
        ring(byte_handoff(capacity.max(1), item_len), None)
    }

    pub(crate) fn doorbell(&self) -> Doorbell {
        self.driver.doorbell().clone()
    }

    /// The worker's counters and its node's, as they stand.
    pub fn counters(&mut self) -> Counters {
        Counters::sum(self.driver.counters().iter().chain([self.link.node().counters()]))
    }

    /// As dropping the worker, and says whether all that it accepted was delivered.
    ///
    /// The error is the first loss of which the program has not collected the event: a peer or a
    /// subscriber failed or left, and may lack messages. So is an access that was denied or lost, if no
    /// flush has reported it. Peers that were aborted do not count.
    ///
    /// An [interrupt](Self::interrupter) gives up on the peers and subscribers that are still waited for.
    pub fn finish(mut self) -> Result<(), Error> {
        self.wind_up(Interrupter::take);
        if self.has_given_up {
            return Err(Error::Interrupted);
        }
        let loss = |core: &mut Core| {
            let message =
                std::iter::from_fn(|| core.next_event()).find_map(loss_in).map(Error::from);
            let mut accesses =
                std::iter::from_fn(|| core.cx.unreported.pop()).filter_map(rma::error_in);
            message.or_else(|| {
                accesses.find(|it| !matches!(it, Error::Failed(it) if it.cause() == Cause::Aborted))
            })
        };
        self.driver.core(loss).ok_or(SendError::Unusable)?.map_or(Ok(()), Err)
    }

    /// Delivers what was accepted, unless `should_give_up` says so when there is nothing to do but wait.
    fn wind_up(&mut self, should_give_up: impl Fn(&Interrupter) -> bool) {
        self.link.announce_leaving();
        let mut idle_since = Instant::now();
        while let Some(work) = self.driver.wind_up() {
            match work {
                0 if should_give_up(&self.interrupter) => return self.has_given_up = true,
                0 => give_way(idle_since.elapsed()),
                _ => idle_since = Instant::now(),
            }
        }
    }

    /// Polls until `check`, which waits on another process, gives something.
    pub(crate) fn wait_until<T>(
        &mut self,
        timeout: Duration,
        mut check: impl FnMut() -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let mut turns = (0..POLLS_PER_LOOK).cycle();
        let start = Instant::now();
        self.idler.reset();
        loop {
            if turns.next() == Some(0) || self.idler.is_giving_way() {
                self.check_interrupt()?;
                match check() {
                    None if start.elapsed() < timeout => std::thread::yield_now(),
                    found => return Ok(found),
                }
            }
            let work = self.driver.poll().ok_or(SendError::Unusable)?;
            self.idler.idle(work, &mut self.driver, start.checked_add(timeout));
        }
    }

    /// Polls until `check` gives something, or for `timeout`. A pending interrupt comes first, or a loop
    /// of waits that all succeed at once would never see it.
    #[inline]
    fn wait_for<T>(
        &mut self,
        timeout: Duration,
        check: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        self.check_interrupt()?;
        self.keep_waiting(timeout, check)
    }

    /// As [`Self::wait_for`], in a call that has started something: an outcome goes before an interrupt.
    #[inline]
    fn keep_waiting<T>(
        &mut self,
        timeout: Duration,
        mut check: impl FnMut(&mut Core) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        // The clock is first read when the wait has lasted a while, so a short one never pays for it.
        let mut deadline = None;
        self.idler.reset();
        for polls in (0..POLLS_PER_LOOK).cycle() {
            if let Some(found) = self.driver.core(&mut check).ok_or(SendError::Unusable)? {
                return Ok(Some(found));
            }
            if polls == POLLS_PER_LOOK - 1 || deadline.is_some() && self.idler.is_giving_way() {
                self.check_interrupt()?;
                let now = Instant::now();
                if deadline
                    .get_or_insert_with(|| now.checked_add(timeout))
                    .is_some_and(|deadline| now >= deadline)
                {
                    break;
                }
            }
            let work = self.poll();
            self.idler.idle(work, &mut self.driver, deadline.flatten());
        }
        Ok(None)
    }

    /// Polls through back-pressure until `post` accepts `buffer`. Also returns the time that is left.
    fn post_patiently(
        &mut self,
        buffer: Vec<u8>,
        timeout: Duration,
        mut post: impl FnMut(&mut Core, Vec<u8>) -> Result<Operation, Rejected>,
    ) -> Result<(Operation, Duration), Error> {
        self.check_interrupt()?;
        let is_busy = |posted: &_| matches!(posted, Err(Rejected { error: SendError::Busy, .. }));
        let (mut posted, mut left) =
            (self.driver.core(|core| post(core, buffer)).ok_or(SendError::Unusable)?, timeout);
        if is_busy(&posted) {
            let start = Instant::now();
            self.keep_waiting(timeout, |core| {
                let buffer = std::mem::take(&mut posted.as_mut().err()?.buffer);
                posted = post(core, buffer);
                (!is_busy(&posted)).then_some(())
            })?;
            left = timeout.saturating_sub(start.elapsed());
        }
        match posted {
            Ok(operation) => Ok((operation, left)),
            Err(rejected @ Rejected { error: SendError::Busy, .. }) => {
                Err(Error::NotSent(rejected))
            }
            Err(rejected) => Err(rejected.into()),
        }
    }

    /// Calls `turn` until it gives something, whatever the idle policy giving way to the threads
    /// that a setup depends on.
    fn wait_politely<T>(
        &mut self,
        mut turn: impl FnMut(&mut Driver) -> Option<Option<T>>,
    ) -> Result<T, Error> {
        let start = Instant::now();
        loop {
            match turn(&mut self.driver).ok_or(SendError::Unusable)? {
                Some(outcome) => return Ok(outcome),
                None => self.check_interrupt()?,
            }
            give_way(start.elapsed());
        }
    }
}

fn loss_in(event: Event) -> Option<Failure> {
    let (first, last, failure) = match event {
        Event::Down { failure, handled, sent, .. } => (handled + 1, sent, failure),
        Event::Unsubscribed { subscriber, failure, .. } if failure.cause() != Cause::Closed => {
            (subscriber.next, subscriber.next + subscriber.lag - 1, failure)
        }
        _ => return None,
    };
    let text = || format!("messages {first} to {last} may be lost: {failure}");
    (first <= last && failure.cause() != Cause::Aborted)
        .then(|| new_failure(failure.cause(), text()))
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !std::thread::panicking() && !self.has_given_up {
            // It could not tell of the loss, so it heeds no interrupt.
            self.wind_up(|_| false);
        }
        if self.driver.is_forked() {
            // Their locks may be held by a thread that is not in this process.
            std::mem::forget((self.placement.take(), self.waker.take()));
        }
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Worker").field("address", &self.address()).finish_non_exhaustive()
    }
}

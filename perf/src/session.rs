//! One end's worker and its connection to the other end.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use spinwire::{
    Address, Completion, Event, LinkKind, Message, Node, Operation, Outcome, Peer, Region,
    RegionKey, Selector, SendError, Sender, Settings, SharedPool, Worker,
};

use crate::wait::SPINS;
use crate::workloads::{Fan, Rank};

/// Orders and their answers are tagged messages in context 0, where no workload sends.
const ORDERS: u64 = 0;
const LONGEST_ORDER: usize = 512;
const LONGEST_DESCRIPTION: usize = 64 << 10;
const POLLS_BETWEEN_EVENTS: u32 = 64;

pub struct Session {
    pub worker: Worker,
    pub peer: Peer,
    /// Buffers of the current size that no operation holds.
    pub buffers: Vec<Vec<u8>>,
    /// Whether messages are being left to pile up, so that a cap on them would never clear.
    pub is_gathering: bool,
    /// Whether the two ends have to take turns on one core.
    pub is_crowded: bool,
    /// This end's part of a group, kept from round to round.
    pub ranks: Vec<Rank>,
    /// The same of a fanout, and the group that the leader was given for it.
    pub fan: Option<Fan>,
    pub group: Option<spinwire::Group>,
    /// The region that the other end accesses, and our pool with the size of its buffers.
    pub region: Option<(Region, RegionKey)>,
    pub pool: Option<(usize, SharedPool)>,
    /// Stands in for the worker while a poller has it.
    pub spare: Option<Worker>,
    pub node: Node,
    /// Polls in a row that found nothing.
    empty_polls: u32,
    idle_peer: Option<(Peer, Worker)>,
}

impl Session {
    pub fn new(node: Node, worker: Worker, peer: Peer, is_crowded: bool) -> Self {
        Self {
            worker,
            peer,
            buffers: Vec::new(),
            is_gathering: false,
            is_crowded,
            ranks: Vec::new(),
            fan: None,
            group: None,
            region: None,
            pool: None,
            spare: None,
            node,
            empty_polls: 0,
            idle_peer: None,
        }
    }

    /// Tells the other end where `ours` are, and hears of `count` workers of its own.
    pub fn swap_addresses(&mut self, ours: &[Worker], count: usize) -> Result<Vec<Address>> {
        ours.iter().try_for_each(|worker| self.tell(&worker.address().to_bytes().to_vec()))?;
        (0..count).map(|_| Ok(Address::from_bytes(&self.hear::<Vec<u8>>()?)?)).collect()
    }

    /// Connects a second node of this process by UDP, and leaves it silent.
    pub fn add_idle_peer(&mut self, settings: &Settings) -> Result<()> {
        let idle = Node::start(settings.clone().link(LinkKind::Udp))?.worker()?;
        let peer = self.worker.connect(&idle.address());
        self.idle_peer = Some((peer.context("--idle-peer needs the link auto or udp")?, idle));
        Ok(())
    }

    /// Polls once, and fails if the benchmark cannot go on.
    #[inline(always)]
    pub fn poll_with(&mut self, handler: impl FnMut(&mut Sender<'_>, Message<'_>)) -> Result<()> {
        let work = self.worker.poll_with(handler);
        self.worker.idle(work);
        self.after_turn(work)
    }

    /// Ends a turn of a loop that must not sleep, whatever the idle policy.
    #[inline(always)]
    pub fn stay_awake(&mut self, work: usize) -> Result<()> {
        if self.is_crowded && work == 0 {
            std::thread::yield_now();
        }
        self.after_turn(work)
    }

    /// Events wait for a lull, by when the caller has seen a peer's last message. Like a floor, this
    /// gives up its core only after a long one, or the system call would be in the tail.
    #[inline(always)]
    fn after_turn(&mut self, work: usize) -> Result<()> {
        self.empty_polls = if work == 0 { self.empty_polls.wrapping_add(1) } else { 0 };
        if self.empty_polls % POLLS_BETWEEN_EVENTS == POLLS_BETWEEN_EVENTS - 1 {
            self.attend()?;
        }
        Ok(())
    }

    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        self.poll_with(|_, message| message.put_back())
    }

    #[cold]
    fn attend(&mut self) -> Result<()> {
        while let Some(event) = self.worker.next_event() {
            let is_ours = |peer| {
                peer == self.peer || self.idle_peer.as_ref().is_some_and(|idle| idle.0 == peer)
            };
            match event {
                Event::Down { peer, failure, .. } if is_ours(peer) => return Err(failure.into()),
                Event::Up { peer, .. } if !is_ours(peer) => self.worker.abort(peer),
                Event::UnexpectedFull { setting, .. } if self.is_gathering => {
                    bail!("the waiting messages exceed {setting}; raise that, or lower --depth")
                }
                _ => {}
            }
        }
        if self.empty_polls % SPINS == SPINS - 1 {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Polls after back-pressure, and fails on any other error.
    #[inline(never)]
    pub fn make_room(&mut self, error: SendError) -> Result<()> {
        if error == SendError::Busy { self.poll() } else { Err(error.into()) }
    }

    /// Polls until `operation` has succeeded.
    #[inline(always)]
    pub fn finish(&mut self, operation: Operation) -> Result<Completion> {
        loop {
            match self.worker.completion_of(operation) {
                None => self.poll()?,
                Some(completion) => return succeeded(completion),
            }
        }
    }

    /// The same for whichever operation ends first.
    #[inline(always)]
    pub fn finish_next(&mut self) -> Result<Completion> {
        loop {
            match self.worker.next_completion() {
                None => self.poll()?,
                Some(completion) => return succeeded(completion),
            }
        }
    }

    pub fn tell(&mut self, message: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(message)?;
        while let Err(error) = self.worker.send_tagged(self.peer, ORDERS, &text) {
            self.make_room(error)?;
        }
        Ok(())
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let receive = self.listen(LONGEST_ORDER)?;
        understand(&self.finish(receive)?)
    }

    pub fn hear_at_length<T: DeserializeOwned>(&mut self) -> Result<T> {
        let receive = self.listen(LONGEST_DESCRIPTION)?;
        understand(&self.finish(receive)?)
    }

    /// Begins a [`Self::hear`] for a caller that has other things to do until [`Self::heard`].
    pub fn expect(&mut self) -> Result<Operation> {
        self.listen(LONGEST_ORDER)
    }

    pub fn heard<T: DeserializeOwned>(&mut self, expected: Operation) -> Result<Option<T>> {
        self.worker.poll_with(|_, message| message.put_back());
        let completion = self.worker.completion_of(expected).map(succeeded).transpose()?;
        completion.as_ref().map(understand).transpose()
    }

    fn listen(&mut self, room: usize) -> Result<Operation> {
        Ok(self.worker.post_receive(Selector::new(ORDERS).source(self.peer), vec![0; room])?)
    }

    /// Those that are not zero, of the worker that did the work, or of the first rank.
    pub fn counters(&mut self) -> BTreeMap<String, u64> {
        let fan = self.fan.as_mut().map(|fan| &mut fan.worker);
        let rank = self.ranks.first_mut().map(|rank| &mut rank.worker);
        let counters = fan.or(rank).unwrap_or(&mut self.worker).counters();
        counters.iter().filter(|it| it.1 != 0).map(|(name, value)| (name.into(), value)).collect()
    }

    /// The other end may have closed first, and the results are in, so an error says nothing.
    pub fn close(mut self) {
        let _ = self.worker.close(self.peer, Duration::from_secs(10));
    }
}

#[inline(always)]
pub fn succeeded(completion: Completion) -> Result<Completion> {
    match completion {
        Completion { outcome: Outcome::Failed(failure), .. } => Err(failure.into()),
        completion => Ok(completion),
    }
}

fn understand<T: DeserializeOwned>(completion: &Completion) -> Result<T> {
    serde_json::from_slice(completion.data())
        .ok()
        .context("the other end is not `spinwire perf` of this version; run the same at both")
}

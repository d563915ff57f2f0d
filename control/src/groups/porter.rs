//! A publisher's door: it gives the ring to the subscribers on this host who prove the key.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Release;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net;
use spinwire_dataplane::base::{Control, MILLISECOND, Nanos, Request};
use spinwire_dataplane::link::shm::{ControlBlock, Doorbell};
use spinwire_dataplane::multicast::{Inbox, LocalSubscriber};
use spinwire_dataplane::wire::group::name_from;

use super::line::{self, DOORS, Doors, FLAGS, Jack, Line, Nonce, Word};
use crate::key;
use crate::thread::Requests;

/// The door's own line. Callers' are numbered from 1.
const DOOR: u32 = 0;
/// Callers who have yet to prove the key, and how long each may take.
const MOST_UNPROVEN: usize = 64;
const PATIENCE: Nanos = 1000 * MILLISECOND;

/// What the porter knows of its publisher.
pub struct House {
    pub doors: Doors,
    pub epoch: u64,
    pub name: String,
    pub timeout: Nanos,
    /// When it started, on `CLOCK_MONOTONIC`.
    pub since: Nanos,
    pub files: [OwnedFd; 2],
    pub inbox: Inbox<LocalSubscriber>,
    pub requests: Requests,
}

struct Caller {
    line: Line,
    came_at: Nanos,
    nonces: Option<[Nonce; 2]>,
    slot: Option<u8>,
}

pub struct Porter {
    house: House,
    jack: Jack,
    door: u32,
    listener: Line,
    control: ControlBlock,
    callers: BTreeMap<u32, Caller>,
    last_caller: u32,
}

impl Porter {
    /// The error is [`Errno::ADDRINUSE`] if every door is taken.
    pub fn new(house: House, jack: Jack) -> Result<Self> {
        let socket = line::socket()?;
        let door = (0..DOORS).find(|&door| net::bind(&socket, &house.doors.address(door)).is_ok());
        let door = door.ok_or(Errno::ADDRINUSE)?;
        net::listen(&socket, ControlBlock::SLOTS as i32)?;
        // A queue that we cannot empty must not keep the thread awake.
        let listener = jack.plug(socket, DOOR, EventFlags::IN | EventFlags::ET)?;
        let control = ControlBlock::open(&house.files[1], false).map_err(|_| Errno::NOMEM)?;
        Ok(Self {
            house,
            jack,
            door,
            listener,
            control,
            callers: BTreeMap::new(),
            last_caller: DOOR,
        })
    }

    /// One of its lines is readable.
    pub fn serve(&mut self, line: u32, now: Nanos) {
        if line == DOOR {
            return self.answer_door(now);
        }
        if self.converse(line).is_err_and(|error| error != Errno::AGAIN) {
            self.callers.remove(&line);
            self.house.inbox.doorbell().ring_for_mail();
        }
    }

    /// Callers beyond the limit wait in the door's queue, until the next of them or the next round.
    pub fn answer_door(&mut self, now: Nanos) {
        // The worker gives no heartbeat while it is in a handler.
        self.control.beat(now);
        self.callers.retain(|_, it| it.slot.is_some() || now < it.came_at + PATIENCE);
        while self.callers.values().filter(|it| it.slot.is_none()).count() < MOST_UNPROVEN
            && let Ok(socket) = net::accept_with(&self.listener, FLAGS)
        {
            self.last_caller = self.last_caller % (u32::MAX - 1) + 1;
            if let Ok(line) = self.jack.plug(socket, self.last_caller, EventFlags::IN) {
                let caller = Caller { line, came_at: now, nonces: None, slot: None };
                self.callers.entry(self.last_caller).or_insert(caller);
            }
        }
    }

    fn converse(&mut self, line: u32) -> Result<()> {
        let is_free = |slot: &u8| self.callers.values().all(|caller| caller.slot != Some(*slot));
        let free_slot = (0..=u8::MAX).find(is_free);
        let (house, caller) = (&self.house, self.callers.get_mut(&line).ok_or(Errno::AGAIN)?);
        let (word, files) = caller.line.hear()?;
        match (word, caller.nonces.take(), &files[..]) {
            // The line stays open, or it would only apply again.
            (Word::Decline, None, []) if caller.slot.is_some() => {
                caller.line.is_gone.store(true, Release);
                house.inbox.doorbell().ring_for_mail();
                Ok(())
            }
            _ if caller.slot.is_some() => Err(Errno::PROTO),
            (Word::Knock { nonce: theirs }, None, []) => {
                let nonce = key::random().map_err(|_| Errno::IO)?;
                let nonces = caller.nonces.insert([theirs, nonce]);
                let proof = house.doors.proof("publisher", self.door, nonces);
                caller.line.say(&Word::Challenge { nonce, proof }, &[])
            }
            (Word::Application { proof, applicant }, Some(nonces), [doorbell])
                if house.doors.verifies("subscriber", self.door, &nonces, &proof) =>
            {
                let Some(slot) = free_slot else {
                    house.requests.request(Request::Notice(format!(
                        "publisher {} shares its ring with {} subscribers, which is the most; \
                         further ones on this host need another link",
                        house.name,
                        ControlBlock::SLOTS
                    )));
                    return Err(Errno::USERS);
                };
                let doorbell = Doorbell::open(doorbell).map_err(|_| Errno::PROTO)?;
                let (epoch, name, timeout) = (house.epoch, house.name.clone(), house.timeout);
                let files = house.files.each_ref().map(AsFd::as_fd);
                caller.line.say(&Word::Offer { epoch, name, timeout, slot }, &files)?;
                caller.slot = Some(slot);
                house.inbox.post(LocalSubscriber {
                    id: applicant.id,
                    name: name_from(applicant.name.as_bytes()),
                    wanted: applicant.wanted,
                    is_early: applicant.since <= house.since,
                    timeout: applicant.timeout,
                    slot,
                    doorbell,
                    is_gone: caller.line.is_gone.clone(),
                });
                Ok(())
            }
            _ => Err(Errno::PROTO),
        }
    }
}

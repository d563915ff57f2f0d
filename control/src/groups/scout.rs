//! A subscriber's round of the doors: it fetches the ring of each publisher on this host.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};
use rustix::net;
use spinwire_dataplane::base::{Control, MemoryError, Request};
use spinwire_dataplane::link::shm::{BroadcastReader, ControlBlock};
use spinwire_dataplane::multicast::{Inbox, LocalPublisher, Prepared};
use spinwire_dataplane::wire::group::name_from;

use super::line::{self, Applicant, DOORS, Doors, Jack, Line, Nonce, Word};
use crate::key;
use crate::notices::Notices;
use crate::protocol::File;
use crate::thread::Requests;

/// What the scout knows of its subscriber.
pub struct Errand {
    pub doors: Doors,
    pub applicant: Applicant,
    pub doorbell: File,
    pub lock_memory: bool,
    pub inbox: Inbox<Prepared>,
    pub requests: Requests,
    pub notices: Notices,
}

#[derive(Clone, Copy)]
enum Stage {
    Knocked(Nonce),
    Applied,
    Seated,
}

pub struct Scout {
    errand: Errand,
    jack: Jack,
    /// By door.
    visits: BTreeMap<u32, (Arc<Line>, Stage)>,
}

impl Scout {
    pub fn new(errand: Errand, jack: Jack) -> Self {
        Self { errand, jack, visits: BTreeMap::new() }
    }

    /// What fails is tried again on the next round.
    pub fn try_doors(&mut self) -> Result<()> {
        let mut socket = line::socket()?;
        for door in 0..DOORS {
            if !self.visits.contains_key(&door)
                && net::connect(&socket, &self.errand.doors.address(door)).is_ok()
            {
                let connected = std::mem::replace(&mut socket, line::socket()?);
                let line = self.jack.plug(connected, door, EventFlags::IN)?;
                let nonce = key::random().map_err(|_| Errno::IO)?;
                if line.say(&Word::Knock { nonce }, &[]).is_ok() {
                    self.visits.insert(door, (line.into(), Stage::Knocked(nonce)));
                }
            }
        }
        Ok(())
    }

    /// The line to `door` is readable.
    pub fn serve(&mut self, door: u32) {
        if self.converse(door).is_err_and(|error| error != Errno::AGAIN) {
            self.visits.remove(&door);
            self.errand.inbox.doorbell().ring_for_mail();
        }
    }

    fn converse(&mut self, door: u32) -> Result<()> {
        let (errand, (line, stage)) =
            (&self.errand, self.visits.get_mut(&door).ok_or(Errno::AGAIN)?);
        match (line.hear()?, *stage) {
            ((Word::Challenge { nonce, proof }, _), Stage::Knocked(ours))
                if errand.doors.verifies("publisher", door, &[ours, nonce], &proof) =>
            {
                *stage = Stage::Applied;
                let proof = errand.doors.proof("subscriber", door, &[ours, nonce]);
                let word = Word::Application { proof, applicant: errand.applicant.clone() };
                line.say(&word, &[errand.doorbell.as_fd()])
            }
            ((Word::Offer { epoch, name, timeout, slot }, files), Stage::Applied) => {
                *stage = Stage::Seated;
                let (name, is_gone) = (name_from(name.as_bytes()), line.is_gone.clone());
                let (inbox, notices, lock) =
                    (errand.inbox.clone(), errand.notices.clone(), errand.lock_memory);
                let map = move || {
                    let [ring, control] = &files[..] else {
                        return Err(MemoryError::Foreign("it did not arrive; raise `ulimit -n`"));
                    };
                    let (ring, control) =
                        (BroadcastReader::open(ring, lock)?, ControlBlock::open(control, lock)?);
                    Ok(LocalPublisher { epoch, name, timeout, ring, control, slot, is_gone })
                };
                let line = Arc::downgrade(line);
                errand.requests.request(Request::Run(Box::new(move || match map() {
                    Ok(host) => inbox.post(Prepared::Local(host)),
                    Err(error) => {
                        notices.add(format!("a publisher's ring is not used: {error}"));
                        // While it keeps our slot it waits for us, and is deaf to us on the network.
                        _ = line.upgrade().map(|line| line.say(&Word::Decline, &[]));
                    }
                })));
                Ok(())
            }
            _ => Err(Errno::PROTO),
        }
    }
}

//! The control thread's part in groups: one epoll set, with a desk for each publisher or subscriber.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventFlags};
use spinwire_dataplane::base::{Control, MILLISECOND, NEVER, Nanos, Request};
use spinwire_dataplane::link::group::Membership;
use spinwire_dataplane::link::shm::Doorbell;
use spinwire_dataplane::multicast::GroupControl;

use super::line::Jack;
use super::porter::Porter;
use super::scout::Scout;
use crate::thread::Requests;

/// How often subscribers look for new publishers on this host.
const ROUND_EVERY: Nanos = 20 * MILLISECOND;
/// The line that stands for all of a desk's feeds.
const FEEDS: u32 = u32::MAX;

pub enum Clerk {
    Porter(Porter),
    Scout(Scout),
}

struct Desk {
    doorbell: Doorbell,
    /// None where shared memory is not used.
    clerk: Option<Clerk>,
}

pub struct Switchboard {
    epoll: Arc<OwnedFd>,
    desks: BTreeMap<u32, Desk>,
    last_desk: u32,
    next_round: Nanos,
}

impl Switchboard {
    pub fn new() -> rustix::io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        Ok(Self { epoll, desks: BTreeMap::new(), last_desk: 0, next_round: NEVER })
    }

    /// `doorbell` is the worker's.
    pub(super) fn open_desk(&mut self, doorbell: Doorbell) -> Jack {
        self.last_desk = self.last_desk.wrapping_add(1);
        self.desks.insert(self.last_desk, Desk { doorbell, clerk: None });
        Jack { epoll: self.epoll.clone(), desk: self.last_desk }
    }

    pub(super) fn staff(&mut self, desk: u32, clerk: Clerk) {
        if let Some(desk) = self.desks.get_mut(&desk) {
            (desk.clerk, self.next_round) = (Some(clerk), 0);
        }
    }

    /// Its descriptor is readable.
    pub fn serve(&mut self, now: Nanos) {
        let mut space = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
        else {
            return;
        };
        for token in events.iter().map(|event| event.data.u64()) {
            let Some(desk) = self.desks.get_mut(&((token >> 32) as u32)) else { continue };
            match (token as u32, &mut desk.clerk) {
                (FEEDS, _) | (_, None) => desk.doorbell.ring_for_mail(),
                (line, Some(Clerk::Porter(porter))) => porter.serve(line, now),
                (line, Some(Clerk::Scout(scout))) => scout.serve(line),
            }
        }
    }

    pub fn next_round(&self) -> Nanos {
        self.next_round
    }

    pub fn make_round(&mut self, now: Nanos) {
        if now < self.next_round {
            return;
        }
        self.next_round = NEVER;
        for clerk in self.desks.values_mut().filter_map(|desk| desk.clerk.as_mut()) {
            match clerk {
                Clerk::Porter(porter) => porter.answer_door(now),
                Clerk::Scout(scout) => _ = scout.try_doors(),
            }
            self.next_round = (now + 1).next_multiple_of(ROUND_EVERY);
        }
    }
}

impl AsFd for Switchboard {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// A publisher's or subscriber's end of its desk.
pub struct Extension {
    pub(super) jack: Jack,
    pub(super) memberships: Vec<Arc<dyn Membership>>,
    pub(super) requests: Requests,
}

impl Control for Extension {
    fn request(&self, request: Request) {
        self.requests.request(request);
    }
}

impl GroupControl for Extension {
    fn watch(&self) {
        let (epoll, token) = (&self.jack.epoll, self.jack.token(FEEDS));
        let once = EventFlags::IN | EventFlags::ONESHOT;
        for feed in self.memberships.iter().filter_map(|membership| membership.descriptor()) {
            // If neither works, the worker still wakes for its timers.
            let _ = epoll::modify(epoll, feed, token, once)
                .or_else(|_| epoll::add(epoll, feed, token, once));
        }
    }
}

impl Drop for Extension {
    fn drop(&mut self) {
        let desk = self.jack.desk;
        let _ = self.requests.inbox.run(move |shell| drop(shell.switchboard.desks.remove(&desk)));
    }
}

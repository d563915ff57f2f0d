//! How a publisher ends, and what it owes to whom until then.

use super::member::Member;
use super::{Publication, SubscriberEvent};
use crate::base::Failure;
use crate::wire::group::Beacon;

/// Nothing answers the last beacon, so it is repeated blindly.
const LAST_BEACONS: usize = 3;

impl Publication {
    pub(super) fn fail(&mut self, failure: Failure) {
        self.members.events.push_back(SubscriberEvent::Failed(failure.clone()));
        (self.failure, self.takes_below) = (Some(failure), 0);
        self.holdup.end(self.sender.now);
        self.close();
    }

    /// Whether every message is on disk and has been taken by every subscriber that is waited for, and
    /// whether those have heard of the end if there is one.
    pub fn is_delivered(&mut self) -> bool {
        self.refresh();
        let has_all = |it: &Member| match it.is_awaited() {
            true => {
                let knows_end = it.remote().is_none_or(|remote| remote.knows_end);
                it.taken.sequence >= self.next() && (self.takes_below != 0 || knows_end)
            }
            false => self.takes_below != 0 || !self.is_owed(it),
        };
        self.journal().is_none_or(|journal| journal.is_synced(self.next()))
            && self.startup == 0
            && self.history.next == self.next()
            && self.members.summary.taken >= self.history.ring.tail()
            && self.members.present().all(has_all)
    }

    /// Ends, and says whether every living subscriber can do without the publisher from now on,
    /// whenever its program takes the messages.
    pub fn wind_up(&mut self) -> bool {
        self.end();
        self.refresh();
        self.is_winding_up = true;
        let next = self.next();
        let is_stored = self.journal.as_mut().is_none_or(|it| {
            it.status.is_settled(next) && it.is_drained(&self.history, &mut self.members)
        });
        let is_released = self.staging.as_ref().is_none_or(|it| it.peek().is_none());
        let is_owed = self.history.has_ended && self.members.present().any(|it| self.is_owed(it));
        self.failure.is_some() || is_stored && is_released && self.startup == 0 && !is_owed
    }

    pub(super) fn is_owed(&self, member: &Member) -> bool {
        // The ring outlasts its writer.
        let Some(remote) = member.remote() else { return false };
        // Such a one can receive no more until its program takes something.
        let is_stuck = remote.received < self.history.floor().position
            || remote.received >= member.taken.position + self.history.ring.size();
        let lacks_data = remote.received < self.history.ring.tail();
        let holds = self.sender.waits && member.holds(&self.history);
        (member.is_awaited() || member.keeps_up(self.sender.now))
            && (!remote.knows_end || lacks_data && (holds || !is_stuck))
    }

    /// Takes no more messages, and tells the subscribers so once all are released. Repair goes on.
    pub fn end(&mut self) {
        self.takes_below = 0;
        let is_due = self.history.next == self.next() && self.failure.is_none();
        if is_due && !std::mem::replace(&mut self.history.has_ended, true) {
            self.history.control.set_last(self.history.next);
            self.members.wake(&self.history.control);
            self.refresh();
            self.sender.timer.soon(self.sender.now);
        }
    }

    /// Tells subscribers that nothing more will come. Unless it has ended, that is a failure.
    pub fn close(&mut self) {
        self.sender.sent = self.history.ring.tail();
        for _ in 0..LAST_BEACONS {
            self.sender.send_beacon(&self.history, &self.members, Beacon::CLOSED);
        }
    }
}

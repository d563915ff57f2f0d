//! Tagged messages that wait for a receive, under two caps of which no sender gets all.
//!
//! From half of the cap on bytes, heavy senders are told to send requests instead, so that only
//! headers wait and the other half is left for what is already on its way.

use super::Status;
use super::matching::{Key, Label, Pattern, Unexpected};
use super::overflow::Overflow;
use super::requests::{Requests, State};
use crate::base::{Limits, Peer};
use crate::memory::{BouncePool, charge};
use crate::wire::copy_bytes;

/// A message this small takes no more room than a request would.
pub const INLINE: usize = 24;
/// What is on its way is taken in up to this much, however small the cap, or a program that is
/// correct could be left waiting for a message behind it.
const ON_ITS_WAY: usize = 16 << 20;
/// A sender is heavy once it has this part of a cap. Heavy senders leave this other part free.
const HEAVY: usize = 64;
const KEPT_FREE: usize = 16;

pub enum Body {
    Inline {
        len: u8,
        bytes: [u8; INLINE],
    },
    Copied(Vec<u8>),
    /// Its state is among its sender's [`Requests`].
    Requested {
        message: u64,
        len: usize,
    },
}

impl Body {
    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::Inline { len, .. } => usize::from(*len),
            Self::Copied(bytes) => bytes.len(),
            Self::Requested { len, .. } => *len,
        }
    }
}

/// What one sender has waiting.
#[derive(Default)]
struct Account {
    messages: usize,
    bytes: usize,
    requests: Requests,
    /// Whether a cap has refused it something since the last review.
    is_refused: bool,
    /// For how long it has been held up with none of its messages taken, as [`Overflow`] counts that.
    wait: u32,
}

pub struct UnexpectedMessages {
    /// Each with its immediate data.
    queue: Unexpected<(u64, Body)>,
    /// By the sender's index.
    accounts: Vec<Option<Box<Account>>>,
    pub pool: BouncePool,
    bytes: usize,
    max_messages: usize,
    max_bytes: usize,
    pub overflow: Overflow,
    /// The cap that the program has been told is reached.
    pub reported_full: Option<&'static str>,
}

/// Whether `more` fits under `cap` beside `all`, for a sender that has `own` of that.
#[inline]
fn fits(more: usize, own: usize, all: usize, cap: usize) -> bool {
    all + more <= if own + more > cap / HEAVY { cap - cap / KEPT_FREE } else { cap }
}

impl UnexpectedMessages {
    pub fn new(limits: &Limits) -> Self {
        Self {
            queue: Unexpected::default(),
            accounts: Vec::new(),
            pool: BouncePool::new(limits.unexpected_bytes.max(ON_ITS_WAY)),
            bytes: 0,
            max_messages: limits.unexpected_messages,
            max_bytes: limits.unexpected_bytes,
            overflow: Overflow::new(limits.unexpected_overflow),
            reported_full: None,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    fn capped_bytes(&self) -> usize {
        self.bytes.saturating_sub(self.overflow.bytes)
    }

    #[inline]
    fn account(&mut self, peer: Peer) -> &mut Account {
        if peer.index() >= self.accounts.len() {
            self.accounts.resize_with(peer.index() + 1, || None);
        }
        self.accounts[peer.index()].get_or_insert_default()
    }

    pub fn requests(&mut self, peer: Peer) -> &mut Requests {
        &mut self.account(peer).requests
    }

    pub fn has_requests(&self, peer: Peer) -> bool {
        matches!(self.accounts.get(peer.index()), Some(Some(it)) if !it.requests.is_empty())
    }

    /// Whether `peer` should send only requests. That comes back off well below where it went on.
    #[inline]
    pub fn wants_headers_only(&mut self, peer: Peer, is_on: bool) -> bool {
        let (all, cap) = (self.capped_bytes(), self.max_bytes);
        all << u8::from(is_on) >= cap / 2
            && (all >= cap - cap / 4 || self.account(peer).bytes << u8::from(is_on) > cap / HEAVY)
    }

    /// Counts how long the caps have held up each sender, and says whether one has waited long enough.
    /// Then all start again. `traffic` is the worker's count of messages.
    pub fn is_any_overdue(
        &mut self,
        traffic: u64,
        mut holds_back: impl FnMut(&mut Requests) -> bool,
    ) -> bool {
        let step = self.overflow.review(self.len(), self.bytes, traffic);
        let mut longest = 0;
        for account in self.accounts.iter_mut().flatten() {
            let is_held_up =
                std::mem::take(&mut account.is_refused) || holds_back(&mut account.requests);
            account.wait = if is_held_up { account.wait.saturating_add(step) } else { 0 };
            longest = longest.max(account.wait);
        }
        let is_due = self.overflow.is_due(longest);
        if is_due {
            self.accounts.iter_mut().flatten().for_each(|account| account.wait = 0);
        }
        is_due
    }

    /// Whether no sender would now be told to send only headers.
    pub fn is_roomy(&self) -> bool {
        self.capped_bytes() < self.max_bytes / 4
    }

    pub fn all_requests(&mut self) -> impl Iterator<Item = &mut Requests> {
        self.accounts.iter_mut().flatten().map(|account| &mut account.requests)
    }

    /// A vector with capacity for `len` bytes. One for a message that could stay with its sender leaves
    /// room for those that cannot.
    pub fn lend(
        &mut self,
        peer: Peer,
        len: usize,
        could_wait: bool,
    ) -> Result<Vec<u8>, &'static str> {
        let cap = match could_wait {
            true => self.max_bytes - self.max_bytes / KEPT_FREE,
            false => self.max_bytes.max(self.max_bytes / 2 + ON_ITS_WAY),
        };
        let (all, account) = (self.capped_bytes(), self.account(peer));
        if !fits(charge(len), account.bytes, all, cap) {
            account.is_refused = true;
            return Err("unexpected_bytes");
        }
        account.bytes += charge(len);
        self.bytes += charge(len);
        Ok(self.pool.take(len))
    }

    /// Ends the loan that was taken for `len` bytes. Any vector will do in return.
    pub fn give_back(&mut self, peer: Peer, len: usize, vector: Vec<u8>) {
        self.account(peer).bytes -= charge(len);
        self.bytes -= charge(len);
        self.pool.give_back(vector);
        self.review_report();
    }

    /// Keeps a copy of an eager message. An error names the setting that forbids it.
    #[inline]
    pub fn keep(&mut self, label: Label, immediate: u64, data: &[u8]) -> Result<(), &'static str> {
        self.check_count(label.source)?;
        let body = if data.len() <= INLINE {
            let mut bytes = [0; INLINE];
            copy_bytes(&mut bytes[..data.len()], data);
            Body::Inline { len: data.len() as u8, bytes }
        } else {
            let mut copy = self.lend(label.source, data.len(), false)?;
            data.clone_into(&mut copy);
            Body::Copied(copy)
        };
        self.insert(label, immediate, body);
        Ok(())
    }

    #[inline]
    pub fn check_count(&mut self, peer: Peer) -> Result<(), &'static str> {
        if self.len() >= self.max_messages / 2 {
            let (all, cap) = (self.len().saturating_sub(self.overflow.messages), self.max_messages);
            let account = self.account(peer);
            if !fits(1, account.messages, all, cap) {
                account.is_refused = true;
                return Err("unexpected_messages");
            }
        }
        Ok(())
    }

    #[inline]
    pub fn insert(&mut self, label: Label, immediate: u64, body: Body) {
        self.account(label.source).messages += 1;
        self.queue.insert(label, (immediate, body));
    }

    pub fn probe(&mut self, pattern: &Pattern) -> Option<Status> {
        let key = self.queue.find(pattern)?;
        let (label, (immediate, body)) = self.queue.get(key);
        Some(status(label, *immediate, body))
    }

    /// Removes the oldest message that `pattern` accepts.
    #[inline]
    pub fn take(&mut self, pattern: &Pattern) -> Option<(Status, Body)> {
        self.queue.find(pattern).map(|key| self.remove(key))
    }

    /// Copies that message to `room` and removes it, if its bytes are here and fit.
    #[inline(always)]
    pub fn take_into(&mut self, pattern: &Pattern, room: &mut [u8]) -> Option<Status> {
        let fits = |(_, body): &(u64, Body)| matches!(*body, Body::Inline { len, .. } if usize::from(len) <= room.len());
        let Some((label, (immediate, Body::Inline { len, bytes }))) =
            self.queue.try_take(pattern, fits)
        else {
            return (!self.is_empty()).then(|| self.search_into(&{ *pattern }, room))?;
        };
        let len = usize::from(*len);
        copy_bytes(&mut room[..len], &bytes[..len]);
        let status = Status { source: label.source, tag: label.tag, immediate: *immediate, len };
        self.on_removed(status.source);
        Some(status)
    }

    #[inline(never)]
    fn search_into(&mut self, pattern: &Pattern, room: &mut [u8]) -> Option<Status> {
        let key = self.queue.find(pattern)?;
        let bytes = match self.queue.get(key) {
            (_, (_, Body::Inline { len, bytes })) => &bytes[..usize::from(*len)],
            (_, (_, Body::Copied(bytes))) => bytes,
            _ => return None,
        };
        room.get_mut(..bytes.len())?.copy_from_slice(bytes);
        let (status, body) = self.remove(key);
        if let Body::Copied(bytes) = body {
            self.give_back(status.source, bytes.len(), bytes);
        }
        Some(status)
    }

    #[inline]
    fn remove(&mut self, key: Key) -> (Status, Body) {
        let (label, (immediate, body)) = self.queue.remove(key);
        self.on_removed(label.source);
        (status(&label, immediate, &body), body)
    }

    #[inline(always)]
    fn on_removed(&mut self, source: Peer) {
        let account = self.accounts[source.index()].as_mut().expect("its message was counted");
        (account.messages, account.wait) = (account.messages - 1, 0);
        self.review_report();
    }

    #[inline]
    fn review_report(&mut self) {
        if self.reported_full.is_some()
            && self.len() <= self.max_messages / 2
            && self.bytes <= self.max_bytes / 4
        {
            self.reported_full = None;
        }
    }

    /// Forgets the last requests of a peer that can no longer send their bytes. One with a whole
    /// message behind it stays, to fail the receive that would otherwise get that message instead.
    pub fn forget_last_requests(&mut self, peer: Peer) {
        if !self.has_requests(peer) {
            return;
        }
        let own = self.queue.iter().filter(|(_, (label, _))| label.source == peer);
        for key in own.map(|(key, _)| key).collect::<Vec<_>>().into_iter().rev() {
            let (_, (_, Body::Requested { message, .. })) = *self.queue.get(key) else { return };
            let requests = self.requests(peer);
            if !matches!(requests.get(peer, message).state, State::AtSender) {
                return;
            }
            requests.remove(peer, message);
            self.remove(key);
        }
    }

    /// The label of each message and the bytes of its copy, oldest first.
    pub fn labels(&self) -> impl Iterator<Item = (&Label, usize)> {
        self.queue.iter().map(|(_, (label, (_, body)))| match body {
            Body::Copied(bytes) => (label, bytes.len()),
            _ => (label, 0),
        })
    }

    /// The sender with the most messages waiting, and how many.
    pub fn heaviest(&self) -> Option<(Peer, usize)> {
        let counts = self.accounts.iter().map(|it| it.as_ref().map_or(0, |it| it.messages));
        let (count, index) = counts.zip(0..).max()?;
        let (label, _) = self.labels().find(|(label, _)| label.source.index() == index)?;
        Some((label.source, count))
    }
}

#[inline]
fn status(label: &Label, immediate: u64, body: &Body) -> Status {
    Status { source: label.source, tag: label.tag, immediate, len: body.len() }
}

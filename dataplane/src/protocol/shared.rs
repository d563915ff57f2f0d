//! Active messages that stay in their sender's [pool](SharedPool), which the receiver has mapped.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Weak};

use zerocopy::{FromBytes, IntoBytes};

use super::{Context, Endpoint, SendError};
use crate::base::Counter;
use crate::conduit::Io;
use crate::memory::{Mappings, Mover, PoolMemory, SharedBuffer, SharedPool};
use crate::wire::{FileOffer, Kind, Record, SharedMessage, Stream};

/// A message that was not accepted, with its buffer.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Unsent {
    /// The reason.
    pub error: SendError,
    /// The caller's buffer.
    pub buffer: SharedBuffer,
}

/// Not a method, since the `spinwire` crate exports [`Unsent`] with all of those.
pub fn unsent(error: SendError, buffer: SharedBuffer) -> Unsent {
    Unsent { error, buffer }
}

/// A pool of ours that one peer has been offered.
struct Offered {
    identity: u64,
    pool: Weak<PoolMemory>,
    /// Whether the peer has mapped it, once it has answered.
    is_mapped: Option<bool>,
    /// Of the last loan.
    ticket: u64,
}

impl Offered {
    fn borrower(&self) -> u32 {
        (self.ticket >> 32) as u32
    }
}

/// Our pools at one peer, and its pools here.
#[derive(Default)]
pub struct SharedPools {
    offered: Vec<Offered>,
    pub borrowed: Mappings,
    /// For each of its pools that the peer is yet to hear of, whether we have mapped it.
    answers: Vec<(u64, bool)>,
}

impl SharedPools {
    pub fn has_work(&self) -> bool {
        self.borrowed.is_opening() || !self.answers.is_empty()
    }

    /// Whether the peer owes an answer about a pool.
    pub fn is_awaiting(&self) -> bool {
        self.offered.iter().any(|it| it.is_mapped.is_none())
    }

    /// Whether the peer has mapped the pool. Nothing until it has answered the offer, which this makes.
    pub fn share(
        &mut self,
        pool: &SharedPool,
        endpoint: &mut Endpoint,
        io: &mut Io,
    ) -> Option<bool> {
        self.offer(&pool.memory, endpoint, io)?.is_mapped
    }

    #[inline]
    fn offer(
        &mut self,
        pool: &Arc<PoolMemory>,
        endpoint: &mut Endpoint,
        io: &mut Io,
    ) -> Option<&mut Offered> {
        static BORROWERS: AtomicU32 = AtomicU32::new(1);
        let identity = pool.file.identity;
        if let Some(place) = self.offered.iter().position(|it| it.identity == identity) {
            return Some(&mut self.offered[place]);
        }
        let offer = pool.file.offer(identity, 0);
        let fill = |to: &mut [u8]| to.copy_from_slice(offer.as_bytes());
        endpoint
            .send_unnumbered(Kind::POOL_OFFER, 0, size_of_val(&offer), fill, io)
            .then_some(())?;
        self.offered.retain(|it| it.pool.strong_count() != 0);
        let ticket = u64::from(BORROWERS.fetch_add(1, Relaxed).max(1)) << 32;
        Some(self.offered.push_mut(Offered {
            identity,
            pool: Arc::downgrade(pool),
            is_mapped: None,
            ticket,
        }))
    }

    /// Lends the buffer, and returns the message's number. With no error, it is to be sent in some other way.
    #[inline]
    pub fn lend(
        &mut self,
        buffer: SharedBuffer,
        (channel, is_reply): (u8, bool),
        endpoint: &mut Endpoint,
        cx: &mut Context,
    ) -> Result<u64, (SharedBuffer, Option<SendError>)> {
        let offered = self.offer(&buffer.pool, endpoint, &mut cx.io);
        let Some(offered) = offered.filter(|it| it.is_mapped == Some(true)) else {
            return Err((buffer, None));
        };
        let ticket =
            offered.ticket & !0xffff_ffff | u64::from((offered.ticket as u32).wrapping_add(1));
        let (message, stream) = (buffer.describe(ticket), Stream::of(channel));
        let (kind, label, len) = (Kind::SHARED, channel.into(), size_of_val(&message));
        let fill = |to: &mut [u8]| to.copy_from_slice(message.as_bytes());
        // Never into the backlog, where it could outlast its pool.
        let sent =
            endpoint.try_send(kind, label, len, fill, &mut cx.io).map(Ok).unwrap_or_else(|| {
                endpoint.admit(stream, false, cx)?;
                endpoint.send((kind, label, len), fill, (stream, false), cx)
            });
        let number = match sent {
            Ok(number) => number,
            Err(error) => return Err((buffer, (!is_reply).then_some(error))),
        };
        offered.ticket = ticket;
        buffer.lend(ticket);
        cx.io.counters.bump(Counter::MessagesLent);
        Ok(number)
    }

    /// Takes in an offer, or the answer to one. Nothing if the protocol does not allow it.
    pub fn on_record(
        &mut self,
        Record { header, body }: Record,
        mover: &Mover,
        io: &Io,
    ) -> Option<()> {
        if header.kind() == Kind::POOL_OFFER {
            let offer =
                FileOffer::read_from_bytes(body).ok().filter(|_| self.answers.len() < 1 << 16)?;
            return self.borrowed.open(offer, mover, io).then_some(());
        }
        let identity = u64::read_from_bytes(body).ok()?;
        let offered = self.offered.iter_mut().filter(|it| it.identity == identity);
        offered.for_each(|it| it.is_mapped = Some(header.label() != 0));
        Some(())
    }

    /// For a connection that has ended. A peer that lives may still be handing its messages over.
    pub fn end(&mut self, mover: &Mover) {
        for offered in self.offered.drain(..) {
            if let (Some(pool), Some(peer)) = (offered.pool.upgrade(), mover.remote_memory()) {
                pool.await_end(offered.borrower(), peer);
            }
        }
    }

    pub fn advance(&mut self, endpoint: &mut Endpoint, io: &mut Io) -> usize {
        self.borrowed.collect(io, |identity, is_mapped| self.answers.push((identity, is_mapped)));
        let mut answer = |&mut (identity, is_mapped): &mut (u64, bool)| {
            let fill = |to: &mut [u8]| to.copy_from_slice(identity.as_bytes());
            endpoint.send_unnumbered(Kind::POOL_ANSWER, is_mapped.into(), 8, fill, io)
        };
        std::iter::from_fn(|| self.answers.pop_if(&mut answer)).count()
    }
}

/// A message in a peer's pool.
pub struct Borrowed<'a> {
    pub data: &'a [u8],
    word: &'a AtomicU64,
    ticket: u64,
}

impl<'a> Borrowed<'a> {
    /// The one that a record names, if there is such.
    #[inline]
    pub fn find(body: &[u8], pools: &'a Mappings) -> Option<Self> {
        let message = SharedMessage::read_from_bytes(body).ok()?;
        let contents = pools.get(message.pool.get())?.file.contents();
        Some(Self {
            data: contents.part(message.offset.get(), message.len.get())?.as_bytes(),
            word: contents.part(message.index.get().checked_mul(8)?, 8)?.word(0),
            ticket: message.ticket.get(),
        })
    }

    #[inline]
    pub fn give_back(self) {
        self.word.store(self.ticket, Release);
    }
}

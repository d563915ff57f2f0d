//! The calls that the random program makes.

use spinwire_dataplane::base::{Limits, MILLISECOND, Peer, TimeSource};
use spinwire_dataplane::protocol::{Operation, SendError};
use spinwire_dataplane::wire::Drain;
use spinwire_dataplane::worker::Sender;

use super::ledger::Stream;
use super::matches::{CONTEXTS, Letter, Wish};
use super::{CHANNELS, Purpose, Workload};
use crate::host::Host;
use crate::{payload, pick, spread};

impl Workload {
    pub(super) fn act(&mut self, index: usize, host: &mut Host) {
        let peers: Vec<_> = host.peers.iter().copied().flatten().collect();
        let Some(peer) = self.rng.choice(peers) else { return };
        let (channel, len) = (self.rng.u8(..CHANNELS), self.size(&host.setup.limits));
        match self.rng.u8(..20) {
            0..4 => _ = host.sender(|sender| self.send_active(index, sender, peer, channel, len)),
            4 => self.post_active(index, host, peer, channel, len),
            5 => _ = host.driver.batch(|sender| self.flurry(index, sender, peer)),
            6 => host.sender(|sender| self.flurry(index, sender, peer)),
            7..12 => self.send_tagged(index, host, peer, len),
            12..16 => self.post_receive(index, host, peer, len),
            16 => {
                let wish = Wish::random(&mut self.rng, peer);
                self.claim(index, host, wish);
            }
            17 => self.receive_claimed(index, host),
            18 => match self.rng.choice(&self.programs[index].posted) {
                Some(&operation) => self.cancel(index, host, operation),
                None => host.core(|core| core.inquire(peer, Drain::Copies)),
            },
            _ if self.rng.u8(..4) == 0 => {
                self.programs[index].deaf_until = host.now + spread(&mut self.rng, 0, MILLISECOND);
            }
            _ => {
                let drain = pick(&mut self.rng, &[Drain::Copies, Drain::Copies, Drain::Closing]);
                host.core(|core| core.inquire(peer, drain));
            }
        }
    }

    /// Sizes of every magnitude, and those next to where the path changes.
    fn size(&mut self, limits: &Limits) -> usize {
        let edge = pick(&mut self.rng, &[0, 24, 200, 992, 4064, limits.eager_limit]);
        match self.rng.u8(..4) {
            0 => (edge + self.rng.usize(..=18)).saturating_sub(17).min(self.style.largest),
            _ => spread(&mut self.rng, 0, self.style.largest as u64) as usize,
        }
    }

    /// Returns false for back-pressure.
    pub(super) fn send_active(
        &mut self,
        index: usize,
        sender: &mut Sender<'_>,
        peer: Peer,
        channel: u8,
        len: usize,
    ) -> bool {
        let key = self.rng.usize(..1 << 20);
        let sent = match self.rng.u8(..8) {
            0 => sender.send_timed(peer, channel, payload(key, len), TimeSource::Monotonic),
            _ => sender.send(peer, channel, payload(key, len)),
        };
        if let Ok(number) = sent {
            self.ledger.accept_active(Stream::to(index, peer), number, channel, payload(key, len));
        }
        sent != Err(SendError::Busy)
    }

    /// Enough messages at once to fill a window.
    fn flurry(&mut self, index: usize, sender: &mut Sender<'_>, peer: Peer) {
        let largest = pick(&mut self.rng, &[16, 200, 1000]);
        for _ in 0..spread(&mut self.rng, 2, 100) {
            let (channel, len) = (self.rng.u8(1..CHANNELS), self.rng.usize(..largest));
            self.send_active(index, sender, peer, channel, len);
        }
    }

    fn post_active(&mut self, index: usize, host: &mut Host, peer: Peer, channel: u8, len: usize) {
        let data = payload(self.rng.usize(..1 << 20), len);
        if let Ok(operation) = host.sender(|it| it.post_active(peer, channel, data.to_vec())) {
            self.ledger.accept_active(Stream::to(index, peer), last(host, peer), channel, data);
            self.started(index, operation, peer, Purpose::Send { len, tagged: None });
        }
    }

    fn send_tagged(&mut self, index: usize, host: &mut Host, peer: Peer, len: usize) {
        let stream = Stream::to(index, peer);
        let letter = Letter::random(&mut self.rng, stream, len);
        let (id, envelope) = self.matches.envelope(&letter);
        let data = payload(id, len);
        if self.rng.bool() {
            let posted = host.sender(|sender| sender.post_send(peer, envelope, data.to_vec()));
            let Ok(operation) = posted else { return };
            self.started(index, operation, peer, Purpose::Send { len, tagged: Some(id) });
        } else if host.sender(|sender| sender.send_tagged(peer, envelope, data)).is_err() {
            return;
        }
        self.ledger.accept(stream, last(host, peer));
        self.matches.accept(letter, last(host, peer));
    }

    fn post_receive(&mut self, index: usize, host: &mut Host, peer: Peer, len: usize) {
        let wish = Wish::random(&mut self.rng, peer);
        let room = vec![0; if self.rng.bool() { len } else { self.style.largest }];
        let posted = host.core(|it| it.post_receive(wish.selector(), room.into()));
        let operation = posted.expect("room for an operation");
        self.programs[index].posted.push(operation);
        let receive = self.matches.post(index, wish);
        self.started(index, operation, peer, Purpose::Receive(receive));
    }

    fn claim(&mut self, index: usize, host: &mut Host, wish: Wish) -> bool {
        let (probed, claim) =
            host.core(|it| (it.probe(wish.selector()), it.claim(wish.selector())));
        assert_eq!(probed, claim.as_ref().map(|claim| claim.status()), "a probe sees the claim");
        let Some(claim) = claim else { return false };
        let receive = self.matches.post(index, wish);
        self.matches.pair(receive, claim.status());
        self.programs[index].claims.push((claim, receive));
        true
    }

    fn receive_claimed(&mut self, index: usize, host: &mut Host) {
        if let Some((claim, receive)) = self.programs[index].claims.pop() {
            let status = claim.status();
            let len =
                if self.rng.u8(..4) == 0 { self.rng.usize(..=status.len) } else { status.len };
            let operation = host.core(|it| it.receive_claimed(claim, vec![0; len].into()));
            let operation = operation.expect("its own claim");
            self.started(index, operation, status.source, Purpose::Receive(receive));
        }
    }

    /// Receives every tagged message that waits, and says whether there was one.
    pub(super) fn take_unexpected(&mut self, index: usize, host: &mut Host) -> bool {
        for context in 0..CONTEXTS {
            while self.claim(index, host, Wish::anything(context)) {}
        }
        let claims = self.programs[index].claims.len();
        (0..claims).for_each(|_| self.receive_claimed(index, host));
        claims > 0
    }

    pub(super) fn cancel(&mut self, index: usize, host: &mut Host, operation: Operation) {
        let (_, Purpose::Receive(receive)) = self.programs[index].operations[&operation] else {
            unreachable!("only receives are posted")
        };
        if host.core(|core| core.cancel(operation)) {
            self.matches.cancel(receive);
        }
    }

    fn started(&mut self, index: usize, operation: Operation, peer: Peer, purpose: Purpose) {
        let twin = self.programs[index].operations.insert(operation, (peer, purpose));
        assert!(twin.is_none(), "no two operations share a handle");
    }
}

/// The number of the message that was just accepted.
fn last(host: &mut Host, peer: Peer) -> u64 {
    host.core(|core| core.status(peer).progress.sent)
}

//! What was accepted on each connection, and which active messages are yet to be handed over.

use std::collections::{BTreeMap, VecDeque};

use spinwire_dataplane::base::{Peer, generation_of};

use super::CHANNELS;

/// One direction of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    pub from: usize,
    pub to: usize,
    generation: u32,
}

impl Stream {
    pub fn to(host: usize, peer: Peer) -> Self {
        Self { from: host, to: peer.index(), generation: generation_of(peer) }
    }

    pub fn from(host: usize, peer: Peer) -> Self {
        Self { from: peer.index(), to: host, generation: generation_of(peer) }
    }

    fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }
}

#[derive(Default)]
struct Account {
    sent: u64,
    /// Each channel's messages, with their numbers.
    waiting: [VecDeque<(u64, &'static [u8])>; CHANNELS as usize],
    /// What the sender was told had been handled when the connection ended.
    last_word: Option<u64>,
    /// The messages that may still come the other way after that.
    untaken: u64,
    receiver_restarted: bool,
}

#[derive(Default)]
pub struct Ledger(BTreeMap<Stream, Account>);

impl Ledger {
    fn account(&mut self, stream: Stream) -> &mut Account {
        self.0.entry(stream).or_default()
    }

    pub fn accept(&mut self, stream: Stream, number: u64) {
        let account = self.account(stream);
        account.sent += 1;
        assert_eq!(number, account.sent, "messages are numbered in turn");
        assert_eq!(account.last_word, None, "nothing is accepted after Down");
    }

    pub fn accept_active(&mut self, stream: Stream, number: u64, channel: u8, data: &'static [u8]) {
        self.accept(stream, number);
        self.account(stream).waiting[usize::from(channel)].push_back((number, data));
    }

    pub fn check_next(&mut self, stream: Stream, channel: u8, data: &[u8]) {
        let Account { last_word, untaken, .. } = *self.account(stream.reversed());
        assert!(last_word.is_none() || untaken > 0, "no message follows Down unannounced");
        let next = self.account(stream).waiting[usize::from(channel)].front();
        assert!(
            next.is_some_and(|&(_, expected)| expected == data),
            "{stream:?} channel {channel} gave {} bytes that are not its next message, {:?}",
            data.len(),
            next.map(|(number, expected)| (number, expected.len())),
        );
    }

    pub fn hand_over(&mut self, stream: Stream, channel: u8) {
        self.account(stream).waiting[usize::from(channel)].pop_front();
        let untaken = &mut self.account(stream.reversed()).untaken;
        *untaken = untaken.saturating_sub(1);
    }

    pub fn check_handled(&mut self, stream: Stream, handled: u64) {
        for &(number, _) in self.account(stream).waiting.iter().filter_map(VecDeque::front) {
            assert!(handled < number, "{stream:?} claims {handled} handled, but {number} was not");
        }
    }

    pub fn down(&mut self, stream: Stream, handled: u64, sent: u64, untaken: u64) {
        self.check_handled(stream, handled);
        let account = self.account(stream);
        account.untaken = untaken;
        assert_eq!(sent, account.sent, "Down counts all that was accepted");
        assert_eq!(account.last_word.replace(handled), None, "Down comes once");
    }

    pub fn restart(&mut self, host: usize) {
        for (stream, account) in &mut self.0 {
            account.receiver_restarted |= stream.to == host;
        }
    }

    /// Whether the sender was told that `number` had arrived, at a process that is still there.
    pub fn is_vouched_for(&self, stream: Stream, number: u64) -> bool {
        let account = &self.0[&stream];
        !account.receiver_restarted && account.last_word.is_some_and(|handled| number <= handled)
    }
}

//! The history of tagged messages and receives, and MPI's rules for pairing them.

use fastrand::Rng;
use spinwire_dataplane::base::Peer;
use spinwire_dataplane::protocol::{Completion, Envelope, Outcome, Selector, Status};

use super::ledger::{Ledger, Stream};
use crate::{payload, pick};

pub const CONTEXTS: u32 = 2;
const TAGS: u64 = 4;

#[derive(Debug)]
pub struct Letter {
    stream: Stream,
    context: u32,
    tag: u64,
    len: usize,
    synchronous: bool,
    number: u64,
    receive: Option<usize>,
    is_delivered: bool,
    /// How many receives had been posted when its send completed.
    sent_after: Option<usize>,
}

impl Letter {
    pub fn random(rng: &mut Rng, stream: Stream, len: usize) -> Self {
        Self {
            stream,
            context: rng.u32(..CONTEXTS),
            tag: rng.u64(..TAGS),
            len,
            synchronous: rng.u8(..6) == 0,
            number: 0,
            receive: None,
            is_delivered: false,
            sent_after: None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Wish {
    context: u32,
    source: Option<Peer>,
    tag: u64,
    ignore: u64,
}

impl Wish {
    pub fn random(rng: &mut Rng, peer: Peer) -> Self {
        Self {
            context: rng.u32(..CONTEXTS),
            source: rng.bool().then_some(peer),
            tag: rng.u64(..TAGS),
            ignore: pick(rng, &[0, 0, 1, u64::MAX]),
        }
    }

    pub fn anything(context: u32) -> Self {
        Self { context, source: None, tag: 0, ignore: u64::MAX }
    }

    pub fn selector(self) -> Selector {
        let selector = Selector::new(self.tag).ignore(self.ignore).context(self.context);
        self.source.map_or(selector, |peer| selector.source(peer))
    }
}

#[derive(Debug)]
struct Receive {
    host: usize,
    wish: Wish,
    /// Counts of completions: when it was cancelled, and when it ended.
    cancelled_at: Option<u64>,
    ended_at: Option<u64>,
    /// Whether its host was restarted, so that it may have matched without our hearing of it.
    is_lost: bool,
}

impl Receive {
    fn fits(&self, letter: &Letter) -> bool {
        let Wish { context, source, tag, ignore } = self.wish;
        (self.host, context) == (letter.stream.to, letter.context)
            && source.is_none_or(|peer| Stream::from(self.host, peer) == letter.stream)
            && (tag ^ letter.tag) & !ignore == 0
    }
}

/// Both are in the order of their calls.
#[derive(Default)]
pub struct Matches {
    letters: Vec<Letter>,
    receives: Vec<Receive>,
    completions: u64,
}

impl Matches {
    /// The next letter's index, which it carries as its immediate data.
    pub fn envelope(&self, letter: &Letter) -> (usize, Envelope) {
        let id = self.letters.len();
        let envelope = Envelope::new(letter.tag).context(letter.context).immediate(id as u64);
        (id, if letter.synchronous { envelope.synchronous() } else { envelope })
    }

    pub fn accept(&mut self, letter: Letter, number: u64) {
        self.letters.push(Letter { number, ..letter });
    }

    pub fn sent(&mut self, id: usize) {
        self.letters[id].sent_after = Some(self.receives.len());
    }

    pub fn post(&mut self, host: usize, wish: Wish) -> usize {
        self.receives.push(Receive {
            host,
            wish,
            cancelled_at: None,
            ended_at: None,
            is_lost: false,
        });
        self.receives.len() - 1
    }

    pub fn cancel(&mut self, receive: usize) {
        self.receives[receive].cancelled_at = Some(self.completions);
    }

    pub fn restart(&mut self, host: usize) {
        self.receives.iter_mut().for_each(|receive| receive.is_lost |= receive.host == host);
    }

    pub fn pair(&mut self, index: usize, status: Status) {
        let (receive, letter) =
            (&self.receives[index], &mut self.letters[status.immediate as usize]);
        assert!(receive.fits(letter), "{receive:?} got {letter:?}");
        let stream = Stream::from(receive.host, status.source);
        assert_eq!((stream, status.tag, status.len), (letter.stream, letter.tag, letter.len));
        let first = *letter.receive.get_or_insert(index);
        assert_eq!(first, index, "{letter:?} came twice");
    }

    pub fn complete(&mut self, index: usize, completion: &Completion) {
        self.completions += 1;
        let (receive, outcome) = (&mut self.receives[index], &completion.outcome);
        receive.ended_at = Some(self.completions);
        assert_eq!(receive.cancelled_at.is_some(), *outcome == Outcome::Cancelled, "{outcome:?}");
        if let Outcome::Received(status) | Outcome::Truncated(status) = *outcome {
            let (id, room) = (status.immediate as usize, completion.buffer.len());
            assert_eq!(matches!(outcome, Outcome::Truncated(_)), room < status.len);
            assert!(
                completion.data() == payload(id, status.len.min(room)),
                "{status:?} is garbled"
            );
            self.pair(index, status);
            self.letters[id].is_delivered = true;
        }
    }

    pub fn audit(&self, ledger: &Ledger) {
        for (id, letter) in self.letters.iter().enumerate() {
            let is_vouched_for = ledger.is_vouched_for(letter.stream, letter.number);
            assert!(
                letter.is_delivered || !is_vouched_for,
                "Down claims {letter:?}, which is lost"
            );
            let Some(index) = letter.receive else { continue };
            let receive = &self.receives[index];
            let waited = letter.sent_after.is_none_or(|posted| index < posted);
            assert!(waited || !letter.synchronous, "{letter:?} was done before its match");

            let rivals = self.letters[..id].iter().filter(|it| it.stream == letter.stream);
            for earlier in rivals.filter(|earlier| receive.fits(earlier)) {
                assert!(earlier.receive < Some(index), "{letter:?} overtook {earlier:?}");
            }
            for older in self.receives[..index].iter().filter(|it| !it.is_lost && it.fits(letter)) {
                let still_waited =
                    older.cancelled_at.zip(receive.ended_at).is_some_and(|(a, b)| a >= b);
                assert!(!still_waited, "{letter:?} passed over {older:?}");
            }
        }
    }
}

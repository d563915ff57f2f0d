//! A random program for every host, which uses all of messaging and checks what comes back.

mod actions;
mod ledger;
mod matches;

use std::collections::HashMap;

use fastrand::Rng;
use spinwire_dataplane::base::{Cause, Counter, MICROSECOND, Nanos, Peer};
use spinwire_dataplane::protocol::{Claim, Event, Message, Operation, Outcome};
use spinwire_dataplane::wire::MAX_RECORD;
use spinwire_dataplane::worker::{Core, Sender};

use crate::host::Host;
use ledger::{Ledger, Stream};
use matches::Matches;

/// A message here is answered on the next channel.
const ASKING: u8 = 0;
const CHANNELS: u8 = 4;

/// What an operation was started for.
enum Purpose {
    Send { len: usize, tagged: Option<usize> },
    Receive(usize),
}

#[derive(Default)]
struct Program {
    /// Actions yet to be taken.
    budget: u32,
    next_action: Nanos,
    /// The handler puts every message back until then.
    deaf_until: Nanos,
    /// Grows while nothing happens, so that a long wait costs few polls.
    tick: Nanos,
    operations: HashMap<Operation, (Peer, Purpose)>,
    posted: Vec<Operation>,
    claims: Vec<(Claim, usize)>,
}

#[derive(Clone, Copy, Debug)]
pub struct Style {
    /// The longest pause between two actions.
    pub gap: Nanos,
    pub largest: usize,
    /// The chance that the handler puts a message back.
    pub put_back: f64,
}

pub struct Workload {
    /// Whether to take every message, and cause no more trouble.
    pub is_settling: bool,
    style: Style,
    rng: Rng,
    programs: Vec<Program>,
    ledger: Ledger,
    matches: Matches,
}

impl Workload {
    pub fn new(rng: Rng, hosts: usize, style: Style) -> Self {
        Self {
            is_settling: false,
            style,
            rng,
            programs: (0..hosts).map(|_| Program::default()).collect(),
            ledger: Ledger::default(),
            matches: Matches::default(),
        }
    }

    pub fn allow(&mut self, actions: u32) {
        self.programs.iter_mut().for_each(|program| program.budget = actions);
    }

    pub fn has_actions_left(&self) -> bool {
        self.programs.iter().any(|program| program.budget > 0)
    }

    /// The host has lost all that it had.
    pub fn restart(&mut self, index: usize) {
        let budget = self.programs[index].budget;
        self.programs[index] = Program { budget, ..Program::default() };
        self.ledger.restart(index);
        self.matches.restart(index);
    }

    pub fn turn(&mut self, index: usize, host: &mut Host) {
        let now = host.now;
        let mut worked = host.poll(|sender, message| self.handle(index, now, sender, message));
        if self.programs[index].budget > 0 && now >= self.programs[index].next_action {
            self.programs[index].budget -= 1;
            self.programs[index].next_action =
                now + crate::spread(&mut self.rng, 0, self.style.gap);
            self.act(index, host);
            worked = true;
        }
        if self.is_settling {
            worked |= self.take_unexpected(index, host);
        }
        self.collect(index, host);
        self.check_bounds(host);
        for peer in host.peers.clone().into_iter().flatten() {
            let handled = host.core(|core| core.status(peer).progress.handled);
            self.ledger.check_handled(Stream::to(index, peer), handled);
        }
        let program = &mut self.programs[index];
        program.tick = if worked { MICROSECOND } else { 2 * program.tick.min(1 << 20) + 1 };
        host.wake_in(program.tick);
        if program.budget > 0 {
            host.wake_in(program.next_action.saturating_sub(now));
        }
    }

    fn handle(&mut self, index: usize, now: Nanos, sender: &mut Sender<'_>, message: Message<'_>) {
        let (peer, channel) = (message.peer(), message.channel());
        let stream = Stream::from(index, peer);
        self.ledger.check_next(stream, channel, message.data());
        let may_refuse = !self.is_settling;
        if may_refuse
            && (now < self.programs[index].deaf_until || self.rng.f64() < self.style.put_back)
        {
            return message.put_back();
        }
        if channel == ASKING {
            let len = self.rng.usize(..600);
            if !self.send_active(index, sender, peer, ASKING + 1, len)
                && may_refuse
                && self.rng.bool()
            {
                return message.put_back();
            }
        }
        self.ledger.hand_over(stream, channel);
        if self.rng.u8(..8) == 0 {
            let (mut vector, copy) = (vec![0; self.rng.usize(..200)], message.data().to_vec());
            message.move_into(&mut vector);
            assert!(vector == copy, "a message is moved whole");
        }
    }

    fn collect(&mut self, index: usize, host: &mut Host) {
        while let Some(event) = host.core(|core| core.next_event()) {
            if let Event::Down { peer, failure, handled, sent, untaken, .. } = event {
                assert_ne!(failure.cause(), Cause::Protocol, "{failure}");
                self.ledger.down(Stream::to(index, peer), handled, sent, untaken);
            }
        }
        while let Some(completion) = host.core(|core| core.next_completion()) {
            let program = &mut self.programs[index];
            program.posted.retain(|&posted| posted != completion.operation);
            let (peer, purpose) =
                program.operations.remove(&completion.operation).expect("one completion each");
            match (purpose, &completion.outcome) {
                (Purpose::Receive(receive), _) => self.matches.complete(receive, &completion),
                (Purpose::Send { len, tagged }, outcome) => {
                    assert_eq!(completion.buffer.len(), len, "a send gives its buffer back");
                    if *outcome == Outcome::Sent {
                        tagged.into_iter().for_each(|message| self.matches.sent(message));
                    } else {
                        let failure = host.core(|core| core.status(peer).failure);
                        assert!(failure.is_some(), "a send to a live peer ended in {outcome:?}");
                    }
                }
            }
        }
    }

    fn check_bounds(&self, host: &mut Host) {
        let (limits, peers) = (host.setup.limits, host.peers.len() - 1);
        host.core(|core| core.update_gauges());
        assert!(host.count(Counter::UnexpectedMessages) <= limits.unexpected_messages as u64);
        host.core(|Core { cx, .. }| {
            assert!(cx.io.network.held_packets() <= limits.held_packets + peers);
            assert!(cx.copies.used() <= limits.copy_bytes);
            assert!(cx.landings.used() <= limits.copy_bytes + limits.unexpected_bytes);
            assert!(cx.backlog_bytes <= limits.copy_bytes + MAX_RECORD);
        });
    }

    /// Cancels the receives that nothing has matched.
    pub fn cancel_all(&mut self, index: usize, host: &mut Host) {
        for operation in self.programs[index].posted.clone() {
            self.cancel(index, host, operation);
        }
        self.collect(index, host);
    }

    /// What is yet to happen before all is delivered, if anything is.
    pub fn outstanding(&self, hosts: &mut [Host]) -> Option<String> {
        for (index, (host, program)) in hosts.iter_mut().zip(&self.programs).enumerate() {
            if program.budget > 0 || !program.claims.is_empty() {
                return Some(format!("host {index} has actions left"));
            }
            for peer in host.peers.clone().into_iter().flatten() {
                let standing = host.core(|core| core.status(peer));
                let progress = standing.progress;
                if standing.link.is_none() {
                    return Some(format!("host {index} has no link to {peer}"));
                } else if !standing.is_delivered || progress.handled < progress.sent {
                    return Some(format!("host {index} is at {progress:?} with {peer}"));
                }
            }
        }
        None
    }

    /// The checks that need the whole history, once every connection has ended.
    pub fn audit(&self) {
        assert!(self.programs.iter().all(|it| it.operations.is_empty()), "every operation ends");
        self.matches.audit(&self.ledger);
    }
}

//! Letting small sends that come in a row share UDP packets, for a caller that cannot batch them.
//!
//! A *burst* is two or more sends with no poll and no pause between them. Its later sends are held
//! until the next poll, but only if the program's recent bursts were each followed by a poll at once.
//! So a program that sends and then computes is never held. For one that changes its habit, an alarm
//! has the control thread send what is held, and the habit then has to last twice as long to count.

use std::time::Duration;

use super::{Core, datagrams};
use crate::base::{Counter, MICROSECOND, Nanos, Peer};
use crate::link::LinkKind;

/// Larger messages have little to gain.
const LARGEST: usize = 2048;
/// Packets in flight to a peer beyond which a send comes here. Requests and replies never do.
const LONE_PACKETS: usize = 2;
/// A longer pause ends a burst, and a burst that goes on lets its packets go this often.
const PAUSE: Nanos = 50 * MICROSECOND;
const ALARM_AFTER: Duration = Duration::from_micros(200);
/// The bounds on how many bursts in a row make a habit, and how many good holds halve that.
const SHORTEST_HABIT: u32 = 4;
const LONGEST_HABIT: u32 = 1024;
const HOLDS_TO_FORGIVE: u32 = 32;

/// Has the control thread call [`Rescue::flush`](super::Rescue::flush).
pub trait Alarm: Send {
    /// Rings after each `period` from now on, or never for zero.
    fn set(&self, period: Duration);
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Send,
    Hold,
    /// The program has paused while sends were held.
    Flush,
    /// What is held has waited long enough, and this send starts the next hold.
    FlushAndHold,
}

pub struct Coalescer {
    alarm: Box<dyn Alarm>,
    /// Since the last poll.
    last_send: Option<Nanos>,
    is_burst: bool,
    held_since: Option<Nanos>,
    /// Bursts in a row that a poll has followed at once, and how many of those allow a hold.
    prompt_bursts: u32,
    habit: u32,
    good_holds: u32,
}

impl Coalescer {
    fn new(alarm: Box<dyn Alarm>) -> Self {
        let (last_send, is_burst, held_since, prompt_bursts, good_holds) = Default::default();
        Self {
            alarm,
            last_send,
            is_burst,
            held_since,
            prompt_bursts,
            habit: SHORTEST_HABIT,
            good_holds,
        }
    }

    fn on_send(&mut self, now: Nanos) -> Verdict {
        if self.last_send.is_some_and(|last| now.saturating_sub(last) > PAUSE) {
            let was_holding = self.held_since.is_some();
            self.end_burst(false);
            if was_holding {
                return Verdict::Flush;
            }
        }
        self.is_burst = self.last_send.replace(now).is_some();
        let verdict = match self.held_since {
            Some(since) if now.saturating_sub(since) <= PAUSE => return Verdict::Hold,
            Some(_) => Verdict::FlushAndHold,
            None if self.is_burst && self.prompt_bursts >= self.habit => Verdict::Hold,
            None => return Verdict::Send,
        };
        self.held_since = Some(now);
        self.alarm.set(ALARM_AFTER);
        verdict
    }

    /// After all that was held has left.
    #[inline]
    pub(super) fn on_poll(&mut self, now: Nanos) {
        if let Some(last) = self.last_send {
            self.end_burst(now.saturating_sub(last) <= PAUSE);
        }
    }

    #[inline(never)]
    fn end_burst(&mut self, is_prompt: bool) {
        self.last_send = None;
        if std::mem::take(&mut self.is_burst) {
            self.prompt_bursts = if is_prompt { self.prompt_bursts.saturating_add(1) } else { 0 };
        }
        if self.held_since.take().is_none() {
            return;
        }
        self.alarm.set(Duration::ZERO);
        self.good_holds = if is_prompt { (self.good_holds + 1) % HOLDS_TO_FORGIVE } else { 0 };
        if !is_prompt {
            self.habit = (2 * self.habit).min(LONGEST_HABIT);
        } else if self.good_holds == 0 {
            self.habit = (self.habit / 2).max(SHORTEST_HABIT);
        }
    }
}

impl Core {
    pub fn coalesce_sends(&mut self, alarm: Box<dyn Alarm>) {
        self.coalescer.get_or_insert_with(|| Coalescer::new(alarm).into());
        self.cx.io.network.lone_packets = LONE_PACKETS;
    }
}

/// Calls `send` for `len` bytes to `peer`, as in a batch if they are to be held.
#[inline(always)]
pub(super) fn around<T>(
    core: &mut Core,
    peer: Peer,
    len: usize,
    send: impl FnOnce(&mut Core) -> T,
) -> T {
    let holds = core.coalescer.is_some() && holds(core, peer, len);
    core.cx.io.network.corked |= holds;
    let sent = send(core);
    core.cx.io.network.corked &= !holds;
    sent
}

#[inline(never)]
fn holds(core: &mut Core, peer: Peer, len: usize) -> bool {
    let Core { coalescer: Some(coalescer), peers, cx, .. } = core else { return false };
    let link = peers.session(peer).and_then(|it| it.endpoint.conduit.link(&cx.io));
    if len > LARGEST || link != Some(LinkKind::Udp) || cx.io.network.corked {
        return false;
    }
    // So that the next poll ends the burst.
    cx.io.wake_at = 0;
    let verdict = coalescer.on_send(cx.io.read_clock());
    if matches!(verdict, Verdict::Flush | Verdict::FlushAndHold) {
        datagrams::service_urgent(core);
    }
    matches!(verdict, Verdict::Hold | Verdict::FlushAndHold)
}

/// The alarm has rung.
pub(super) fn flush(core: &mut Core) {
    let Some(coalescer) = core.coalescer.as_mut().filter(|it| it.held_since.is_some()) else {
        return;
    };
    coalescer.end_burst(false);
    core.cx.io.counters.bump(Counter::CoalescingTimeouts);
    core.cx.io.read_clock();
    datagrams::service_urgent(core);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    use super::*;

    impl Alarm for Arc<AtomicBool> {
        fn set(&self, period: Duration) {
            self.store(!period.is_zero(), Relaxed);
        }
    }

    struct Program {
        coalescer: Coalescer,
        is_alarm_set: Arc<AtomicBool>,
        now: Nanos,
    }

    impl Program {
        fn new() -> Self {
            let is_alarm_set = Arc::<AtomicBool>::default();
            Self { coalescer: Coalescer::new(Box::new(is_alarm_set.clone())), is_alarm_set, now: 0 }
        }

        /// Sends once a microsecond, computes, and polls. Returns how many sends were held.
        fn turn(&mut self, sends: usize, computing: Nanos) -> usize {
            let mut held = 0;
            for _ in 0..sends {
                self.now += MICROSECOND;
                held += usize::from(self.coalescer.on_send(self.now) != Verdict::Send);
                assert_eq!(self.is_alarm_set.load(Relaxed), held > 0);
            }
            self.now += computing;
            self.coalescer.on_poll(self.now);
            assert!(!self.is_alarm_set.load(Relaxed));
            held
        }

        fn with_habit() -> Self {
            let mut program = Self::new();
            (0..SHORTEST_HABIT).for_each(|_| assert_eq!(program.turn(64, 0), 0));
            program
        }
    }

    const LONG: Nanos = 1000 * MICROSECOND;

    #[test]
    fn bursts_that_end_in_a_poll_are_held_but_a_lone_send_is_not() {
        let mut program = Program::with_habit();
        assert_eq!([64, 1, 1, 64].map(|sends| program.turn(sends, 0)), [63, 0, 0, 63]);
    }

    #[test]
    fn a_program_that_computes_after_its_bursts_is_never_held() {
        let mut program = Program::new();
        for _ in 0..100 {
            (0..10).for_each(|_| assert_eq!(program.turn(1, 0), 0));
            assert_eq!(program.turn(64, 0) + program.turn(64, LONG), 0);
        }
    }

    #[test]
    fn one_that_computes_after_every_twentieth_is_soon_held_no_more() {
        let mut program = Program::new();
        let mut round = || {
            (0..19).for_each(|_| _ = program.turn(64, 0));
            program.turn(64, LONG) > 0
        };
        assert_eq!((0..100).filter(|_| round()).count(), 3);
    }

    #[test]
    fn rare_mishaps_are_forgiven() {
        let mut program = Program::with_habit();
        for _ in 0..20 {
            assert!(program.turn(64, LONG) > 0);
            assert_eq!((0..100).filter(|_| program.turn(64, 0) == 0).count(), 8);
        }
    }

    #[test]
    fn a_long_burst_or_a_pause_lets_go_of_what_is_held() {
        let Program { mut coalescer, now, is_alarm_set } = Program::with_habit();
        let verdicts = [0, 1, 30, 60, 61, 120].map(|at| coalescer.on_send(now + at * MICROSECOND));
        use Verdict::*;
        assert_eq!(verdicts, [Send, Hold, Hold, FlushAndHold, Hold, Flush]);
        assert!(!is_alarm_set.load(Relaxed));
    }
}

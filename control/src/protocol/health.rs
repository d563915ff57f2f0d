//! Judging one peer from its heartbeats and from the worker's vitals.
//!
//! A peer is looked at ten times in each timeout. The thresholds fall short of the timeout by what
//! that sampling can hide, so that a failure is reported within it.

use std::mem::replace;

use spinwire_dataplane::base::{MILLISECOND, NEVER, Nanos};
use spinwire_dataplane::worker::{Blockage, Vitals};

use super::message::Heartbeat;

const LOOKS: Nanos = 10;
/// NAT and firewalls forget a flow of UDP after as little as 30 s, and their clocks run while ours is stopped.
const LONGEST_STEP: Nanos = 3000 * MILLISECOND;
/// For how many looks a peer may yet answer after a sign that it has gone. A firewall on one rail
/// sends the same ICMP error.
const LOOKS_AFTER_SIGN: Nanos = 2;

/// A connection's timeout.
#[derive(Clone, Copy)]
pub struct Timeout {
    pub span: Nanos,
    /// Whether silence for that long is death. The peer may only be stopped.
    pub is_fatal: bool,
}

/// How a worker is being looked after.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attention {
    /// When its owner was last known to poll, if it has stopped.
    pub unattended_since: Option<Nanos>,
    /// Whether rescue cannot run it either.
    pub occupied: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Rest,
    Ping { everywhere: bool },
    DeclareDead,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Finding {
    Stalled,
    Resumed,
    Unreachable(Diagnosis),
}

/// Something that has come in place of the peer's answer, without proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    ClosedPort,
    /// Another node answers where it was.
    Stranger,
    /// Its node no longer has the connection.
    Forgotten,
}

/// What got through on the data link while nothing of ours was acknowledged.
#[derive(Debug, PartialEq, Eq)]
pub struct Diagnosis {
    pub blockage: Blockage,
    pub it_hears_us: bool,
    pub we_hear_it: bool,
}

#[derive(Default)]
pub struct Health {
    looked_at: Nanos,
    /// When silence began to count.
    heard_at: Nanos,
    answered_at: Nanos,
    data_heard: u64,
    pings_sent: u64,
    last_pong: u64,
    last_ping: u64,
    /// The peer's last word on how long its worker has not been polled, if for too long.
    stalled: Option<Nanos>,
    stuck: Option<Stuck>,
    /// The first sign that it has gone, if nothing has been heard of it since.
    suspicion: Option<(Nanos, Sign)>,
}

struct Stuck {
    since: Nanos,
    progress: u64,
    /// What each end had heard of the other at the first pong since: the peer, and we.
    heard: Option<(u64, u64)>,
}

impl Health {
    pub fn new(now: Nanos) -> Self {
        Self { looked_at: now, heard_at: now, answered_at: now, ..Self::default() }
    }

    /// For a connection that was dormant.
    pub fn resumed(now: Nanos, pings_sent: u64, last_ping: u64) -> Self {
        Self { pings_sent, last_pong: pings_sent, last_ping, ..Self::new(now) }
    }

    /// All that must be kept of a peer that is under no suspicion.
    pub fn last_ping_if_at_rest(&self) -> Option<u64> {
        (self.stalled.is_none() && self.stuck.is_none()).then_some(self.last_ping)
    }

    /// Forgets silence that was measured against another timeout.
    pub fn restart(&mut self, now: Nanos) {
        (self.looked_at, self.heard_at, self.stuck) = (now, now, None);
    }

    /// The peer has shown life at some time since the last look.
    pub fn note_pulse(&mut self) {
        self.heard_at = self.heard_at.max(self.looked_at);
    }

    pub fn note_sign(&mut self, now: Nanos, sign: Sign) {
        let (_, kept) = self.suspicion.get_or_insert((now, sign));
        // A port is closed for a while before another node takes it.
        if *kept == Sign::ClosedPort {
            *kept = sign;
        }
    }

    pub fn sign(&self) -> Option<Sign> {
        self.suspicion.map(|(_, sign)| sign)
    }

    /// Whether the peer is newly found to have been silent for a timeout that is not fatal.
    pub fn stalls_in_silence(&mut self, now: Nanos, timeout: Nanos) -> bool {
        let is_new = self.stalled.is_none() && now >= self.heard_at + timeout;
        if is_new {
            self.stalled = Some(timeout);
        }
        is_new
    }

    /// Whether anything has come from the peer since the handshake.
    pub fn is_confirmed(&self) -> bool {
        self.data_heard != 0 || self.last_pong != 0 || self.last_ping != 0
    }

    pub fn look(
        &mut self,
        now: Nanos,
        timeout: Timeout,
        watched: bool,
        vitals: &Vitals,
        own: Attention,
    ) -> Action {
        let previous = replace(&mut self.looked_at, now);
        let heard = vitals.heard();
        if replace(&mut self.data_heard, heard) != heard {
            (self.heard_at, self.suspicion) = (self.heard_at.max(previous), None);
        }
        let progress = vitals.progress();
        if vitals.blockage().is_none() || own.occupied {
            self.stuck = None;
        } else if self.stuck.as_ref().is_none_or(|stuck| stuck.progress != progress) {
            self.stuck = Some(Stuck { since: now, progress, heard: None });
        }
        if !watched && !vitals.is_awaited() && self.stalled.is_none() && self.stuck.is_none() {
            (self.heard_at, self.last_pong, self.suspicion) = (now, self.pings_sent, None);
            return Action::Rest;
        }
        if now >= self.deadline(timeout) {
            return Action::DeclareDead;
        }
        let everywhere = self.last_pong != self.pings_sent;
        self.pings_sent += 1;
        Action::Ping { everywhere }
    }

    /// Anyone who sees the traffic can forge a sign, so one ends a connection only where silence never does.
    fn deadline(&self, Timeout { span, is_fatal }: Timeout) -> Nanos {
        if is_fatal {
            return self.heard_at + span - span / (2 * LOOKS);
        }
        self.suspicion.map_or(NEVER, |(since, _)| since + LOOKS_AFTER_SIGN * span / LOOKS)
    }

    /// Looks fall on a grid, so that one wake of the control thread serves every peer.
    pub fn next_look(&self, timeout: Timeout, action: &Action) -> Nanos {
        let step = (timeout.span / LOOKS).min(LONGEST_STEP);
        let (step, deadline) = match action {
            Action::Ping { everywhere: true } => (step / 2, self.deadline(timeout)),
            Action::Ping { everywhere: false } => (step, self.deadline(timeout)),
            _ => (step, NEVER),
        };
        (self.looked_at + 1).next_multiple_of(step).min(deadline)
    }

    pub fn sequence(&self) -> u64 {
        self.pings_sent
    }

    /// Returns whether the ping is new.
    pub fn hear_ping(&mut self, now: Nanos, ping: &Heartbeat) -> bool {
        let is_new = ping.sequence > self.last_ping;
        if is_new {
            (self.last_ping, self.heard_at, self.suspicion) = (ping.sequence, now, None);
        }
        is_new
    }

    pub fn expects(&self, pong: &Heartbeat) -> bool {
        self.last_pong < pong.sequence && pong.sequence <= self.pings_sent
    }

    pub fn hear_pong(
        &mut self,
        now: Nanos,
        Timeout { span: timeout, is_fatal }: Timeout,
        pong: &Heartbeat,
        vitals: &Vitals,
    ) -> Option<Finding> {
        (self.last_pong, self.heard_at, self.suspicion) = (pong.sequence, now, None);
        // A peer that was silent may have been stopped, and then it could not acknowledge.
        let was_silent = now - replace(&mut self.answered_at, now) > timeout / 2;
        // One that is stepped in a debugger is never silent for long, but it answers late.
        let is_late = !is_fatal && pong.sequence < self.pings_sent;
        if pong.occupied
            || is_late
            || was_silent && self.stuck.as_ref().is_some_and(|it| now - it.since > timeout / 2)
        {
            self.stuck = None;
        }
        if let Some(diagnosis) = self.diagnose(now, timeout, pong, vitals) {
            return Some(Finding::Unreachable(diagnosis));
        }
        match self.stalled {
            Some(before) if pong.unattended < before => {
                self.stalled = None;
                Some(Finding::Resumed)
            }
            _ if pong.unattended >= timeout => {
                self.stalled.replace(pong.unattended).is_none().then_some(Finding::Stalled)
            }
            _ => None,
        }
    }

    fn diagnose(
        &mut self,
        now: Nanos,
        timeout: Nanos,
        pong: &Heartbeat,
        vitals: &Vitals,
    ) -> Option<Diagnosis> {
        let stuck = self.stuck.as_mut().filter(|stuck| stuck.progress == vitals.progress())?;
        let (theirs, ours) = *stuck.heard.get_or_insert((pong.heard, vitals.heard()));
        let blockage = vitals.blockage()?;
        (now - stuck.since >= timeout - 2 * timeout / LOOKS).then(|| Diagnosis {
            blockage,
            it_hears_us: pong.heard != theirs,
            we_hear_it: vitals.heard() != ours,
        })
    }
}

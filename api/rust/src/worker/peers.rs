//! Making, watching and ending connections.

use std::io::ErrorKind;
use std::net::ToSocketAddrs;
use std::time::{Duration, Instant};

use spinwire_control::settings::Values;
use spinwire_dataplane::base::new_failure;
use spinwire_dataplane::wire::Drain;
use spinwire_dataplane::worker::PeerStatus;

use super::Worker;
use crate::{
    Address, Cause, Dial, DialOptions, Error, Failure, LinkKind, Peer, Progress, Rail, SendError,
};

/// Two ends that both close and take nothing more give up after this long.
const STANDOFF: Duration = Duration::from_secs(1);

/// How often a name is looked up again while it is dialled.
const LOOK_UP_EVERY: Duration = Duration::from_millis(500);

impl Worker {
    /// The handle for the worker at `address`. Contact is made when it is first needed, and
    /// messages sent meanwhile wait for it. The same worker always gives the same live handle.
    pub fn peer(&mut self, address: &Address) -> Result<Peer, Error> {
        let peer = self.link.peer(address)?;
        self.know(peer)
    }

    /// From now on, [`peer`](Self::peer) goes on giving the handle of a connection that has ended, so
    /// that a receive can name a sender that left before its address was known. Each such handle takes
    /// memory until [`forget_ended`](Self::forget_ended).
    pub fn remember_ended(&mut self) {
        self.link.remember_ended();
    }

    /// Makes the address of a peer that is [`Down`](crate::Event::Down) give a new handle again.
    pub fn forget_ended(&mut self, peer: Peer) {
        self.link.forget_ended(peer);
    }

    /// Connects to the worker at `address` now, so that the first message is as fast as any.
    /// Both ends watch the connection from then on. It polls meanwhile, up to the peer timeout.
    pub fn connect(&mut self, address: &Address) -> Result<Peer, Error> {
        let peer = self.peer(address)?;
        // This wakes both ends of a connection that is dormant.
        self.keep_warm(peer);
        self.link.connect(peer)?;
        self.wait_for_handshake(peer, Duration::MAX).map(|_| peer)
    }

    /// Connects to the node that [listens](crate::Node::listen) at `address`, by proving the key.
    /// It keeps trying for the peer timeout, so the two ends can start in either order.
    /// It tries every address of a name, and looks that up again meanwhile.
    /// [`start_dial`](Self::start_dial) does not block.
    pub fn dial(&mut self, address: impl ToSocketAddrs) -> Result<Peer, Error> {
        let look_up = || address.to_socket_addrs().map(Vec::from_iter);
        let (start, timeout) =
            (Instant::now(), Values::of(self.link.node().settings()).peer_timeout);
        let endpoints = loop {
            match look_up() {
                Err(error)
                    if error.kind() != ErrorKind::InvalidInput && start.elapsed() < timeout =>
                {
                    let until = Instant::now() + LOOK_UP_EVERY.min(timeout / 4);
                    self.wait_politely(|it| {
                        it.poll().map(|_| (Instant::now() >= until).then_some(()))
                    })?;
                }
                found => break found.map_err(Error::Resolve)?,
            }
        };
        let peer = self.link.dial(&endpoints)?;
        self.know(peer)?;
        loop {
            let outcome = self.wait_for_handshake(peer, LOOK_UP_EVERY);
            if matches!(outcome, Err(Error::Interrupted)) {
                self.abort(peer);
            }
            let withdraw = |_: &Error| _ = self.driver.core(|core| core.withdraw_down(peer));
            if let Some(peer) = outcome.inspect_err(withdraw)? {
                return Ok(peer);
            }
            look_up().iter().for_each(|endpoints| self.link.dial_also(peer, endpoints));
        }
    }

    /// Starts to [`dial`](Self::dial) one `host:port` or a [list](DialOptions), and returns at once. Other
    /// threads look the names up and make the calls.
    ///
    /// Polls then bring an [`Event::Up`](crate::Event::Up) that has the dial and the peer, or an
    /// [`Event::DialFailed`](crate::Event::DialFailed). With [`redial`](DialOptions::redial), each
    /// `Down` of that peer is followed by the `Up` of a new one.
    pub fn start_dial(&mut self, options: impl Into<DialOptions>) -> Result<Dial, Error> {
        let add = |redials| self.driver.core(|core| core.dials.add(redials));
        Ok(self.link.start_dial(options.into(), add)?.ok_or(SendError::Unusable)?)
    }

    /// Ends a dial, which adds no event from now on. A connection that is up stays so, but is not made
    /// again. Closing or aborting a connection that is up also ends its dial.
    pub fn stop_dial(&mut self, dial: Dial) {
        self.driver.core(|core| core.stop_dial(dial));
    }

    fn know(&mut self, peer: Peer) -> Result<Peer, Error> {
        self.driver.core(|core| core.peers.know(peer)).ok_or(SendError::Unusable)?;
        Ok(peer)
    }

    /// Gives the peer if it is up within `patience`. The control thread ends the attempt when its time is up.
    fn wait_for_handshake(
        &mut self,
        peer: Peer,
        patience: Duration,
    ) -> Result<Option<Peer>, Error> {
        let start = Instant::now();
        let outcome = self.wait_politely(|driver| {
            driver.poll()?;
            driver.core(|core| match core.status(peer) {
                PeerStatus { link: Some(_), .. } => Some(Ok(Some(peer))),
                // It came, said what it had to say and left, all between two polls.
                PeerStatus { was_up: true, failure: Some(failure), .. }
                    if failure.cause() == Cause::Closed =>
                {
                    Some(Ok(Some(peer)))
                }
                PeerStatus { failure: Some(failure), .. } => Some(Err(failure)),
                _ => (start.elapsed() >= patience).then_some(Ok(None)),
            })
        });
        Ok(outcome??)
    }

    fn status(&mut self, peer: Peer) -> PeerStatus {
        self.driver.core(|core| core.status(peer)).unwrap_or_default()
    }

    /// The link that carries the peer's messages, while it is connected.
    pub fn link(&mut self, peer: Peer) -> Option<LinkKind> {
        self.status(peer).link
    }

    /// Whether the peer is connected, and its messages are encrypted. On shared memory they never are.
    pub fn is_encrypted(&mut self, peer: Peer) -> bool {
        let status = self.status(peer);
        status.link.is_some() && status.is_encrypted
    }

    /// The peer's rails, in the order by which events number them. Shared memory has none.
    pub fn rails(&mut self, peer: Peer) -> Vec<Rail> {
        let rails = self.driver.core(|core| core.rails(peer)).unwrap_or_default();
        let rail = |(port, is_up)| Rail { device: self.link.device(port).map(Into::into), is_up };
        rails.into_iter().map(rail).collect()
    }

    /// How many messages were accepted for the peer, and how many it is known to have handled.
    pub fn progress(&mut self, peer: Peer) -> Progress {
        self.status(peer).progress
    }

    /// The peer's name and whereabouts, for a log.
    pub fn describe(&self, peer: Peer) -> String {
        self.link.describe(peer)
    }

    /// For a peer that was gone before any contact: whether it is known to have died, and not closed.
    /// That can be known only on its host, by the file that it leaves for `spinwire stat`.
    pub fn has_died(&self, address: &Address) -> bool {
        self.link.node().knows_dead(address)
    }

    /// Gives one peer its own timeout, from 10 ms up, and watches it even while it is idle.
    pub fn set_peer_timeout(&mut self, peer: Peer, timeout: Duration) -> Result<(), Error> {
        // A peer that is watched is kept ready.
        self.driver.core(|core| core.wake(peer));
        Ok(self.link.set_timeout(peer, timeout)?)
    }

    /// Goes over the way that a message to the peer takes and delivers nothing, so that the next one
    /// after a silence finds it in the caches. Call it every 50 µs or so while waiting.
    ///
    /// On a network each call sends an empty packet. It does nothing unless the peer is connected.
    #[inline]
    pub fn keep_warm(&mut self, peer: Peer) {
        self.driver.core(|core| core.keep_warm(peer));
    }

    /// Polls until the peer's program has been handed every message sent so far, or has them
    /// waiting for a match. The peer then has the bytes of each that was copied, so this process may
    /// exit. A posted buffer is needed until its completion. It [flushes accesses](Self::flush_remote) too.
    pub fn flush(&mut self, peer: Peer, timeout: Duration) -> Result<(), Error> {
        self.check_interrupt()?;
        let timeout = self.flush_accesses(peer, timeout)?;
        let sent = self.progress(peer).sent;
        self.wait_on(peer, timeout, Drain::Copies, |status| status.flushed >= sent)
    }

    /// Whether the peer's program has been handed the messages up to `number`, or has them waiting
    /// for a match: a [`flush`](Self::flush) for a caller that polls by itself. If they are not
    /// known to be there the peer is asked, and an error means that they are in doubt for good.
    pub fn is_handled(&mut self, peer: Peer, number: u64) -> Result<bool, Failure> {
        let PeerStatus { flushed, failure, .. } = self.status(peer);
        if flushed >= number {
            return Ok(true);
        }
        self.driver.core(|core| core.inquire(peer, Drain::Copies));
        failure.map_or(Ok(false), Err)
    }

    /// Flushes, has the peer take the bytes of every large message, and closes the
    /// connection. It is closed even if that fails, and the error says what is in doubt.
    pub fn close(&mut self, peer: Peer, timeout: Duration) -> Result<(), Error> {
        // First, or a connection that fails meanwhile would be made again.
        self.driver.core(|core| core.stop_dial_of(peer));
        let accessed = self.flush_accesses(peer, timeout);
        // A denial does not keep the messages from being delivered.
        let left = match accessed {
            Err(Error::TimedOut(_) | Error::Interrupted) => Duration::ZERO,
            _ => *accessed.as_ref().unwrap_or(&timeout),
        };
        let settled = self.wait_on(peer, left, Drain::Closing, |status| {
            status.is_delivered && status.progress.handled == status.progress.sent
        });
        match settled {
            Ok(()) => self.disconnect(peer, Cause::Closed, "closed"),
            Err(_) => self.abort(peer),
        }
        self.link.await_requests();
        accessed.and(settled)
    }

    /// Returns the time that is left.
    fn flush_accesses(&mut self, peer: Peer, timeout: Duration) -> Result<Duration, Error> {
        let start = Instant::now();
        self.flush_remote(peer, timeout).map(|()| timeout.saturating_sub(start.elapsed()))
    }

    /// Ends the connection at once. Its operations fail, and the peer is told.
    pub fn abort(&mut self, peer: Peer) {
        self.disconnect(peer, Cause::Aborted, "aborted");
    }

    fn disconnect(&mut self, peer: Peer, cause: Cause, verb: &str) {
        let text = format!("this worker {verb} its connection to {}", self.describe(peer));
        self.link.forget(peer);
        self.driver.disconnect(peer, new_failure(cause, text));
    }

    fn wait_on(
        &mut self,
        peer: Peer,
        timeout: Duration,
        drain: Drain,
        is_done: impl Fn(&PeerStatus) -> bool,
    ) -> Result<(), Error> {
        let mut standoff: Option<(u64, Instant)> = None;
        let outcome = self.keep_waiting(timeout, |core| {
            let status = core.status(peer);
            match status.failure {
                Some(failure) if !status.is_known => return Some(Some(Err(failure))),
                _ if is_done(&status) => return Some(Some(Ok(()))),
                Some(failure) => return Some(Some(Err(failure))),
                None => core.inquire(peer, drain),
            }
            let is_mutual = drain == Drain::Closing && status.is_closing && !status.is_moving;
            standoff.take_if(|(handled, _)| !is_mutual || *handled != status.progress.handled);
            let since = is_mutual
                .then(|| standoff.get_or_insert((status.progress.handled, Instant::now())).1);
            since.is_some_and(|since| since.elapsed() >= STANDOFF).then_some(None)
        })?;
        let Some(Some(outcome)) = outcome else {
            let Progress { sent, handled, .. } = self.progress(peer);
            let state = if handled < sent {
                format!("is known to have handled {handled} of {sent} messages")
            } else {
                "has yet to receive a large or synchronous message".into()
            };
            let name = self.describe(peer);
            return Err(Error::TimedOut(match outcome {
                Some(_) => format!("{name} is closing too, and {state}; receive before you close"),
                None => format!(
                    "after {timeout:?}, {name} {state}; check that it polls and receives, or wait longer"
                ),
            }));
        };
        Ok(outcome?)
    }
}

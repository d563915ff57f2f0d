//! From a publisher to the subscribers of its group: there and back, or in a stream.
//!
//! Each end has a worker for this alone, so that the unicast that it is set against polls no group,
//! and the reverse. A ping-pong has a group and as many subscribers each way, and a message counts as
//! delivered once the last of them has it.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use quanta::Clock;
use spinwire::{Delivery, Group, Publisher, SendError, Subscriber, Worker};

use crate::order::{Done, Ready};
use crate::payload::Payload;
use crate::plan::Fanout;
use crate::session::Session;
use crate::tally::Tally;
use crate::timing::{PingPong, answer, time};
use crate::wait::Waiting;

const JOINING: Duration = Duration::from_secs(30);
/// Messages of a stream that one subscriber takes before the next has its turn.
const TAKEN_IN_A_TURN: u64 = 256;

/// One end's part, kept from round to round.
pub struct Fan {
    subscribers: Vec<Subscriber>,
    /// The follower of a stream has none.
    publisher: Option<Publisher>,
    pub worker: Worker,
    waiting: Waiting,
    payload: Payload,
    scratch: Vec<u8>,
}

/// One that another run on the same network is unlikely to have.
fn own_group() -> SocketAddr {
    let [low, high, ..] = (std::process::id() << 1).to_le_bytes();
    ([239, 192, high, low], 7500).into()
}

fn neighbour(group: SocketAddr) -> SocketAddr {
    let ip = match group.ip() {
        IpAddr::V4(ip) => IpAddr::V4((ip.to_bits() ^ 1).into()),
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() ^ 1).into()),
    };
    (ip, group.port()).into()
}

impl Fan {
    /// The one that the session has, or else a new one.
    fn take(session: &mut Session, fanout: Fanout, payload: Payload, leads: bool) -> Result<Self> {
        match session.fan.take() {
            Some(fan) => Ok(Self { payload, ..fan }),
            None => Self::open(session, fanout, payload, leads),
        }
    }

    fn open(session: &mut Session, fanout: Fanout, payload: Payload, leads: bool) -> Result<Self> {
        let [sending, hearing] = if leads {
            let group = session.group.map_or_else(own_group, Into::into);
            session.tell(&group)?;
            [group, neighbour(group)]
        } else {
            session.hear().map(|group| [neighbour(group), group])?
        }
        .map(Group::try_from);
        let (sending, hearing, mut worker) = (sending?, hearing?, session.node.worker()?);
        let count = if leads && fanout.stream { 0 } else { fanout.subscribers };
        let subscribers =
            (0..count).map(|_| worker.subscribe(hearing)).collect::<Result<_, _>>()?;
        let publisher = (leads || !fanout.stream).then(|| worker.publisher(sending)).transpose()?;
        session.tell(&Ready)?;
        let Ready = session.hear()?;
        if let Some(publisher) = publisher {
            worker.wait_for_subscribers(publisher, fanout.subscribers as usize, JOINING)?;
            // A new publisher holds on to its first messages for a moment.
            worker.flush_publisher(publisher, JOINING)?;
            let unicast = session.worker.link(session.peer).context("the other end has left")?;
            for link in worker.publisher_info(publisher)?.subscribers.iter().map(|it| it.link) {
                ensure!(
                    link == unicast,
                    "the group goes over {link}, and unicast over {unicast}; name one with --link"
                );
            }
        }
        let waiting = Waiting::new(session.is_crowded);
        Ok(Self { subscribers, publisher, worker, waiting, payload, scratch: payload.buffer() })
    }

    #[inline(never)]
    fn make_room(&mut self, error: SendError) -> Result<()> {
        ensure!(error == SendError::Busy, error);
        self.poll_in_silence()
    }

    /// Takes `count` messages with each subscriber.
    #[inline(never)]
    fn receive(&mut self, count: u64) -> Result<()> {
        let Self { subscribers, worker, waiting, payload, .. } = self;
        let mut taken = vec![0; subscribers.len()];
        while taken.iter().any(|&taken| taken < count) {
            waiting.until(|| {
                let mut work = worker.poll();
                for (subscriber, taken) in subscribers.iter_mut().zip(&mut taken) {
                    let (mut next, end) = (*taken, count.min(*taken + TAKEN_IN_A_TURN));
                    while next < end && take(worker, subscriber, *payload, next)? {
                        next += 1;
                    }
                    work += (next - std::mem::replace(taken, next)) as usize;
                }
                worker.idle(work);
                Ok((work > 0).then_some(()))
            })?;
        }
        Ok(())
    }

    /// Returns once the other end has said that it has all `count` messages.
    #[inline(never)]
    fn send(&mut self, session: &mut Session, count: u64) -> Result<()> {
        (0..count).try_for_each(|number| self.ping(number))?;
        let word = session.expect()?;
        loop {
            let work = self.worker.poll();
            if work == 0 && session.heard::<Done>(word)?.is_some() {
                return Ok(());
            }
            session.stay_awake(work)?;
        }
    }
}

/// Says whether the subscriber had a message, which must be the one of this `number`.
#[inline(always)]
fn take(
    worker: &mut Worker,
    subscriber: &mut Subscriber,
    payload: Payload,
    number: u64,
) -> Result<bool> {
    match worker.next_delivery(subscriber) {
        Some(Delivery::Message { data, .. }) => payload.check(data, number).map(|()| true),
        None | Some(Delivery::Joined { .. }) => Ok(false),
        Some(Delivery::Failed { failure, .. }) => Err(failure.clone().into()),
        Some(_) => bail!("message {number} will never come: its publisher has given us up"),
    }
}

impl PingPong for Fan {
    #[inline(always)]
    fn ping(&mut self, number: u64) -> Result<()> {
        let publisher = self.publisher.context("the follower of a stream cannot send")?;
        self.payload.write(&mut self.scratch, number);
        while let Err(error) = self.worker.publish(publisher, &self.scratch) {
            self.make_room(error)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn await_pong(&mut self, number: u64) -> Result<()> {
        let Self { subscribers, worker, waiting, payload, .. } = self;
        let mut served = 0;
        waiting.until(|| {
            let work = worker.poll();
            while let Some(subscriber) = subscribers.get_mut(served) {
                if !take(worker, subscriber, *payload, number)? {
                    worker.idle(work);
                    return Ok(None);
                }
                served += 1;
            }
            worker.idle(served);
            Ok(Some(()))
        })
    }

    fn poll_in_silence(&mut self) -> Result<()> {
        let work = self.worker.poll();
        self.worker.idle(work);
        Ok(())
    }
}

#[inline(never)]
pub fn lead(
    session: &mut Session,
    fanout: Fanout,
    payload: Payload,
    count: u64,
    clock: &Clock,
    tally: &mut Tally,
) -> Result<()> {
    let mut fan = Fan::take(session, fanout, payload, true)?;
    let Ready = session.hear()?;
    if fanout.stream {
        let start = Instant::now();
        fan.send(session, count)?;
        tally.count(count, start);
    } else {
        time(&mut fan, count, clock, tally)?;
        let Done = session.hear()?;
    }
    session.fan = Some(fan);
    Ok(())
}

#[inline(never)]
pub fn follow(session: &mut Session, fanout: Fanout, payload: Payload, count: u64) -> Result<()> {
    let mut fan = Fan::take(session, fanout, payload, false)?;
    session.tell(&Ready)?;
    if fanout.stream { fan.receive(count) } else { answer(&mut fan, count) }?;
    session.fan = Some(fan);
    session.tell(&Done)
}

//! Peers on shared memory and across a lossy cable come, talk, are stopped or killed, and go.
//! `SPINWIRE_TEST_SOAK` gives the seconds.

use std::time::{Duration, Instant};

use fastrand::Rng;
use spinwire::{Cause, Error, Event, Operation, Outcome, Peer, Selector, Settings};

use crate::host::Host;
use crate::process::{KEY, Process, Stage, alone, heap, memory};
use crate::support::{PATIENCE, accepted, with};
use crate::talker::{Talker, as_long_as_it_moves, bytes};

/// Longer than any stop, and than the pauses of a busy machine.
const TIMEOUT: Duration = Duration::from_secs(3);
const LARGEST: usize = 300_000;

fn tagged(number: usize) -> &'static [u8] {
    bytes(number, [8, 1000, 32_000, 40_000, LARGEST][number % 5])
}

/// Sends as many messages of each kind as it is told, and leaves without waiting for the hub.
fn visitor(stage: Stage) {
    let (mut talker, hub) = stage.join();
    let count = usize::from(stage.line.hear()[0]);
    for number in 0..count {
        talker.until(|it| it.offer(hub, number + 1).is_none());
        talker.until(|it| accepted(it.send_tagged(hub, 1, tagged(number))));
    }
    if count % 2 == 0 {
        talker.close(hub, PATIENCE).unwrap();
    }
}

struct Visit {
    process: Process,
    peer: Peer,
    count: usize,
    received: usize,
    receive: Option<Operation>,
    /// When it is to be killed or stopped, and then when it is to go on.
    strike_at: Option<Instant>,
    resume_at: Option<Instant>,
    is_killed: bool,
}

impl Visit {
    fn strike(&mut self, rng: &mut Rng) {
        let now = Instant::now();
        if self.resume_at.take_if(|at| now >= *at).is_some() {
            self.process.resume();
        } else if self.strike_at.take_if(|at| now >= *at).is_none() {
        } else if rng.bool() {
            self.process.kill();
            self.is_killed = true;
        } else {
            rustix::process::kill_process(self.process.pid(), rustix::process::Signal::STOP)
                .unwrap();
            self.resume_at = Some(now + Duration::from_millis(rng.u64(..500)));
        }
    }

    /// Takes the next tagged message if it is there. False once no more can come.
    fn receive(&mut self, hub: &mut Talker) -> bool {
        let selector = Selector::new(1).source(self.peer);
        let receive = *self
            .receive
            .get_or_insert_with(|| hub.post_receive(selector, vec![0; LARGEST]).unwrap());
        let Some(completion) = hub.completion_of(receive) else { return true };
        self.receive = None;
        if matches!(completion.outcome, Outcome::Failed(_)) {
            return false;
        }
        assert!(completion.data() == tagged(self.received), "{} is wrong", self.received);
        self.received += 1;
        true
    }

    fn judge(self, hub: &mut Talker) {
        let [failure] = &hub.failures(self.peer)[..] else { panic!("{:?}", hub.events) };
        assert!(self.is_killed || failure.cause() == Cause::Closed, "{failure}");
        if failure.cause() == Cause::Closed {
            assert_eq!([hub.received(self.peer), self.received], [self.count; 2]);
        }
        // A kill leaves whole messages behind one that was lost.
        while !matches!(
            hub.receive(Selector::any().source(self.peer), vec![], PATIENCE),
            Err(Error::Failed(_))
        ) || hub.probe(Selector::any().source(self.peer)).is_some()
        {}
        hub.forget(self.peer);
        if !self.is_killed {
            self.process.resume();
            self.process.finish();
        }
    }
}

fn round(hub: &mut Talker, hosts: &[Host; 2], settings: &Settings, rng: &mut Rng) {
    let visit = |index: usize| {
        let settings =
            with(settings.clone(), &[("link", ["shm", "udp"][index % 2]), ("idle", "park")]);
        let host = format!("--net={}", hosts[index % 2].path());
        let process = Process::spawn_under(&["nsenter", &host], &settings, visitor);
        let (peer, count) = (process.line.meet(hub), rng.u8(1..));
        (process, peer, count)
    };
    let met: Vec<_> = (0..8).map(visit).collect();
    let start = |(process, peer, count): (Process, Peer, u8)| {
        process.line.say([count]);
        let strike_at = rng.bool().then(|| Instant::now() + Duration::from_millis(rng.u64(..60)));
        let (count, receive, resume_at) = (count.into(), None, None);
        Visit { process, peer, count, received: 0, receive, strike_at, resume_at, is_killed: false }
    };
    let mut visits: Vec<_> = met.into_iter().map(start).collect();
    let receives_from = Instant::now() + Duration::from_millis(rng.u64(..200));
    let mut spent = Vec::new();
    as_long_as_it_moves(|| {
        hub.turn();
        for visit in &mut visits {
            visit.strike(rng);
            hub.offer(visit.peer, 100);
        }
        spent.extend(
            visits.extract_if(.., |it| Instant::now() >= receives_from && !it.receive(hub)),
        );
        spent
            .extract_if(.., |it| !hub.failures(it.peer).is_empty())
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|it| it.judge(hub));
        Some(visits.len() + spent.len()).filter(|&left| left > 0)
    });
}

#[test]
#[ignore = "needs root"]
fn under_kills_stops_and_loss_no_promise_is_broken_and_memory_does_not_grow() {
    let settings = Settings::default().key(KEY).peer_timeout(TIMEOUT);
    alone(&settings, |Stage { settings, .. }| {
        let seconds = std::env::var("SPINWIRE_TEST_SOAK").map_or(8, |it| it.parse().unwrap());
        let (hosts, start, rng) = (Host::pair(), Instant::now(), &mut Rng::with_seed(1));
        hosts.iter().for_each(|host| host.filter("numgen random mod 50 == 0 drop"));
        let mut hub =
            hosts[0].enter(|| Talker::start(&with(settings.clone(), &[("idle", "yield")])));
        let mut heaps = Vec::new();
        while heaps.len() < 3 || start.elapsed().as_secs() < seconds {
            round(&mut hub, &hosts, &settings, rng);
            // A round can leave more with the hub than its cap. The last to leave then wait, as they should.
            hub.events.retain(|event| !matches!(event, Event::UnexpectedFull { .. }));
            let counts = ["unexpected_messages", "unexpected_bytes"].map(|name| hub.count(name));
            assert!(counts == [0, 0] && hub.events.is_empty(), "{counts:?} {:?}", hub.events);
            heaps.push(heap());
        }
        // Spare buffers rise to a bound of their own, and are freed when they are not wanted.
        let thirds = heaps.chunks(heaps.len().div_ceil(3)).map(|it| *it.iter().min().unwrap());
        let thirds: Vec<_> = thirds.collect();
        eprintln!(
            "{} rounds; least heap in each third {thirds:?}; resident {}",
            heaps.len(),
            memory("VmRSS")
        );
        assert!(heaps.iter().all(|&heap| heap < heaps[0] + (128 << 20)), "{heaps:?}");
        assert!(heaps.len() < 60 || thirds[2] < thirds[1] + (2 << 20), "{heaps:?}");
    });
}

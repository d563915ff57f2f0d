//! The end that chooses the work, keeps the time and reports.

use std::process::Command;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use quanta::Clock;
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use spinwire::{Address, HostPort, LinkKind, Node, Settings};

use crate::child::Child;
use crate::clock::{ClockCheck, Moment};
use crate::floor::{Floors, Shared};
use crate::host;
use crate::interval_log::IntervalLog;
use crate::machine::Machine;
use crate::measure::Bench;
use crate::order::{Farewell, Hello, Order, PROTOCOL, PageFaults, Ready, Task};
use crate::plan::{BadPlan, Plan, Work, Workload};
use crate::report::{Report, Setup};
use crate::session::Session;
use crate::tally::Tally;
use crate::wait::Waiting;
use crate::workloads::{self, Fresh};

/// The other end of a benchmark.
pub enum Partner {
    /// A process to start, which calls [`follow_parent`](crate::follow_parent).
    Child(Box<Command>),
    /// One that is in [`follow`](crate::follow) there.
    Listener(HostPort),
}

pub struct Leader {
    session: Session,
    local: Option<Local>,
    clock: Clock,
}

/// What only a follower on this host has.
struct Local {
    floors: Floors,
    child: Child,
    cores: [usize; 2],
}

/// Carries out `plan`. What the user should know besides the result goes to `warn`.
pub fn lead(
    plan: &Plan,
    settings: Settings,
    partner: Partner,
    warn: impl Fn(&str),
) -> Result<Report> {
    check(plan, &partner)?;
    // The next child would otherwise inherit the one core.
    let allowed = sched_getaffinity(None)?;
    let report = lead_pinned(plan, settings, partner, warn);
    sched_setaffinity(None, &allowed)?;
    report
}

fn check(plan: &Plan, partner: &Partner) -> Result<(), BadPlan> {
    let workload = plan.work.workload;
    plan.work.check()?;
    if workload == Workload::Handoff && matches!(partner, Partner::Listener(_)) {
        Err(BadPlan("handoff stays within one process; leave out --connect".into()))
    } else if matches!(workload, Workload::Fanout(_)) && plan.idle_peer {
        Err(BadPlan("the workers of a fanout have no peers; leave out --idle-peer".into()))
    } else if plan.interval_log.is_some() && !workload.has_samples() {
        Err(BadPlan(format!("{} times no single message; leave out --hdr-log", workload.name())))
    } else {
        Ok(())
    }
}

fn lead_pinned(
    plan: &Plan,
    settings: Settings,
    partner: Partner,
    warn: impl Fn(&str),
) -> Result<Report> {
    let pair = matches!(partner, Partner::Child(_)).then(|| host::pair_of_cores(plan.cores));
    let pair = pair.transpose()?;
    let (cores, crowded) = (pair.or(plan.cores), host::is_crowded(pair));
    cores.map(|[ours, _]| host::check_core(ours)).transpose()?;
    if crowded {
        warn("there is only one core to poll on, so the figures show its scheduler; use two");
    }
    let settings = host::fitted(settings, crowded);
    let (machine, started) = (Machine::describe(&settings), SystemTime::UNIX_EPOCH.elapsed());
    let node = Node::start(settings.clone())?;
    let mut worker = node.worker()?;
    let (peer, local) = match partner {
        Partner::Listener(address) => (worker.dial(address)?, None),
        Partner::Child(command) => {
            let mut child = Child::start(*command)?;
            let introduction = child.introduction()?;
            let shared = Shared::open(&introduction.floors)?;
            let floors = Floors::new(shared, true, child.id(), Waiting::new(crowded));
            let peer = worker.connect(&Address::from_bytes(&introduction.address)?)?;
            (peer, pair.map(|cores| Local { floors, child, cores }))
        }
    };
    let link = worker.link(peer).context("the other end left at once")?;
    // A feed is encrypted even where a connection is not: within an InfiniBand subnet.
    let is_feed = matches!(plan.work.workload, Workload::Fanout(_)) && link != LinkKind::Shm;
    let encrypted =
        worker.is_encrypted(peer) || is_feed && machine.settings["encryption"] != "false";
    let floor = plan.floor.then(|| plan.work.floor(link)).transpose()?;
    let log = plan.interval_log.as_deref().map(IntervalLog::create).transpose()?;

    let mut session = Session::new(node.clone(), worker, peer, crowded);
    session.group = plan.group;
    let core = cores.map(|[_, theirs]| theirs);
    session.tell(&Hello { protocol: PROTOCOL, core, idle_peer: plan.idle_peer })?;
    if plan.idle_peer {
        session.add_idle_peer(&settings)?;
    }
    cores.map(|[ours, _]| session.worker.pin(Some(ours))).transpose()?;

    let mut leader = Leader { session, local, clock: Clock::new() };
    let start = Moment::now(&leader.clock);
    let measurements = Bench::new(&mut leader, plan, log).run(floor);
    let clock = ClockCheck::since(&start, &leader.clock);
    node.notices().into_iter().chain(clock.complaint()).for_each(|notice| warn(&notice));
    let (measurements, is_remote) = (measurements?, !leader.has_floors());
    let counters = leader.session.counters();
    let (resident, farewell) = (host::peak_resident_bytes()?, leader.finish()?);
    let setup = Setup {
        link: link.to_string(),
        encrypted,
        cores,
        idle_peer: plan.idle_peer,
        verify: plan.verify,
        started_unix_s: started.unwrap_or_default().as_secs(),
        duration_ns: plan.duration.as_nanos() as u64,
        peak_resident_bytes: [resident, farewell.peak_resident_bytes],
        counters: [counters, farewell.counters],
        clock,
        machine,
        other_end: is_remote.then_some(farewell.machine),
    };
    Ok(Report { setup, is_sweep: plan.sweep, measurements })
}

impl Leader {
    pub fn has_floors(&self) -> bool {
        self.local.is_some()
    }

    /// Runs `task` `count` times at both ends, and adds that to `tally`.
    pub fn round(&mut self, task: Task, count: u64, tally: &mut Tally) -> Result<()> {
        let Self { session, local, clock } = self;
        let order = Order::Round { task, count };
        let local = local.as_mut().ok_or("a floor needs both ends on this host");
        match task {
            Task::Spinwire { work: Work { workload: Workload::Handoff, .. }, .. } => {
                let Local { child, cores, .. } = local.map_err(anyhow::Error::msg)?;
                session.tell(&Order::Sleep)?;
                let Ready = session.hear()?;
                workloads::handoff(session, *cores, count, clock, tally)?;
                child.wake()
            }
            Task::Spinwire { work, thorough } => {
                session.tell(&order)?;
                workloads::lead(session, work, thorough, count, clock, tally)
            }
            Task::Floor { floor, work } => {
                let connect =
                    || session.tell(&Order::Connect).and_then(|()| Fresh::connect(session));
                let _unused = (work.workload == Workload::First).then(connect).transpose()?;
                let round = local.map_err(anyhow::Error::msg)?.floors.prepare(floor, work)?;
                session.tell(&order)?;
                let Ready = session.hear()?;
                let start = Instant::now();
                round.lead(count, clock, tally)?;
                tally.count(count, start);
                session.hear().map(|PageFaults(theirs)| tally.page_faults += theirs)
            }
        }
    }

    /// Dismisses the follower.
    fn finish(mut self) -> Result<Farewell> {
        self.session.tell(&Order::Finish)?;
        let farewell = self.session.hear_at_length()?;
        self.session.close();
        self.local.into_iter().for_each(|local| local.child.await_end());
        Ok(farewell)
    }
}

//! The end that does as it is told.

use std::net::SocketAddr;
use std::os::unix::process::parent_id;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use spinwire::{Event, Node, Settings, Worker};

use crate::child::{self, Introduction, introduce};
use crate::floor::{Floors, Shared};
use crate::host;
use crate::machine::Machine;
use crate::order::{Farewell, Hello, Order, PROTOCOL, PageFaults, Ready, Task};
use crate::session::Session;
use crate::wait::Waiting;
use crate::workloads::{self, Fresh};

/// Waits at `address` for one leader, and serves it. `core` overrides the leader's choice.
pub fn follow(
    settings: Settings,
    address: SocketAddr,
    core: Option<usize>,
    listening: impl FnOnce(SocketAddr),
) -> Result<()> {
    core.map(host::check_core).transpose()?;
    let crowded = host::is_crowded(None);
    let settings = host::fitted(settings, crowded);
    let node = Node::listen(settings.clone(), address)?;
    let worker = node.worker()?;
    listening(node.local_addr());
    serve(await_leader(node, worker, crowded), &settings, core, None)
}

/// Serves the process that started this one as its [`Partner::Child`](crate::Partner::Child).
pub fn follow_parent(settings: Settings, cores: Option<[usize; 2]>) -> Result<()> {
    let crowded = host::is_crowded(Some(host::pair_of_cores(cores)?));
    let settings = host::fitted(settings, crowded);
    let node = Node::start(settings.clone())?;
    let (worker, shared) = (node.worker()?, Shared::create()?);
    introduce(&Introduction {
        address: worker.address().to_bytes().into(),
        floors: shared.path(),
    })?;
    let floors = Floors::new(shared, false, parent_id(), Waiting::new(crowded));
    serve(await_leader(node, worker, crowded), &settings, None, Some(floors))
}

fn serve(
    mut session: Session,
    settings: &Settings,
    core: Option<usize>,
    mut floors: Option<Floors>,
) -> Result<()> {
    let machine = Machine::describe(settings);
    let hello: Hello = session.hear()?;
    ensure!(
        hello.protocol == PROTOCOL,
        "the other end has another version of `spinwire perf`; run the same at both"
    );
    if hello.idle_peer {
        session.add_idle_peer(settings)?;
    }
    core.or(hello.core).map(|core| session.worker.pin(Some(core))).transpose()?;
    let mut unused = None;
    loop {
        match session.hear()? {
            Order::Round { task: Task::Spinwire { work, thorough }, count } => {
                work.check()?;
                workloads::follow(&mut session, work, thorough, count)?;
            }
            Order::Round { task: Task::Floor { floor, work }, count } => {
                let floors = floors.as_mut().context("a floor needs both ends on this host")?;
                let round = floors.prepare(floor, work)?;
                session.tell(&Ready)?;
                session.tell(&PageFaults(round.follow(count)?))?;
                drop(unused.take());
            }
            Order::Connect => unused = Some(Fresh::connect(&mut session)?),
            Order::Sleep => {
                ensure!(floors.is_some(), "only the process that started this one can wake it");
                session.tell(&Ready)?;
                child::sleep()?;
            }
            Order::Finish => break,
        }
    }
    let (peak_resident_bytes, counters) = (host::peak_resident_bytes()?, session.counters());
    session.tell(&Farewell { peak_resident_bytes, machine, counters })?;
    session.close();
    Ok(())
}

fn await_leader(node: Node, mut worker: Worker, crowded: bool) -> Session {
    loop {
        match worker.next_event() {
            Some(Event::Up { peer, .. }) => return Session::new(node, worker, peer, crowded),
            None if worker.poll() == 0 => std::thread::sleep(Duration::from_millis(1)),
            _ => {}
        }
    }
}

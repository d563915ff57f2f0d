//! The real [`Host`]: sockets, ports and mailboxes.

use std::collections::{BTreeMap, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustix::net::{SendFlags, sendto};
use spinwire_dataplane::worker::Command;

use super::blocking::BlockingPool;
use super::dials::Attempts;
use super::listening::Listening;
use super::monitor::WorkerMonitor;
use super::sockets::past_icmp;
use super::{Inbox, Sockets};
use crate::address::{NodeId, WorkerId};
use crate::notices::Notices;
use crate::ports::JobGuard;
use crate::protocol::message::Endpoint;
use crate::protocol::{Delivery, File, Host, Job, Key, Offers, Path, Prepared};
use crate::record::Recorder;

pub struct SystemHost {
    pub(super) sockets: Sockets,
    pub(super) inbox: Arc<Inbox>,
    pub(super) monitors: BTreeMap<WorkerId, WorkerMonitor>,
    /// Outcomes of jobs, for the engine once it has returned.
    pub(super) finished: VecDeque<(Key, Result<Prepared, String>)>,
    pub(super) attempts: Attempts,
    notices: Notices,
    pub(super) blocking: BlockingPool,
    pub(super) registering: BlockingPool,
    pub(super) recorder: Option<Recorder>,
}

impl SystemHost {
    pub fn new(
        sockets: Sockets,
        inbox: Arc<Inbox>,
        notices: Notices,
        recorder: Option<Recorder>,
    ) -> Self {
        let (monitors, finished, blocking, registering, attempts) = Default::default();
        Self {
            sockets,
            inbox,
            monitors,
            finished,
            attempts,
            notices,
            blocking,
            registering,
            recorder,
        }
    }

    fn carry_out(&mut self, job: Job) {
        let Some(ports) = self.monitors.get(&job.worker).map(|monitor| monitor.ports.clone())
        else {
            return self.finished.push_back((job.key, Err("the worker has been closed".into())));
        };
        if !ports.may_block(&job) {
            return self.finished.push_back((job.key, ports.prepare(&job)));
        }
        let inbox = self.inbox.clone();
        self.blocking.run(move || {
            let outcome = (job.key, ports.prepare(&job));
            let _ = inbox.run(move |thread| thread.engine.cx.host.finished.push_back(outcome));
        });
    }
}

/// A job that waits for paths. It takes no thread meanwhile, and goes on when it is let go.
struct DeferredJob {
    job: Option<Job>,
    inbox: Arc<Inbox>,
}

impl Drop for DeferredJob {
    fn drop(&mut self) {
        if let Some(job) = self.job.take() {
            let _ = self.inbox.run(move |thread| thread.engine.cx.host.carry_out(job));
        }
    }
}

impl Host for SystemHost {
    fn send(&mut self, path: Path, datagram: &[u8], files: &[File]) -> Delivery {
        self.sockets.send(path, datagram, files)
    }

    fn is_present(&mut self, node: NodeId) -> bool {
        self.sockets.local.as_ref().is_some_and(|local| local.is_present(node))
    }

    fn offers(&mut self, worker: WorkerId, path: Path, by_key: bool) -> Offers {
        let dialled = match (path, &self.sockets.listening) {
            (Path::Ip(caller), Some(listening)) => listening.dialled_by(caller),
            _ => None,
        };
        let monitor = self.monitors.get(&worker);
        monitor.map(|it| it.ports.offers(path, by_key, dialled)).unwrap_or_default()
    }

    fn steering(&self, worker: WorkerId) -> Option<u8> {
        self.monitors.get(&worker)?.ports.network().iter().find_map(|port| port.steering())
    }

    fn send_from_port(&mut self, worker: WorkerId, port: usize, to: SocketAddr, datagram: &[u8]) {
        let socket = self.monitors[&worker].ports.network()[port].descriptor();
        let _ = past_icmp(|| Ok(sendto(socket, datagram, SendFlags::empty(), &to)?));
    }

    fn note_proven(&mut self) {
        self.sockets.listening.iter_mut().for_each(Listening::remember);
    }

    fn unrouted_source(&self, worker: WorkerId, port: usize, caller: SocketAddr) -> Option<IpAddr> {
        let dialled = self.sockets.listening.as_ref()?.dialled_by(caller);
        dialled
            .filter(|_| dialled != self.monitors[&worker].ports.network()[port].source_ip(caller))
    }

    fn moved_ports(&self, worker: WorkerId) -> Vec<Endpoint> {
        self.monitors.get(&worker).map(|monitor| monitor.ports.moved()).unwrap_or_default()
    }

    fn follow_moves(&mut self, worker: WorkerId, ports: &[Endpoint]) {
        for port in ports {
            self.monitors.get(&worker).iter().for_each(|monitor| monitor.ports.follow_move(port));
        }
    }

    fn prepare(&mut self, job: Job) {
        let deferred = Arc::new(DeferredJob { job: Some(job), inbox: self.inbox.clone() });
        if let Some(job) = &deferred.job {
            self.monitors[&job.worker].ports.look_up(job, &(deferred.clone() as JobGuard));
        }
        if let Some(job) = Arc::into_inner(deferred).and_then(|mut deferred| deferred.job.take()) {
            self.carry_out(job);
        }
    }

    fn post(&mut self, worker: WorkerId, command: Command) {
        for command in self.attempts.translate(command).into_iter().flatten() {
            self.recorder.iter_mut().for_each(|recorder| recorder.overhear(worker, &command));
            if let Some(monitor) = self.monitors.get_mut(&worker) {
                monitor.post(command);
            }
        }
    }

    fn notice(&mut self, text: String) {
        self.notices.add(text);
    }
}

impl Drop for SystemHost {
    /// This also runs if the thread panics.
    fn drop(&mut self) {
        drop([&mut self.blocking, &mut self.registering].map(std::mem::take));
        self.inbox.close();
    }
}

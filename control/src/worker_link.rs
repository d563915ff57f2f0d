//! A worker's tie to its node: its address, and the calls that make peers.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use spinwire_dataplane::base::{Counters, Dial, Nanos, Peer};
use spinwire_dataplane::worker::{Alarm, Parts, Rescue};

use crate::address::WorkerId;
use crate::groups::Sharing;
use crate::node::OpenedWorker;
use crate::ports::xdp::Queues;
use crate::protocol::Directory;
use crate::settings::check_peer_timeout;
use crate::sync::lock;
use crate::text::list;
use crate::thread::canonical;
use crate::{Address, DialOptions, Error, Node, Opener};

/// No call here waits for a peer: outcomes reach the worker as commands.
///
/// Drop it after the worker. The drop waits until the worker's requests have been served and its
/// [`Rescue`] has been dropped, and peers that were not released are told that it has closed.
pub struct WorkerLink {
    node: Node,
    id: WorkerId,
    address: Address,
    directory: Arc<Mutex<Directory>>,
    devices: Vec<Option<String>>,
    sharing: Sharing,
    queues: Queues,
}

impl Node {
    /// Opens the ports and buffers of a new worker. Peers can reach it from now on.
    pub fn attach(&self) -> Result<(Parts, WorkerLink), Error> {
        self.inbox().check_not_forked()?;
        let OpenedWorker { parts, address, directory, devices, queues } =
            self.open_worker().inspect_err(|error| self.note_error(error))?;
        let id = address.identity().worker;
        Ok((
            parts,
            WorkerLink {
                node: self.clone(),
                id,
                address,
                directory,
                devices,
                queues,
                sharing: Sharing::default(),
            },
        ))
    }
}

impl WorkerLink {
    pub fn address(&self) -> Address {
        self.address
    }

    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The network interface or RDMA port of one of the worker's ports, if it is tied to one.
    pub fn device(&self, port: usize) -> Option<&str> {
        self.devices.get(port)?.as_deref()
    }

    /// Has those who dial reach this worker from now on, rather than the node's first.
    pub fn accept(&self) -> Result<(), Error> {
        let id = self.id;
        self.node.inbox().call(move |thread| thread.engine.accept_on(id))
    }

    /// Until this is called, the worker counts as unattended and occupied.
    pub fn set_rescue(&self, rescue: Box<dyn Rescue>) {
        let id = self.id;
        let _ = self.node.inbox().run(move |thread| thread.set_rescue(id, Some(rescue)));
    }

    /// What has the control thread [flush](Rescue::flush) the worker.
    pub fn alarm(&self) -> Result<Box<dyn Alarm>, Error> {
        let id = self.id;
        self.node.inbox().call(move |thread| thread.alarm(id))?
    }

    /// From now on a peer on this host is waited for as long as it lives, whatever its timeout.
    pub fn announce_leaving(&self) {
        let id = self.id;
        let _ = self.node.inbox().run(move |thread| thread.engine.set_leaving(id));
    }

    /// The handle for the worker at `address`. Nothing is sent.
    pub fn peer(&self, address: &Address) -> Result<Peer, Error> {
        let mut directory = self.directory()?;
        directory.know(address).ok_or(Error::TooManyPeers { limit: directory.limit() })
    }

    /// Makes contact now, and has both ends watch the connection.
    pub fn connect(&self, peer: Peer) -> Result<(), Error> {
        let id = self.check(peer)?;
        self.node.inbox().run(move |thread| thread.engine.connect(id, peer))
    }

    /// Connects to the node that listens at one of `endpoints`, by proving the key. It keeps trying
    /// for the peer timeout, and both ends watch the connection.
    ///
    /// Each call makes a connection of its own, with new handles at both ends.
    pub fn dial(&self, endpoints: &[SocketAddr]) -> Result<Peer, Error> {
        self.node.inbox().check_not_forked()?;
        if endpoints.is_empty() || endpoints.iter().any(|endpoint| endpoint.port() == 0) {
            return Err(Error::BadEndpoint);
        }
        let (name, key) = self.node.keys()?.dialling_key()?;
        let endpoints: Vec<_> = endpoints.iter().copied().map(canonical).collect();
        let peer = {
            let mut directory = self.directory()?;
            let peer = directory.admit(None, &list(&endpoints));
            peer.ok_or(Error::TooManyPeers { limit: directory.limit() })?
        };
        let id = self.id;
        self.node
            .inbox()
            .run(move |thread| thread.engine.dial(id, peer, endpoints, (&name, key)))?;
        Ok(peer)
    }

    /// Has the control thread dial. Once the options and the key are found sound, `add` learns whether it
    /// redials and gives the handle. If it gives none, nothing is dialled.
    pub fn start_dial(
        &self,
        options: DialOptions,
        add: impl FnOnce(bool) -> Option<Dial>,
    ) -> Result<Option<Dial>, Error> {
        self.node.inbox().check_not_forked()?;
        options.check()?;
        self.node.keys()?.dialling_name()?;
        let (Some(dial), id) = (add(options.redials), self.id) else { return Ok(None) };
        self.node.inbox().run(move |thread| thread.start_dial(id, dial, options))?;
        Ok(Some(dial))
    }

    /// Gives one peer its own timeout, and watches it. That makes contact, if nothing has yet.
    pub fn set_timeout(&self, peer: Peer, timeout: Duration) -> Result<(), Error> {
        check_peer_timeout(timeout)?;
        let (id, timeout) = (self.check(peer)?, timeout.as_nanos() as Nanos);
        self.node.inbox().run(move |thread| thread.engine.set_timeout(id, peer, timeout))
    }

    /// Makes the peer's address give a new handle from now on. Contact by that handle waits until
    /// this one has been released, so a close in progress is not cut short.
    pub fn forget(&self, peer: Peer) {
        if let Ok(mut directory) = self.directory() {
            directory.forget(peer);
        }
    }

    /// Adds what a later look-up of its name has given to a call that is yet to be answered.
    pub fn dial_also(&self, peer: Peer, endpoints: &[SocketAddr]) {
        let (id, endpoints) = (self.id, endpoints.iter().copied().map(canonical).collect());
        let _ = self.node.inbox().run(move |thread| thread.engine.dial_also(id, peer, endpoints));
    }

    /// Has the address of a connection that ends go on giving its handle, until [`Self::forget_ended`].
    pub fn remember_ended(&self) {
        let _ = self.directory().map(|mut directory| directory.remember_ended());
    }

    pub fn forget_ended(&self, peer: Peer) {
        let _ = self.directory().map(|mut directory| directory.forget_ended(peer));
    }

    /// Returns once the control thread has served the worker's requests so far. After a release,
    /// the goodbye has then been sent once, so even `_exit` may follow. It waits for no peer.
    pub fn await_requests(&self) {
        let _ = self.node.inbox().call(|_| ());
    }

    /// The handle, with the peer's name and whereabouts as far as they are known.
    pub fn describe(&self, peer: Peer) -> String {
        self.directory().map_or_else(|_| peer.to_string(), |directory| directory.describe(peer))
    }

    /// Makes publishers and subscribers for the worker, whose `counters` they use. That may block.
    pub fn opener(&self, counters: Counters) -> Result<Opener<'_>, Error> {
        self.node.opener(self.id, (&self.sharing, &self.queues), counters)
    }

    fn check(&self, peer: Peer) -> Result<WorkerId, Error> {
        if self.directory()?.is_live(peer) { Ok(self.id) } else { Err(Error::PeerEnded(peer)) }
    }

    /// In a forked child the mutex may be held by a thread that is not there.
    fn directory(&self) -> Result<MutexGuard<'_, Directory>, Error> {
        self.node.inbox().check_not_forked().map(|()| lock(&self.directory))
    }
}

impl Drop for WorkerLink {
    fn drop(&mut self) {
        let id = self.id;
        // In two steps, as the rescue may hold the last of the worker, whose drop sends releases.
        let _ = self.node.inbox().call(move |thread| thread.set_rescue(id, None));
        let _ = self.node.inbox().call(move |thread| thread.detach(id));
    }
}

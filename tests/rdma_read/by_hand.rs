//! A peer on rxe0 with a real connection, whose records the test writes itself.

use std::collections::VecDeque;

use spinwire::{Peer, Worker};
use spinwire_control::{Node, WorkerLink};
use spinwire_dataplane::base::NEVER;
use spinwire_dataplane::conduit::Io;
use spinwire_dataplane::conduit::datagram::{Arrival, Connection, Network};
use spinwire_dataplane::link::Receiver;
use spinwire_dataplane::link::verbs::{ReliablePair, RemoteKey, Role};
use spinwire_dataplane::wire::{Header, Kind, Packet, PairTerms, PartKey, PartRequest, Record};
use spinwire_dataplane::worker::{Command, Route};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::on;
use crate::support::until;

pub struct ByHand {
    /// The worker's handle for this peer.
    pub peer: Peer,
    receiver: Receiver,
    connection: Connection,
    io: Io,
    arrived: VecDeque<(u8, Vec<u8>)>,
    _link: WorkerLink,
}

impl ByHand {
    pub fn new(worker: &mut Worker) -> Self {
        let (mut parts, link) = Node::start(on("rxe0")).unwrap().attach().unwrap();
        link.connect(link.peer(&worker.address()).unwrap()).unwrap();
        let mut command = None;
        until(|| {
            command = parts.mailbox.take();
            command.is_some()
        });
        let Some(Command::Connected { peer, route: Route::Network(route), .. }) = command else {
            panic!("no connection")
        };
        let port = parts.ports.remove(0);
        let ports = vec![(port.transmitter, port.capabilities)];
        let network = Network::new(ports, parts.pool, 64);
        let mut io = Io::new(network, parts.limits, parts.clock, parts.counters, parts.control);
        let mut this = Self {
            peer: worker.peer(&link.address()).unwrap(),
            receiver: port.receiver,
            connection: Connection::open(peer, route, &mut io),
            io,
            arrived: VecDeque::new(),
            _link: link,
        };
        this.until(worker, |this, worker| worker.link(this.peer).is_some());
        this
    }

    /// Drives both ends until `done` says true.
    #[track_caller]
    pub fn until(
        &mut self,
        worker: &mut Worker,
        mut done: impl FnMut(&mut Self, &mut Worker) -> bool,
    ) {
        until(|| {
            self.poll();
            worker.poll();
            done(self, worker)
        });
    }

    fn poll(&mut self) {
        let Self { receiver, connection, io, arrived, .. } = self;
        io.read_clock();
        receiver.receive(|datagram| {
            let header = Header::of(datagram).unwrap();
            let mut records = connection.open_datagram(header, datagram, io).ok().unwrap();
            let (Arrival::Main | Arrival::Side) =
                connection.on_packet(Packet::new(header, records), io)
            else {
                return;
            };
            while let Some(Record { header, body }) = Record::parse(records) {
                arrived.push_back((header.kind(), body.into()));
                records = &records[header.stride()..];
            }
        });
        io.network.reap(0);
        if io.network.urgent.pop().is_some() {
            connection.service_urgent(io);
        }
        if !io.network.timed.is_empty() && connection.on_timer(io) == NEVER {
            io.network.timed.clear();
        }
    }

    pub fn send(&mut self, kind: u8, body: &(impl IntoBytes + Immutable + ?Sized)) {
        assert!(self.connection.send_control(kind, body.as_bytes(), &mut self.io));
    }

    /// Waits for a record of `kind`.
    #[track_caller]
    pub fn expect<T: FromBytes>(&mut self, worker: &mut Worker, kind: u8) -> T {
        let place = |this: &Self| this.arrived.iter().position(|record| record.0 == kind);
        self.until(worker, |this, _| place(this).is_some());
        let (_, body) = self.arrived.remove(place(self).unwrap()).unwrap();
        T::read_from_bytes(&body).unwrap()
    }

    /// Opens connection 1, to read from the worker.
    pub fn open(&mut self, worker: &mut Worker) -> ReliablePair {
        let (transmitter, to, mtu) = self.connection.rail(0, &self.io).unwrap();
        let path = transmitter.path_to(to, mtu).expect("not by verbs");
        let pair = ReliablePair::new(path, Role::Reader).unwrap();
        self.send(Kind::READ_OPEN, &PairTerms { pair: 1.into(), ..pair.terms() });
        pair.connect(self.expect(worker, Kind::READ_ACCEPT)).unwrap()
    }

    pub fn borrow(&mut self, worker: &mut Worker, request: PartRequest) -> RemoteKey {
        self.send(Kind::READ_REQUEST, &request);
        let PartKey { address, key, .. } = self.expect(worker, Kind::READ_KEY);
        RemoteKey { address: address.get(), key: key.get() }
    }
}

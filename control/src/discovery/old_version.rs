//! Notices the ends of a group on this host that speak version 1, whose Unix sockets have other names.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Weak;

use rustix::net::{self, SocketAddrUnix};
use spinwire_dataplane::base::{MILLISECOND, NEVER, Nanos};
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::wire::group::VERSION;

use super::socket;
use crate::key::Secret;
use crate::notices::Notices;

/// One group is probed in each, so that the cost does not grow with their number.
const INTERVAL: Nanos = 1000 * MILLISECOND;

/// Where an end of version 1 would meet one of our publishers or subscribers.
pub struct OldSocket {
    address: SocketAddrUnix,
    group: String,
    role: Role,
    notices: Notices,
}

impl OldSocket {
    /// `key` is the shared key's text.
    pub fn new(key: &Secret, group: String, role: Role, notices: Notices) -> Self {
        let tag = hex::encode(key.short_tag::<8>(format!("spinwire doors 1 {group}").as_bytes()));
        // Its publishers take the first free name of 32, and its subscribers try them all.
        let index = if role == Role::Subscriber { 0 } else { 31 };
        let name = format!("spinwire/group/{tag}/{index}");
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).expect("a short name");
        Self { address, group, role, notices }
    }

    fn report(&self, other_end: &str) {
        self.notices.add(format!(
            "in group {}, a {other_end} on this host is ignored, as it speaks version 1 of the \
             multicast protocol, and this end version {VERSION}; upgrade Spinwire at that end",
            self.group
        ));
    }
}

#[derive(Default)]
pub struct OldVersion {
    /// The first is the one in turn.
    sockets: VecDeque<Weak<OldSocket>>,
    /// For a publisher whose turn it is.
    listener: Option<OwnedFd>,
    due: Nanos,
}

impl OldVersion {
    pub fn add(&mut self, socket: Weak<OldSocket>) {
        if self.sockets.len() == self.sockets.capacity() {
            self.listener = None;
            self.sockets.retain(|it| it.strong_count() > 0);
        }
        self.sockets.push_back(socket);
    }

    pub fn next_probe(&self) -> Nanos {
        if self.sockets.is_empty() { NEVER } else { self.due }
    }

    pub fn probe(&mut self, now: Nanos) {
        if now < self.next_probe() {
            return;
        }
        self.due = (now + 1).next_multiple_of(INTERVAL);
        let was_called =
            self.listener.take().is_some_and(|it| net::accept_with(it, socket::FLAGS).is_ok());
        match self.sockets.pop_front().filter(|it| it.strong_count() > 0) {
            Some(last) if was_called => {
                last.upgrade().iter().for_each(|it| it.report("subscriber"))
            }
            last => self.sockets.extend(last),
        }
        let Some(next) = self.sockets.front().and_then(Weak::upgrade) else { return };
        let Ok(socket) = socket::open() else { return };
        if next.role == Role::Publisher {
            let bound = net::bind(&socket, &next.address).and_then(|()| net::listen(&socket, 1));
            self.listener = bound.map(|()| socket).ok();
        } else if net::connect(&socket, &next.address).is_ok() {
            next.report("publisher");
        }
    }
}

//! What a publisher or subscriber holds of the control thread.

use std::sync::Arc;

use spinwire_dataplane::base::{Control, Request};
use spinwire_dataplane::link::group::Membership;
use spinwire_dataplane::multicast::GroupControl;
use spinwire_dataplane::wire::Key;

use crate::discovery::{OldSocket, Registration};
use crate::key::KeyLog;
use crate::thread::Requests;

/// Dropping it closes the group's sockets on this host.
pub struct GroupHandle {
    pub registration: Registration,
    pub memberships: Vec<Arc<dyn Membership>>,
    pub requests: Requests,
    pub key_log: KeyLog,
    pub interfaces: Vec<String>,
    /// Held by one of the few with ports of their own.
    pub _seat: Option<Arc<()>>,
    pub key_source: String,
    /// Held so that it is probed.
    pub _old_socket: Option<Arc<OldSocket>>,
}

impl Control for GroupHandle {
    fn request(&self, request: Request) {
        self.requests.request(request);
    }
}

impl GroupControl for GroupHandle {
    fn watch(&self) {
        for feed in self.memberships.iter().filter_map(|membership| membership.descriptor()) {
            self.registration.watch_feed(feed);
        }
    }

    fn interfaces(&self) -> &[String] {
        &self.interfaces
    }

    fn log_key(&self, epoch: u64, key: Key) {
        if self.key_log.is_open() {
            let log = self.key_log.clone();
            self.request(Request::Run(Box::new(move || log.add("FEED", epoch, || key))));
        }
    }

    fn key_source(&self) -> &str {
        &self.key_source
    }
}

impl Drop for GroupHandle {
    fn drop(&mut self) {
        let entry = self.registration.entry;
        let _ = self.requests.inbox.run(move |thread| thread.groups.deregister(entry));
    }
}

//! What a publisher or subscriber holds of the control thread.

use std::sync::Arc;

use spinwire_dataplane::base::{Control, Request};
use spinwire_dataplane::link::group::Membership;
use spinwire_dataplane::multicast::GroupControl;

use crate::discovery::Registration;
use crate::thread::Requests;

/// Dropping it closes the group's sockets on this host.
pub struct GroupHandle {
    pub registration: Registration,
    pub memberships: Vec<Arc<dyn Membership>>,
    pub requests: Requests,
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
}

impl Drop for GroupHandle {
    fn drop(&mut self) {
        let entry = self.registration.entry;
        let _ = self.requests.inbox.run(move |thread| thread.groups.deregister(entry));
    }
}

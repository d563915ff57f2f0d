//! Reliable multicast. `docs/multicast.md` tells what it promises.
//!
//! A publisher appends messages to its history, a ring in shared memory. Subscribers on its host
//! read that ring. For the others it is a stream of bytes, which is cut into datagrams anywhere,
//! and repaired by ranges of positions. Time and datagrams go in, and datagrams and events come out.

mod feeds;
mod groups;
mod keepalive;
mod keys;
mod liveness;
mod publish;
mod rejections;
mod resources;
mod slots;
mod subscribe;

pub use groups::{FeedState, Groups, Publisher};
pub use keepalive::Keepalives;
pub use keys::{GroupKey, GroupKeys};
pub use publish::{
    History, LocalSubscriber, Policy, Publication, PublisherConfig, PublisherInfo, SubscriberEvent,
    SubscriberInfo,
};
pub use resources::{GroupControl, Resources, RingStatus};
pub use subscribe::{
    Delivery, LocalPublisher, Prepared, Start, Subscriber, Subscription, Taken, first_wanted,
};

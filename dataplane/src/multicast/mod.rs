//! Reliable multicast. `docs/multicast.md` tells what it promises.
//!
//! A publisher appends messages to its history, a ring in shared memory. Subscribers on its host
//! read that ring. For the others it is a stream of bytes, which is cut into datagrams anywhere,
//! and repaired by ranges of positions. Time and datagrams go in, and datagrams and events come out.
//!
//! A journal's files are the control side's. Its threads read the history, and fill a ring with a replay
//! for each subscriber that lacks something older.

mod feeds;
mod frames;
mod groups;
mod journal;
mod keepalive;
mod keys;
mod liveness;
mod publish;
mod rejections;
mod resources;
mod slots;
mod subscribe;

pub use frames::{FrameReader, FrameWriter};
pub use groups::{FeedState, Groups, Publisher};
pub use journal::{JournalGuard, JournalStatus, JournalThread, ReplayRequest};
pub use keepalive::Keepalives;
pub use keys::{GroupKey, GroupKeys};
pub use publish::{
    History, LocalSubscriber, Policy, Publication, PublisherConfig, PublisherInfo,
    PublisherJournal, SubscriberEvent, SubscriberInfo,
};
pub use resources::{GroupControl, Resources, RingStatus};
pub use subscribe::{
    Bookmark, Delivery, LocalPublisher, OpenReplay, Prepared, Recorder, Start, Subscriber,
    SubscriberConfig, Subscription, Taken, first_wanted,
};

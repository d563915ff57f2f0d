//! `spinwire pub` and `sub`: lines of text as the messages of a group.

mod audience;
mod interrupt;
mod lines;
mod publish;
mod subscribe;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use spinwire::{Group, Node, Worker};
use spinwire_control::settings::Values;

pub use publish::Pub;
pub use subscribe::Sub;

use crate::exit::note;
use crate::link_options::{LinkOptions, frugal};

/// How long the other end is awaited before the user is told what to check.
const HINT_AFTER: Duration = Duration::from_secs(2);
/// The longest that a warning waits to be shown, or a signal to be noticed.
const GLANCE: Duration = Duration::from_millis(100);

#[derive(Args)]
struct Venue {
    /// A multicast address and a port, such as 239.1.2.3:7500 or '[ff15::1]:7500'
    group: Group,
    /// The group of a second feed, which takes the second --device if there is one
    #[arg(long, value_name = "GROUP")]
    feed_b: Option<Group>,
    #[command(flatten)]
    link: LinkOptions,
}

/// One end's node and worker.
struct Station {
    worker: Worker,
    notices: Notices,
    peer_timeout: Duration,
    /// To listen on or connect to, in place of multicast.
    unicast: Vec<SocketAddr>,
}

impl Venue {
    fn start(&self, unicast: Vec<SocketAddr>) -> Result<Station> {
        let settings = frugal(match unicast[..] {
            [_] => self.link.settings_towards(&unicast)?,
            _ => self.link.settings()?,
        });
        let peer_timeout = Values::of(&settings).peer_timeout;
        let node = Node::start(settings)?;
        let worker = node.worker()?;
        let notices = Notices { node, shown: 0, due: Instant::now() };
        Ok(Station { worker, notices, peer_timeout, unicast })
    }
}

/// Shows a node's notices as they come, since a feed may run for days.
struct Notices {
    node: Node,
    shown: usize,
    due: Instant,
}

impl Notices {
    fn glance(&mut self) {
        if Instant::now() >= self.due {
            self.show();
        }
    }

    fn show(&mut self) {
        let notices = self.node.notices();
        notices[self.shown..].iter().for_each(|notice| note(format_args!("warning: {notice}")));
        (self.shown, self.due) = (notices.len(), Instant::now() + GLANCE);
    }
}

impl Drop for Notices {
    fn drop(&mut self) {
        self.show();
    }
}

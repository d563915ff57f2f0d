//! `spinwire pub` and `sub`, for which lines of text are the messages of a group, and the commands for
//! journals.

mod audience;
mod broadcast;
mod check;
mod interrupt;
mod lines;
mod output;
mod publish;
mod replay;
mod subscribe;

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use spinwire::{Group, JournalOptions, Node, Worker};
use spinwire_control::settings::{Values, parse_duration, parse_size};

pub use check::Check;
pub use publish::Pub;
pub use replay::Replay;
pub use subscribe::{Record, Sub};

use crate::exit::note;
use crate::link_options::{LinkOptions, frugal};

/// How long the other end is awaited before the user is told what to check.
const HINT_AFTER: Duration = Duration::from_secs(2);
/// The longest that a warning waits to be shown, or a signal to be noticed.
const GLANCE: Duration = Duration::from_millis(100);

#[derive(Args)]
struct Venue {
    /// The group of a second feed, which takes the second --device if there is one
    #[arg(long, value_name = "GROUP")]
    feed_b: Option<Group>,
    #[command(flatten)]
    link: LinkOptions,
}

#[derive(Args)]
struct Retention {
    /// Remove the journal's oldest segments beyond this size, such as 100GiB [default: keep all]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "journal")]
    retain_size: Option<usize>,
    /// Remove the journal's segments beyond this age, such as 7d [default: keep all]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, requires = "journal")]
    retain_for: Option<Duration>,
}

impl Retention {
    fn options(&self, folder: &Path) -> JournalOptions {
        let options = JournalOptions::new(folder);
        let options =
            self.retain_size.iter().fold(options, |it, &size| it.retain_bytes(size as u64));
        self.retain_for.into_iter().fold(options, JournalOptions::retain_for)
    }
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

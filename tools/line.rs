//! The connection on which one end of a command gives the other its orders.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use spinwire::{Event, HostPort, Idle, LinkKind, Node, Peer, Selector, Settings, Worker};

use crate::exit::note;
use crate::key::NewKey;

const TAG: u64 = 0;
const LONGEST_MESSAGE: usize = 4 << 20;
/// A dead end is noticed sooner, so this is for one that is stuck.
pub const PATIENCE: Duration = Duration::from_secs(600);

pub struct Protocol {
    pub command: &'static str,
    /// It rises with every change to what is said.
    pub version: u32,
}

pub struct Line {
    protocol: Protocol,
    worker: Worker,
    peer: Peer,
}

/// They leave the cores, the RDMA device and the huge pages to the work that is ordered.
fn modest(settings: &Settings) -> Settings {
    let settings = settings.clone().link(LinkKind::Udp).device([""; 0]);
    settings.idle(Idle::Park).huge_pages(false).lock_memory(false)
}

impl Line {
    pub fn dial(protocol: Protocol, settings: &Settings, to: &HostPort) -> Result<Self> {
        NewKey::if_missing(settings)?.announce();
        let mut worker = Node::start(modest(settings))?.worker()?;
        Ok(Self { protocol, peer: worker.dial(to)?, worker })
    }

    /// Waits for one connector. Also gives the address with the port that was taken.
    pub fn accept(
        protocol: Protocol,
        settings: &Settings,
        address: SocketAddr,
    ) -> Result<(Self, SocketAddr)> {
        let new_key = NewKey::if_missing(settings)?;
        let node = Node::listen(modest(settings), address)?;
        let mut worker = node.worker()?;
        note(format_args!("listening on {}", node.local_addr()));
        new_key.announce();
        loop {
            if let Event::Up { peer, .. } = worker.wait_event(Duration::MAX)? {
                return Ok((Self { protocol, worker, peer }, node.local_addr()));
            }
        }
    }

    pub fn tell(&mut self, message: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(&(self.protocol.version, message))?;
        self.worker.send_blocking(self.peer, TAG, text, PATIENCE)?;
        Ok(())
    }

    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        let Protocol { command, version } = self.protocol;
        let selector = Selector::new(TAG).source(self.peer);
        let heard = self.worker.receive(selector, vec![0; LONGEST_MESSAGE], PATIENCE);
        let heard = heard.with_context(|| format!("the other end of `spinwire {command}`"))?;
        match serde_json::from_slice::<(u32, T)>(heard.data()) {
            Ok((theirs, message)) if theirs == version => Ok(message),
            _ => bail!(
                "the other end is not `spinwire {command}` of this version; run the same at both"
            ),
        }
    }

    pub fn ask<T: DeserializeOwned>(&mut self, order: &impl Serialize) -> Result<T> {
        self.tell(order)?;
        self.hear()
    }
}

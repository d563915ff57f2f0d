//! The thread that follows the network for one port: its next hops, its groups, and its idle UDP socket.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use spinwire_dataplane::link::xdp::frame::{Ends, Headers};
use spinwire_dataplane::link::xdp::{NextHop, Shared};

use super::netlink::{self, Link, Netlink};
use super::{Broker, groups};
use crate::affinity::Affinity;
use crate::fork::ClosedOnFork;
use crate::sync::{lock, without_signals};

/// A destination that is not used for so long may give way to another.
const AGE_EVERY: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const HOP_LIMIT: u8 = 64;

/// What the headers of a port's frames are made from.
pub struct Origin {
    pub interface: u32,
    /// The port's number, and the interface's address that it receives at, or a group.
    pub local: SocketAddr,
    /// Whether its socket is bound to that address, and to that interface.
    pub is_bound: [bool; 2],
    pub traffic_class: u8,
    /// Set for a publisher.
    pub multicast_ttl: Option<u8>,
}

/// Dropping it ends the thread.
pub struct Follower {
    shared: Arc<Shared>,
    is_over: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

struct State {
    _closed_on_fork: ClosedOnFork,
    origin: Origin,
    shared: Arc<Shared>,
    broker: Arc<Mutex<Broker>>,
    udp: OwnedFd,
    netlink: Netlink,
    changes: OwnedFd,
}

impl Follower {
    pub fn start(
        origin: Origin,
        shared: &Arc<Shared>,
        broker: Arc<Mutex<Broker>>,
        udp: OwnedFd,
    ) -> io::Result<Self> {
        let _closed_on_fork = ClosedOnFork::new([udp.as_fd()].into_iter());
        let state = State {
            _closed_on_fork,
            origin,
            shared: shared.clone(),
            broker,
            udp,
            netlink: Netlink::open()?,
            changes: netlink::changes()?,
        };
        let is_over = Arc::<AtomicBool>::default();
        let flag = is_over.clone();
        let affinity = Affinity::of_process();
        let run = move || {
            affinity.apply();
            state.run(&flag);
        };
        let thread =
            without_signals(|| std::thread::Builder::new().name("spinwire-xdp".into()).spawn(run))?;
        Ok(Self { shared: shared.clone(), is_over, thread: Some(thread) })
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        self.shared.ring();
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl State {
    fn run(&self, is_over: &AtomicBool) {
        let is_member = self.origin.local.ip().is_multicast();
        let has_group = is_member || self.origin.multicast_ttl.is_some();
        let (mut review_at, mut age_at, mut has_changed) = (Instant::now(), Instant::now(), false);
        while !is_over.load(Relaxed) {
            let mut watched = [&self.shared.doorbell, &self.changes, &self.udp]
                .map(|it| PollFd::new(it, PollFlags::IN));
            let count = if self.shared.socket_is_busy.load(Relaxed) { 2 } else { 3 };
            let wake_at = if has_changed || has_group { review_at } else { age_at };
            let _ = poll(
                &mut watched[..count],
                wake_at.saturating_duration_since(Instant::now()).try_into().ok().as_ref(),
            );
            let [is_rung, has_news, has_datagram] = watched.map(|it| !it.revents().is_empty());
            has_datagram.then(|| self.shared.socket_is_busy.store(true, Relaxed));
            is_rung.then(|| rustix::io::read(&self.shared.doorbell, &mut [0; 8]));
            // What has changed does not matter, nor that some news was lost.
            while has_news
                && matches!(
                    rustix::io::read(&self.changes, &mut [0; 8]),
                    Ok(_) | Err(Errno::NOBUFS)
                )
            {}
            has_changed |= has_news;
            let now = Instant::now();
            let is_due = (has_changed || has_group) && now >= review_at;
            if is_due || is_rung {
                let link =
                    std::cell::LazyCell::new(|| self.netlink.link(self.origin.interface).ok());
                let find = |to, from| link.as_ref().and_then(|link| self.next_hop(link, to, from));
                self.shared.review(is_due, |to, from| find(to, from).unwrap_or(NextHop::Socket));
            }
            if is_due {
                is_member.then(|| lock(&self.broker).review());
                // A busy network must not keep this thread busy.
                let pause = if has_group { groups::REVIEW_EVERY } else { Duration::ZERO };
                (review_at, has_changed) =
                    (now + (20 * now.elapsed()).clamp(pause, LONGEST_PAUSE), false);
            }
            if now >= age_at {
                self.shared.age();
                age_at = now + AGE_EVERY;
            }
        }
    }

    /// Nothing if the kernel would not send it straight out of our interface, or does not yet know to whom.
    fn next_hop(&self, link: &Link, to: SocketAddr, from: Option<IpAddr>) -> Option<NextHop> {
        let Origin {
            interface,
            local,
            is_bound: [to_address, to_interface],
            traffic_class,
            multicast_ttl,
        } = self.origin;
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        let from = from.map(|it| it.to_canonical()).or(to_address.then(|| local.ip()));
        let (mac, source, hop_limit, is_stale) = if to.ip().is_multicast() {
            let is_only_away = groups::members(to.ip(), interface) == Some(0);
            (
                groups::mac(to.ip()),
                local.ip(),
                multicast_ttl.filter(|&ttl| ttl != 0 && is_only_away)?,
                false,
            )
        } else {
            let is_link_local = matches!(to.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local());
            let route = self.netlink.route(
                to.ip(),
                from,
                (to_interface || is_link_local).then_some(interface),
            );
            let route = route.filter(|it| it.interface == interface)?;
            let neighbour = self.netlink.neighbour(interface, route.next_hop)?;
            (neighbour.mac, route.source, HOP_LIMIT, neighbour.is_stale)
        };
        let (macs, from) =
            ([mac, link.mac.filter(|_| link.is_running)?], SocketAddr::new(source, local.port()));
        let headers = Headers::new(Ends {
            macs,
            vlan: link.vlan.map(|it| it.0),
            from,
            to,
            traffic_class,
            hop_limit,
            mtu: link.mtu,
        })?;
        Some(if is_stale { NextHop::Stale(headers) } else { NextHop::Known(headers) })
    }
}

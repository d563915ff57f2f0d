//! Publishers and subscribers. Host 0 is the first publisher.

mod congestion;
mod holders;
mod hostile;
mod journal;
mod keys;
mod membership;
mod path_mtu;
mod repair;
mod seeds;
mod stalls;
mod starts;

use spinwire_dataplane::multicast::Start;
use spinwire_dataplane::wire::group::Header;

use crate::group::{Arena, Style, Told};
use crate::network::Path;

const JOINED: Told = Told::Joined { next: 1, restarted: false };

/// A publisher with `subscribers` who all know that they are admitted.
fn audience(style: Style, subscribers: usize) -> Arena {
    let mut arena = Arena::new(1, style);
    arena.add_publisher("feed");
    (0..subscribers).for_each(|_| _ = arena.add_subscriber(Start::Now));
    arena.until(|arena| (1..=subscribers).all(|host| arena.account(host, 0).next == 1));
    arena
}

/// Drops the datagrams for which `is_lost`, given their path, kind and position, says true.
fn lose(arena: &mut Arena, mut is_lost: impl FnMut(Path, u8, u64) -> bool + 'static) {
    arena.network.filter = Some(Box::new(move |path, datagram| {
        let (header, _) = Header::parse(datagram).expect("one of ours");
        !is_lost(path, header.kind, header.position.get())
    }));
}

/// Runs until each of the first `subscribers` has been handed `count` messages.
#[track_caller]
fn all_get(arena: &mut Arena, subscribers: usize, count: u64) {
    arena.until(|arena| (1..=subscribers).all(|host| arena.account(host, 0).messages == count));
}

//! Which interfaces the routing table leads through.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::Ipv6Addr;

/// A router's table may be far longer, and its default route comes early.
const MOST_READ: u64 = 256 << 10;

/// How far an interface's routes go, best first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// With the default route's metric.
    Everywhere(u32),
    SomeGateway,
    #[default]
    OwnSubnet,
}

/// By the interface's name.
pub fn reach() -> HashMap<String, Reach> {
    let mut best = HashMap::new();
    for file in ["route", "ipv6_route"] {
        for (name, reach) in table(file).lines().filter_map(parse) {
            let known: &mut Reach = best.entry(name.to_owned()).or_default();
            *known = reach.min(*known);
        }
    }
    best
}

/// The interface of the best route that was made for `group`. The kernel gives every interface one for all
/// groups, and takes whichever came up first.
pub fn to_ipv6_group(group: Ipv6Addr) -> Option<String> {
    const KERNELS_OWN: (u32, u32) = (8, 256);
    let covering = |line: &str| {
        let [start, prefix, _, _, _, metric, _, _, _, name] =
            Vec::from_iter(line.split_whitespace())[..]
        else {
            return None;
        };
        let [prefix, metric] = [prefix, metric].map(|it| u32::from_str_radix(it, 16).unwrap_or(0));
        let shared_bits = (u128::from_str_radix(start, 16).ok()? ^ group.to_bits()).leading_zeros();
        ((8..=shared_bits).contains(&prefix) && (prefix, metric) != KERNELS_OWN)
            .then(|| (Reverse(prefix), metric, name.to_owned()))
    };
    table("ipv6_route").lines().filter_map(covering).min().map(|(_, _, name)| name)
}

/// A host that hides its routes still has interfaces.
fn table(file: &str) -> String {
    let mut table = String::new();
    let _ = File::open(format!("/proc/thread-self/net/{file}"))
        .and_then(|it| it.take(MOST_READ).read_to_string(&mut table));
    table
}

fn parse(line: &str) -> Option<(&str, Reach)> {
    let (name, mask, gateway, metric) = match Vec::from_iter(line.split_whitespace())[..] {
        [name, _, gateway, _, _, _, metric, mask, _, _, _] => {
            (name, mask, gateway, metric.parse().ok()?)
        }
        [_, prefix, _, _, gateway, metric, _, _, _, name] => {
            (name, prefix, gateway, u32::from_str_radix(metric, 16).ok()?)
        }
        _ => return None,
    };
    let is_zero = |digits: &str| digits.bytes().all(|digit| digit == b'0');
    match is_zero(mask) {
        true => Some((name, Reach::Everywhere(metric))),
        false => (!is_zero(gateway)).then_some((name, Reach::SomeGateway)),
    }
}

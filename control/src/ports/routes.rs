//! Which interfaces the routing table leads through.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;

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
        let mut table = String::new();
        // A host that hides its routes still has interfaces.
        let _ = File::open(format!("/proc/thread-self/net/{file}"))
            .and_then(|it| it.take(MOST_READ).read_to_string(&mut table));
        for (name, reach) in table.lines().filter_map(parse) {
            let known: &mut Reach = best.entry(name.to_owned()).or_default();
            *known = reach.min(*known);
        }
    }
    best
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

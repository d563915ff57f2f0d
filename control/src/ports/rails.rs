//! Pairing two workers' ports into rails, on any link that carries datagrams.

use std::cmp::Reverse;

use spinwire_dataplane::base::MAX_PACKET;
use spinwire_dataplane::worker::RailRoute;

use super::{JobGuard, NetworkPort, Resolved};
use crate::limits::MOST_RAILS;
use crate::limits::SMALLEST_MTU;
use crate::protocol::message::{LONGEST_ENDPOINT, LinkCode, Rail};
use crate::protocol::{Job, Medium, Path, Prepared, Task};
use crate::settings::Values;

/// One of our ports, by its index among the worker's, and one of the peer's addresses, by its own.
type Pair = (usize, usize);

/// The peer's addresses, and the pairs that are to be rails.
fn choose<'a>(
    ports: &[Box<dyn NetworkPort>],
    job: &'a Job,
) -> Result<(Vec<&'a [u8]>, Vec<Pair>), String> {
    let suits = |&port: &usize| ports[port].link() == job.link && ports[port].serves(job.by_key);
    let ours: Vec<_> = (0..ports.len()).filter(suits).collect();
    Ok(match &job.task {
        Task::Propose(offers) => {
            let theirs: Vec<_> = offers.iter().take(MOST_RAILS + 1).map(Vec::as_slice).collect();
            let ours: Vec<_> = ours.into_iter().filter(|&it| ports[it].is_offered(None)).collect();
            let pairs = pair(ports, &ours, &theirs, job.path)?;
            (theirs, pairs)
        }
        Task::Accept(rails) => {
            let port =
                |(index, rail): (usize, &Rail)| Some((*ours.get(usize::from(rail.offer))?, index));
            let pairs = rails.iter().enumerate().map(port).collect::<Option<Vec<_>>>();
            let pairs = pairs.filter(|pairs| (1..=MOST_RAILS).contains(&pairs.len()));
            let theirs = rails.iter().map(|rail| rail.address.as_slice()).collect();
            (theirs, pairs.ok_or("the proposal names ports that were not offered")?)
        }
        Task::LoopBack => unreachable!("a worker reaches itself through memory"),
    })
}

pub fn look_up(ports: &[Box<dyn NetworkPort>], job: &Job, guard: &JobGuard) {
    let (theirs, pairs) = choose(ports, job).unwrap_or_default();
    pairs.into_iter().for_each(|(port, offer)| ports[port].look_up(theirs[offer], guard));
}

pub fn prepare(
    ports: &[Box<dyn NetworkPort>],
    values: &Values,
    job: &Job,
) -> Result<Prepared, String> {
    let (theirs, pairs) = choose(ports, job)?;
    let (mut mtu, mut is_private) = (values.mtu.unwrap_or(MAX_PACKET), true);
    let (mut routes, mut rails, mut descriptions) = (Vec::new(), Vec::new(), Vec::new());
    for ((port, offer), resolved) in resolve(ports, &pairs, &theirs, job)? {
        if resolved.mtu < SMALLEST_MTU {
            return Err(format!(
                "the path {} takes too little: raise its MTU",
                resolved.description
            ));
        }
        let address = ports[port].address(job.path, Some(&resolved.destination));
        debug_assert!(address.len() <= LONGEST_ENDPOINT);
        (mtu, is_private) = (mtu.min(resolved.mtu), is_private && resolved.is_private);
        routes.push(RailRoute { port, destination: resolved.destination });
        rails.push(Rail { offer: offer as u8, address });
        descriptions.push(resolved.description);
    }
    let checksum = values.checksum.unwrap_or(job.link == LinkCode::UDP);
    let encryption = values.encryption.unwrap_or(!is_private);
    Ok(Prepared {
        medium: Medium::Network { mtu, checksum, encryption, rails: routes },
        description: format!("{} {}", job.link, descriptions.join(" and ")),
        rails,
        files: Vec::new(),
    })
}

/// One pair that resolves is enough: a rail that is down must not keep the others from being used.
fn resolve(
    ports: &[Box<dyn NetworkPort>],
    pairs: &[Pair],
    theirs: &[&[u8]],
    job: &Job,
) -> Result<Vec<(Pair, Resolved)>, String> {
    let now = |(port, offer): Pair| ports[port].resolve(theirs[offer], job.path);
    let outcomes: Vec<_> = pairs.iter().map(|&pair| (pair, now(pair))).collect();
    let Some(&(working, _)) = outcomes.iter().find(|(_, outcome)| outcome.is_ok()) else {
        return outcomes.into_iter().map(|(pair, outcome)| Ok((pair, outcome?))).collect();
    };
    let mut rails = Vec::new();
    for ((port, offer), outcome) in outcomes {
        match outcome.ok().or_else(|| ports[port].resolve_ahead(theirs[offer], job.path)) {
            Some(resolved) => rails.push(((port, offer), resolved)),
            None if matches!(job.task, Task::Propose(_)) => {}
            // The proposal has fixed the rails' numbers, so another's ports stand in.
            None => rails.push((working, now(working)?)),
        }
    }
    Ok(rails)
}

/// Uses each port at most once: the best-suited pairs first, and otherwise in order. A lone rail goes to
/// the peer's listening port unless another suits better, since NAT and firewalls let only that through.
fn pair(
    ports: &[Box<dyn NetworkPort>],
    ours: &[usize],
    theirs: &[&[u8]],
    path: Path,
) -> Result<Vec<Pair>, String> {
    let (mut candidates, mut obstacle) = (Vec::new(), None);
    for &port in ours {
        for (offer, address) in theirs.iter().enumerate() {
            let is_rail = !ports[port].is_listening_port(address);
            match ports[port].affinity(address, path) {
                Ok(affinity) => candidates.push((Reverse(affinity), is_rail, port, offer)),
                Err(reason) => obstacle = obstacle.or(Some(reason)),
            }
        }
    }
    candidates.sort_unstable();
    let mut pairs: Vec<Pair> = Vec::new();
    for &(_, is_rail, port, offer) in &candidates {
        if is_rail && pairs.iter().all(|taken| taken.0 != port && taken.1 != offer) {
            pairs.push((port, offer));
        }
    }
    if pairs.len() < 2 {
        let best = candidates.first().map(|&(_, _, port, offer)| vec![(port, offer)]);
        return best.ok_or(obstacle.unwrap_or_else(|| "there are no ports".into()));
    }
    pairs.sort_unstable();
    Ok(pairs)
}

//! The rates and loads of links, as text and as JSON.

use std::cmp::Reverse;
use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use crate::fabric::load::Load;
use crate::fabric::rate::{SlowLink, slow_links};
use crate::fabric::topology::{Fabric, Port, SwitchPort};
use crate::fabric::wording::{counted, write_lines};

/// How many links the text shows; `--json` has all.
const MAX_SLOW: usize = 20;
const MAX_BUSIEST: usize = 5;

#[derive(Serialize)]
pub struct Rates {
    slow_links: Vec<Slow>,
    #[serde(skip)]
    known: bool,
}

#[derive(Serialize)]
struct Slow {
    #[serde(flatten)]
    link: Link,
    usual_rate: String,
    narrower: bool,
    slower: bool,
    slow_switch: Option<String>,
}

#[derive(Serialize)]
pub struct Loads {
    mean_hops: f64,
    max_hops: u32,
    busiest_link: Option<String>,
    busiest_link_pairs: u64,
    /// The busiest first.
    link_load: Vec<Loaded>,
}

#[derive(Serialize)]
struct Loaded {
    #[serde(flatten)]
    link: Link,
    pairs: u64,
}

#[derive(Serialize)]
struct Link {
    link: String,
    switch: String,
    guid: String,
    port: Port,
    rate: Option<String>,
}

impl Link {
    fn new(fabric: &Fabric, at: SwitchPort) -> Self {
        let switch = &fabric.switches[at.switch];
        Self {
            link: fabric.cable_name(at),
            switch: switch.to_string(),
            guid: format!("{:#018x}", switch.endpoint.node_guid),
            port: at.port,
            rate: fabric.rate(at).map(|it| it.to_string()),
        }
    }
}

impl Rates {
    pub fn of(fabric: &Fabric) -> Self {
        let slow =
            slow_links(fabric).into_iter().map(|SlowLink { at, rate, usual, slow_switch }| Slow {
                link: Link::new(fabric, at),
                usual_rate: usual.to_string(),
                narrower: rate.width < usual.width,
                slower: rate.speed < usual.speed,
                slow_switch: slow_switch.map(|it| fabric.switches[it].to_string()),
            });
        let known = fabric.switches.iter().any(|it| it.rates.iter().any(Option::is_some));
        Self { slow_links: slow.collect(), known }
    }
}

impl Loads {
    pub fn of(fabric: &Fabric, load: &Load) -> Self {
        let links = load.each().sorted_by_key(|&(_, pairs)| Reverse(pairs));
        let links = links.map(|(at, pairs)| Loaded { link: Link::new(fabric, at), pairs });
        let link_load = links.collect_vec();
        Self {
            mean_hops: load.mean_hops(),
            max_hops: load.max_hops,
            busiest_link: link_load.first().map(|it| it.link.link.clone()),
            busiest_link_pairs: link_load.first().map_or(0, |it| it.pairs),
            link_load,
        }
    }
}

impl fmt::Display for Rates {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.slow_links.len() {
            0 if self.known => f.write_str("No link is narrower or slower than its neighbours."),
            0 => f.write_str("The topology does not tell the width and speed of its links."),
            some => {
                write!(f, "Narrower or slower than its neighbours, {}:", counted(some, "link"))?;
                write_lines(f, &self.slow_links, MAX_SLOW)
            }
        }
    }
}

impl fmt::Display for Slow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Link { link, rate, .. } = &self.link;
        let how = match (self.narrower, self.slower) {
            (true, true) => "narrower and slower",
            (true, false) => "narrower",
            _ => "slower",
        };
        write!(f, "{link}: {}, {how} than {}", rate.as_deref().unwrap_or("?"), self.usual_rate)?;
        self.slow_switch.iter().try_for_each(|it| write!(f, "; {it} runs no link faster"))
    }
}

impl fmt::Display for Loads {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Hops between switches: mean {:.3}, most {}.", self.mean_hops, self.max_hops)?;
        let (links, used) = (&self.link_load, self.link_load.partition_point(|it| it.pairs > 0));
        if used == 0 {
            return Ok(());
        }
        write!(
            f,
            "\nLink load, in pairs of hosts one way: median {}, least {}",
            links[used / 2].pairs,
            links[used - 1].pairs
        )?;
        if used < links.len() {
            write!(f, ", and none on {} of {}", links.len() - used, links.len())?;
        }
        f.write_str(". The busiest:")?;
        links[..used.min(MAX_BUSIEST)].iter().try_for_each(|Loaded { link, pairs }| {
            write!(f, "\n  {}: {}", link.link, counted(*pairs as usize, "pair"))
        })
    }
}

//! The findings of all ranks, for people and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;
use serde::Serialize;
use spinwire::Absence;
use spinwire_control::job::name_ranks;

use super::probe::{Failed, Findings, Pair, Passed, keep_slowest};

/// Failures that the text spells out.
const MOST_SHOWN: usize = 20;
const MOST_SUSPECTS: usize = 5;

/// Pairs are counted in order, so each that is probed counts twice.
#[derive(Default, Serialize)]
pub struct Report {
    ranks: usize,
    hosts: usize,
    pairs: usize,
    pairs_ok: usize,
    pairs_encrypted: usize,
    pairs_failed: usize,
    failed: Vec<Failed>,
    slowest: Vec<Passed>,
    missing: Vec<usize>,
    unreported: Vec<usize>,
    error: Option<String>,
    #[serde(skip)]
    host_names: BTreeSet<String>,
    /// The ranks that gave each.
    #[serde(skip)]
    notices: BTreeMap<String, Vec<usize>>,
}

impl Report {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, pairs: ranks * (ranks - 1), ..Self::default() }
    }

    pub fn add(&mut self, rank: usize, findings: Option<Findings>) {
        let Some(findings) = findings else { return self.unreported.push(rank) };
        self.host_names.insert(findings.host);
        self.hosts = self.host_names.len();
        self.pairs_ok += 2 * findings.passed;
        self.pairs_encrypted += 2 * findings.encrypted;
        self.pairs_failed += 2 * findings.failed;
        self.failed.extend(findings.failures.into_iter().sorted_by_key(|failed| failed.pair.to));
        self.slowest.extend(findings.slowest);
        keep_slowest(&mut self.slowest);
        for notice in findings.notices {
            self.notices.entry(notice).or_default().push(rank);
        }
    }

    pub fn without(self, absence: &Absence) -> Self {
        Self { missing: absence.missing().into(), error: Some(absence.to_string()), ..self }
    }

    pub fn is_healthy(&self) -> bool {
        self.pairs_ok == self.pairs && self.error.is_none()
    }

    pub fn notices(&self) -> impl Iterator<Item = String> {
        let notices = self.notices.iter().take(MOST_SHOWN);
        notices.map(|(notice, ranks)| format!("{}: {notice}", name_ranks(ranks)))
    }

    /// The hosts that are in most of the failures, with their counts.
    fn suspects(&self) -> impl Iterator<Item = (usize, &String)> {
        let ends = self
            .failed
            .iter()
            .flat_map(|Failed { pair, .. }| [&pair.from_host, &pair.to_host].into_iter().dedup());
        let counts = ends.sorted().dedup_with_count();
        counts.sorted_by_key(|(count, _)| std::cmp::Reverse(*count)).take(MOST_SUSPECTS)
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { from, from_host, to, to_host } = self;
        write!(formatter, "rank {from} on {from_host} and rank {to} on {to_host}")
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", counted(self.ranks, "rank"))?;
        if self.error.is_none() {
            write!(out, " on {}", counted(self.hosts, "host"))?;
        }
        write!(out, ": {} of {} ordered pairs ok", self.pairs_ok, self.pairs)?;
        if self.pairs_ok > 0 {
            write!(out, "\nEncrypted: {} of those {}", self.pairs_encrypted, self.pairs_ok)?;
        }
        if self.ranks == 1 {
            write!(
                out,
                "\nTo check more, start it under a launcher: spinwire run -n 4 -- spinwire ping"
            )?;
        }
        for (heading, ranks) in [("Missing", &self.missing), ("No findings from", &self.unreported)]
        {
            if !ranks.is_empty() {
                write!(out, "\n{heading}: {}", name_ranks(ranks))?;
            }
        }
        if !self.failed.is_empty() {
            write!(out, "\nFailed:")?;
            for Failed { pair, error } in self.failed.iter().take(MOST_SHOWN) {
                write!(out, "\n  {pair}: {error}")?;
            }
            if let more @ 1.. =
                (self.pairs_failed / 2).saturating_sub(self.failed.len().min(MOST_SHOWN))
            {
                write!(out, "\n  and {more} more")?;
            }
        }
        if self.hosts > 2 && self.failed.len() > 1 {
            let suspects = self.suspects().map(|(count, host)| format!("{host} ({count})"));
            write!(out, "\nHosts in most failures: {}", suspects.format(", "))?;
        }
        if !self.slowest.is_empty() {
            write!(out, "\nSlowest round trips:")?;
        }
        for Passed { pair, link, encrypted, round_trip_ns } in &self.slowest {
            let cipher = if *encrypted { ", encrypted" } else { "" };
            write!(out, "\n  {:>9.1} us  {link:<5}  {pair}{cipher}", *round_trip_ns as f64 / 1e3)?;
        }
        Ok(())
    }
}

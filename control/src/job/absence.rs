//! Saying which ranks did not come to a barrier.

use std::fmt;
use std::time::Duration;

use super::host_name;
use crate::settings::format_duration;
use crate::text::list;

/// Runs of ranks that a text spells out.
const MOST_RUNS: usize = 64;

/// Some ranks did not join the job, or did not reach a barrier. The text lists them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Absence {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) missing: Vec<usize>,
    /// The ranks of which this one can tell, unless that is all of them.
    pub(super) seen: Option<Vec<usize>>,
    /// Nothing if the missing ranks have ended.
    pub(super) waited: Option<Duration>,
    pub(super) is_at_start: bool,
}

impl Absence {
    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The ranks that are known to be missing, in rising order. Only `spinwire run` tells of all.
    /// Under other launchers a rank knows of those on its own host.
    pub fn missing(&self) -> &[usize] {
        &self.missing
    }

    /// Whether they have ended, so that waiting longer is of no use.
    pub fn have_ended(&self) -> bool {
        self.waited.is_none()
    }

    /// Whether no lower rank is there that knows the same. If only such ranks print the error, a
    /// large job prints it once for each host at most.
    pub fn is_first_witness(&self) -> bool {
        let is_seen = |rank: &usize| self.seen.as_ref().is_none_or(|seen| seen.contains(rank));
        (0..self.rank).filter(is_seen).all(|rank| self.missing.contains(&rank))
    }
}

impl fmt::Display for Absence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (goal, remedy) = match self.is_at_start {
            true => ("join the job", "check that every rank starts, or raise join_timeout"),
            false => {
                ("reach the barrier", "check that every rank runs and calls it, or wait longer")
            }
        };
        let (missing, size, host) = (name_ranks(&self.missing), self.size, host_name());
        let Some(waited) = self.waited.map(format_duration) else {
            return write!(
                formatter,
                "{missing} of {size} ended and did not {goal}; every rank must, so see why it ended"
            );
        };
        match (self.missing.is_empty(), &self.seen) {
            (false, None) => {
                write!(formatter, "{missing} of {size} did not {goal} within {waited}")
            }
            (true, None) => {
                write!(formatter, "the last of {size} ranks did not {goal} within {waited}")
            }
            (false, Some(_)) => write!(
                formatter,
                "{missing} of {size}, on {host}, did not {goal} within {waited}, and the ranks \
                 on other hosts report theirs"
            ),
            (true, Some(seen)) => write!(
                formatter,
                "some of {size} ranks did not {goal} within {waited}; they are on other hosts than \
                 {host}, which has {}",
                name_ranks(seen)
            ),
        }?;
        write!(formatter, "; {remedy}")
    }
}

impl std::error::Error for Absence {}

/// Writes rising ranks as `rank 3`, or `ranks 1, 4-7`.
pub fn name_ranks(ranks: &[usize]) -> String {
    let mut runs = ranks.chunk_by(|rank, next| rank + 1 == *next);
    let shown = list(runs.by_ref().take(MOST_RUNS).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    }));
    match (ranks.len(), runs.flatten().count()) {
        (1, _) => format!("rank {shown}"),
        (_, 0) => format!("ranks {shown}"),
        (_, more) => format!("ranks {shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_named_in_runs_and_a_long_list_is_cut() {
        assert_eq!(name_ranks(&[3]), "rank 3");
        assert_eq!(name_ranks(&[0, 2, 3, 4, 9]), "ranks 0, 2-4, 9");
        let every_other = Vec::from_iter((0..200).step_by(2));
        assert!(name_ranks(&every_other).ends_with("124, 126 and 36 more"));
    }

    #[test]
    fn a_rank_that_sees_only_its_own_host_names_it() {
        for (missing, words) in [(vec![5], "rank 5 of 8, on"), (vec![], "other hosts than")] {
            let (seen, waited) = (Some(vec![4, 5]), Some(Duration::from_secs(1)));
            let text = Absence { rank: 4, size: 8, missing, seen, waited, is_at_start: true };
            assert!(text.to_string().contains(&format!("{words} {},", host_name())), "{text}");
        }
    }

    #[test]
    fn the_first_witness_is_the_lowest_rank_present_of_those_seen() {
        let is_first = |rank, seen| {
            let missing = vec![0, 4];
            Absence { rank, size: 8, missing, seen, waited: None, is_at_start: true }
                .is_first_witness()
        };
        assert!(is_first(1, None) && !is_first(2, None) && !is_first(5, None));
        assert!(is_first(5, Some(vec![4, 5, 6])) && !is_first(6, Some(vec![4, 5, 6])));
    }
}

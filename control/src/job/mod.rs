//! A process's place in a parallel job: its rank, the barrier, and the other ranks' addresses.
//!
//! All of it goes through the launcher, so no rank is contacted on its account.

mod absence;
mod arrivals;
mod environment;
pub mod line;
mod pmi;
mod pmix;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::MutexGuard;
use std::time::Duration;

pub use absence::{Absence, name_ranks};
use arrivals::Arrivals;
pub(crate) use environment::label;
use rustix::process::{PTracer, Pid, getpid, set_ptracer};

use crate::address::WorkerId;
use crate::limits::LONGEST_NAME;
use crate::text::printable;
use crate::{Address, Error, Settings};

const RANK_INFO: &str = "card";
/// A launcher that is starting ranks answers late, and one lost answer ends the conversation.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);

/// Where the launcher has put this process.
struct Place {
    job: String,
    rank: usize,
    size: usize,
    /// The process of which this host's ranks descend.
    launcher: Option<Pid>,
}

/// How a barrier ended.
enum Release {
    Passed,
    /// These ranks ended without reaching it.
    Deserted(Vec<usize>),
}

/// Who has not reached the barrier, as far as the launcher will say.
enum Absentees {
    Missing(Vec<usize>),
    /// It tells only which ranks are on this host.
    Neighbours(Vec<usize>),
}

/// What every launcher offers. A value that is put can be got by all after the next barrier.
trait Launcher: Send {
    fn put(&mut self, name: &str, value: &[u8]) -> Result<(), Error>;
    fn get(&mut self, rank: usize, name: &str) -> Result<Option<Vec<u8>>, Error>;
    fn enter_barrier(&mut self) -> Result<(), Error>;
    fn await_release(&mut self, timeout: Duration) -> Result<Option<Release>, Error>;
    fn absentees(&mut self) -> Result<Absentees, Error>;
    /// Says that the process ends by its own choice.
    fn leave(&mut self);
}

/// What a rank tells the others of itself.
struct RankInfo {
    first_worker: Address,
    host: String,
}

/// One rank's tie to its launcher.
pub struct Membership {
    launcher: Box<dyn Launcher>,
    place: Place,
    rank_infos: HashMap<usize, RankInfo>,
    arrivals: Arrivals,
    barriers_passed: u64,
    is_at_barrier: bool,
    /// The launcher says only once that a barrier has failed, and it would be awaited in vain.
    barrier_failure: Option<String>,
    owner: Pid,
}

/// How the `spinwire` command reaches the launcher of a public `Job`, which a program cannot.
#[doc(hidden)]
pub trait Member {
    fn membership(&self) -> Result<MutexGuard<'_, Membership>, Error>;
}

impl Membership {
    /// Finds the launcher, if there is one, and opens the conversation with it.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        settings.validate()?;
        let values = settings.values();
        let (launcher, place) = environment::detect(values.join_timeout.max(LEAST_PATIENCE))?;
        if let Some(launcher) = place.launcher.filter(|_| values.direct_copy && place.size > 1) {
            // Yama keeps siblings out of each other's memory, unless they name a common ancestor.
            // The call fails where there is no Yama.
            let _ = set_ptracer(PTracer::ProcessID(launcher));
        }
        Ok(Self::new(launcher, place))
    }

    fn new(launcher: Box<dyn Launcher>, place: Place) -> Self {
        Self {
            launcher,
            arrivals: Arrivals::new(&place),
            place,
            rank_infos: HashMap::new(),
            barriers_passed: 0,
            is_at_barrier: false,
            barrier_failure: None,
            owner: getpid(),
        }
    }

    pub fn rank(&self) -> usize {
        self.place.rank
    }

    pub fn size(&self) -> usize {
        self.place.size
    }

    /// Fills in the labels that the user has left open, so that errors and tools name the rank.
    pub fn label(&self, mut settings: Settings) -> Settings {
        let (Place { job, rank, .. }, given) = (&self.place, settings.values().clone());
        if given.name.is_none() {
            let name = format!("rank {rank} on {}", host_name());
            settings = settings.name(printable(&name, LONGEST_NAME));
        }
        if given.job.is_none() && !job.is_empty() {
            settings = settings
                .job(environment::job_label().unwrap_or_else(|| printable(job, LONGEST_NAME)));
        }
        settings.rank(given.rank.unwrap_or(*rank as u32))
    }

    /// Tells the other ranks where this one is. They can look it up after the next barrier.
    pub fn publish_address(&mut self, first_worker: Address) -> Result<(), Error> {
        let host = host_name();
        self.put(RANK_INFO, &[&first_worker.to_bytes(), host.as_bytes()].concat())?;
        self.rank_infos.insert(self.place.rank, RankInfo { first_worker, host });
        Ok(())
    }

    pub fn address(&mut self, rank: usize, worker: WorkerId) -> Result<Address, Error> {
        Ok(self.rank_info(rank)?.first_worker.sibling(worker))
    }

    pub fn host(&mut self, rank: usize) -> Result<String, Error> {
        Ok(self.rank_info(rank)?.host.clone())
    }

    fn rank_info(&mut self, rank: usize) -> Result<&RankInfo, Error> {
        if rank >= self.place.size {
            return Err(Error::NoSuchRank { rank, size: self.place.size });
        }
        let place = match self.rank_infos.entry(rank) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(place) => place,
        };
        let bytes = self.launcher.get(rank, RANK_INFO)?.ok_or_else(|| {
            Error::Launcher(format!(
                "the launcher has no address of rank {rank}; check that every rank joins the job, \
                 and that none ends before a last barrier"
            ))
        })?;
        let (address, host) = bytes.split_at(Address::LEN.min(bytes.len()));
        let host = printable(&String::from_utf8_lossy(host), LONGEST_NAME);
        Ok(place.insert(RankInfo { first_worker: Address::from_bytes(address)?, host }))
    }

    /// Every rank must put the same names between the same two barriers, and each name once.
    pub fn put(&mut self, name: &str, value: &[u8]) -> Result<(), Error> {
        self.launcher.put(name, value)
    }

    pub fn get(&mut self, rank: usize, name: &str) -> Result<Option<Vec<u8>>, Error> {
        self.launcher.get(rank, name)
    }

    /// Enters the next barrier, unless the last one is still to be passed, and waits up to `timeout`.
    /// Gives nothing while it is not over.
    pub fn barrier(&mut self, timeout: Duration) -> Result<Option<Result<(), Absence>>, Error> {
        if let Some(text) = &self.barrier_failure {
            return Err(Error::Launcher(text.clone()));
        } else if !self.is_at_barrier {
            self.arrivals.announce(self.barriers_passed);
            self.launcher.enter_barrier()?;
            self.is_at_barrier = true;
        }
        let release = self.launcher.await_release(timeout);
        self.barrier_failure = release.as_ref().err().map(Error::to_string);
        Ok(release?.map(|release| {
            self.is_at_barrier = false;
            match release {
                Release::Passed => {
                    self.barriers_passed += 1;
                    Ok(())
                }
                Release::Deserted(ranks) => Err(self.absence(ranks, None, None)),
            }
        }))
    }

    /// Finds out who has kept this rank at the barrier for the time `waited`, unless they have just come.
    pub fn find_absent(&mut self, waited: Duration) -> Result<Result<(), Absence>, Error> {
        let absence = match self.launcher.absentees()? {
            Absentees::Missing(ranks) => self.absence(ranks, None, Some(waited)),
            Absentees::Neighbours(ranks) => {
                let missing = self.arrivals.missing(&ranks, self.barriers_passed);
                let seen = (ranks.len() < self.place.size).then_some(ranks);
                self.absence(missing, seen, Some(waited))
            }
        };
        Ok(self.barrier(Duration::ZERO)?.unwrap_or(Err(absence)))
    }

    fn absence(
        &self,
        missing: Vec<usize>,
        seen: Option<Vec<usize>>,
        waited: Option<Duration>,
    ) -> Absence {
        let Place { rank, size, .. } = self.place;
        Absence { rank, size, missing, seen, waited, is_at_start: self.barriers_passed == 0 }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.owner != getpid() {
            return;
        }
        if self.is_at_barrier || self.barriers_passed == 0 || std::thread::panicking() {
            // The launcher should see a failure, and the other ranks that this one had arrived.
            self.arrivals.keep_until_exit();
        } else {
            self.launcher.leave();
        }
    }
}

pub fn host_name() -> String {
    printable(&rustix::system::uname().nodename().to_string_lossy(), LONGEST_NAME)
}

/// Reads `0,1,5`, as launchers write a set of ranks.
fn parse_ranks(text: &str) -> Vec<usize> {
    let mut ranks: Vec<_> = text.split(',').filter_map(|rank| rank.parse().ok()).collect();
    ranks.sort_unstable();
    ranks
}

/// The launcher of a job of one.
#[derive(Default)]
struct Singleton(HashMap<String, Vec<u8>>);

impl Launcher for Singleton {
    fn put(&mut self, name: &str, value: &[u8]) -> Result<(), Error> {
        self.0.insert(name.into(), value.into());
        Ok(())
    }

    fn get(&mut self, _: usize, name: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.0.get(name).cloned())
    }

    fn enter_barrier(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn await_release(&mut self, _: Duration) -> Result<Option<Release>, Error> {
        Ok(Some(Release::Passed))
    }

    fn absentees(&mut self) -> Result<Absentees, Error> {
        Ok(Absentees::Missing(Vec::new()))
    }

    fn leave(&mut self) {}
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_barrier_that_the_launcher_has_failed_is_not_waited_for_again() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        let answers = "cmd=response_to_init\ncmd=my_kvsname\ncmd=barrier_out rc=1 msg=broken\n";
        theirs.write_all(answers.as_bytes()).unwrap();
        let ours: &'static UnixStream = Box::leak(Box::new(ours));
        let (pmi, place) = pmi::Pmi::open(ours.as_fd(), 0, 2, Duration::ZERO).unwrap();
        let mut membership = Membership::new(Box::new(pmi), place);
        for _ in 0..2 {
            assert!(membership.barrier(Duration::ZERO).unwrap_err().to_string().contains("broken"));
        }
    }
}

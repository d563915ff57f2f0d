//! A client of PMIx, which Open MPI's `mpirun` and `srun --mpi=pmix` serve.

mod library;

use std::sync::mpsc::Receiver;
use std::time::Duration;

use library::{Client, Datum, Directive, EVERY_RANK, Status, TIMED_OUT};
use rustix::process::getppid;

use super::{Absentees, Launcher, Place, Release, parse_ranks};
use crate::Error;

pub struct Pmix {
    client: Client,
    timeout: Duration,
    /// Answers when the barrier that was entered is over.
    fence: Option<Receiver<Status>>,
    fences_entered: u64,
    has_put: bool,
}

impl Pmix {
    pub fn open(timeout: Duration) -> Result<(Self, Place), Error> {
        let client = Client::start()?;
        let (rank, size) = (client.rank() as usize, client.get(EVERY_RANK, "pmix.job.size", &[])?);
        let size = match size {
            Some(Datum::Number(size)) if rank < size as usize => size as usize,
            _ => {
                return Err(Error::Launcher(
                    "the launcher's PMIx server gives no size of the job; see its own output"
                        .into(),
                ));
            }
        };
        let launcher = getppid().filter(|parent| !parent.is_init());
        let place = Place { job: client.namespace(), rank, size, launcher };
        Ok((Self { client, timeout, fence: None, fences_entered: 0, has_put: false }, place))
    }

    fn is_slurm(&self) -> bool {
        self.client.namespace().starts_with("slurm.")
    }
}

impl Launcher for Pmix {
    fn put(&mut self, name: &str, value: &[u8]) -> Result<(), Error> {
        self.has_put = true;
        self.client.put(&key(name), value)
    }

    fn get(&mut self, rank: usize, name: &str) -> Result<Option<Vec<u8>>, Error> {
        // What a rank has not put by now, it may never put.
        let patience = match self.fence {
            Some(_) if name != super::RANK_INFO => Directive::flag("pmix.immediate"),
            _ => Directive::seconds("pmix.timeout", self.timeout),
        };
        Ok(match self.client.get(rank as u32, &key(name), &[patience])? {
            Some(Datum::Bytes(bytes)) => Some(bytes),
            _ => None,
        })
    }

    fn enter_barrier(&mut self) -> Result<(), Error> {
        // Addresses are fetched one by one. A server keeps what it has fetched of a rank, so later
        // values have to be brought by the barrier.
        let collects = std::mem::take(&mut self.has_put) && self.fences_entered > 0;
        // Slurm 22.05 lets a host through early from a barrier that does not collect.
        self.fence = Some(self.client.fence(collects || self.is_slurm()));
        self.fences_entered += 1;
        Ok(())
    }

    fn await_release(&mut self, timeout: Duration) -> Result<Option<Release>, Error> {
        let status = self.fence.as_ref().and_then(|fence| fence.recv_timeout(timeout).ok());
        let Some(status) = status else { return Ok(None) };
        if status == TIMED_OUT && self.is_slurm() {
            return Err(Error::Launcher(
                "Slurm ended the barrier, as some rank did not reach it within its PMIxTimeout, by \
                 default 300 s; export a longer SLURM_PMIX_TIMEOUT, or use --mpi=pmi2"
                    .into(),
            ));
        }
        self.client.check("pass a barrier", status)?;
        self.fence = None;
        Ok(Some(Release::Passed))
    }

    fn absentees(&mut self) -> Result<Absentees, Error> {
        let peers =
            self.client.get(EVERY_RANK, "pmix.lpeers", &[Directive::flag("pmix.immediate")]);
        Ok(Absentees::Neighbours(match peers? {
            Some(Datum::Text(ranks)) => parse_ranks(&ranks),
            _ => vec![self.client.rank() as usize],
        }))
    }

    fn leave(&mut self) {
        self.client.finalize();
    }
}

fn key(name: &str) -> String {
    format!("spinwire.{name}")
}

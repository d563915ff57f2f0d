//! Telling from the environment which launcher started this process.

use std::env;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::pmi::{self, Pmi};
use super::pmix::Pmix;
use super::{Launcher, Place, Singleton};
use crate::Error;
use crate::limits::LONGEST_NAME;
use crate::settings::Values;
use crate::text::printable;

fn variable<T: FromStr>(name: &str) -> Option<T> {
    env::var(name).ok()?.parse().ok()
}

fn is_set(name: &str) -> bool {
    env::var_os(name).is_some_and(|value| !value.is_empty())
}

pub fn detect(timeout: Duration) -> Result<(Box<dyn Launcher>, Place), Error> {
    // The variables of an outer launcher are inherited, but its socket seldom is.
    if let Some(socket) = variable("PMI_FD").and_then(pmi::inherited_socket) {
        let (rank, size) = (variable("PMI_RANK"), variable("PMI_SIZE"));
        let (rank, size) = rank.zip(size).filter(|(rank, size)| rank < size).ok_or_else(|| {
            refusal("PMI_RANK and PMI_SIZE do not give a rank of a job; leave them as the launcher set them")
        })?;
        claim_launcher()?;
        let (pmi, place) = Pmi::open(socket, rank, size, timeout)?;
        Ok((Box::new(pmi), place))
    } else if is_set("PMIX_NAMESPACE") {
        claim_launcher()?;
        let (pmix, place) = Pmix::open(timeout)?;
        Ok((Box::new(pmix), place))
    } else if is_set("PMI_FD") {
        Err(refusal(
            "PMI_FD does not name the launcher's socket; have whatever starts this program pass \
             that descriptor on, or unset PMI_FD and PMI_SIZE for a job of one",
        ))
    } else if is_set("PMI_PORT") {
        Err(refusal("the launcher offers PMI on a port only; start mpiexec without -pmi-port"))
    } else if variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks: usize| tasks > 1) {
        Err(refusal("srun gave its tasks no way to find each other; add --mpi=pmi2 or --mpi=pmix"))
    } else if variable("PMI_SIZE").is_some_and(|ranks: usize| ranks > 1) {
        Err(refusal(
            "PMI_SIZE tells of several ranks, but the launcher offers neither PMI_FD nor PMIx; have \
             it serve one of them, or unset PMI_SIZE for a job of one",
        ))
    } else {
        let place = Place { job: String::new(), rank: 0, size: 1, launcher: None };
        Ok((Box::<Singleton>::default(), place))
    }
}

fn refusal(text: &str) -> Error {
    Error::Launcher(text.into())
}

fn claim_launcher() -> Result<(), Error> {
    static IS_CLAIMED: AtomicBool = AtomicBool::new(false);
    match IS_CLAIMED.swap(true, Relaxed) {
        true => Err(refusal("a process can join its job only once; keep the job, and share it")),
        false => Ok(()),
    }
}

/// What an operator knows the job by.
pub fn job_label() -> Option<String> {
    let names = ["SLURM_JOB_ID", "SPINWIRE_RUN_JOB", "PMIX_NAMESPACE"];
    let label = names.into_iter().filter_map(variable::<String>).find(|it| !it.is_empty())?;
    Some(printable(&label, LONGEST_NAME))
}

/// Labels any node that a launcher has started, such as that of an MPI library.
pub fn label(values: &mut Values) {
    values.job = values.job.take().or_else(job_label);
    values.rank = values.rank.or_else(|| ["PMI_RANK", "PMIX_RANK"].into_iter().find_map(variable));
}

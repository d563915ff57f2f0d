//! A process's part in a parallel job.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use spinwire_control::job::{Member, Membership};
use spinwire_control::settings::Values;

use crate::{Absence, Address, Error, Node, Peer, Settings, SetupError, Worker};

/// One rank of a job that `mpirun`, `mpiexec`, `srun` or `spinwire run` has started. Without a
/// launcher, the job has this one rank.
///
/// ```
/// use std::time::Duration;
/// use spinwire::{Job, Settings};
///
/// # fn main() -> Result<(), spinwire::Error> {
/// # let settings = Settings::default().bind(std::net::Ipv4Addr::LOCALHOST);
/// let (job, mut worker) = Job::join(settings)?;
/// let next = job.peer(&mut worker, (job.rank() + 1) % job.size())?;
/// worker.send_tagged(next, 0, b"hello")?;
/// let received = worker.receive(0, vec![0; 64], Duration::from_secs(10))?;
/// assert_eq!(received.data(), b"hello");
/// job.barrier(&mut worker, Duration::from_secs(10))?;
/// # Ok(()) }
/// ```
///
/// Any thread may use a clone. Dropping the last one tells the launcher that this rank is through;
/// most launchers end the job if a process exits without that.
#[derive(Clone)]
pub struct Job {
    rank: usize,
    size: usize,
    node: Node,
    process: u32,
    membership: Arc<Mutex<Membership>>,
}

impl Job {
    /// Joins the job, and gives this rank's first worker. It returns once every rank has joined, or
    /// gives [`Error::Absent`] after `join_timeout`. No key is needed.
    ///
    /// A process can join once, and not beside an MPI library, which has the launcher to itself.
    pub fn join(settings: Settings) -> Result<(Self, Worker), Error> {
        let timeout = Values::of(&settings).join_timeout;
        let mut membership = Membership::open(&settings)?;
        let node = Node::start(membership.label(settings))?;
        let worker = node.worker()?;
        membership.publish_address(worker.address())?;
        let outcome = membership.barrier(timeout)?;
        conclude(&mut membership, outcome, timeout)?;
        let (rank, size, process) = (membership.rank(), membership.size(), std::process::id());
        Ok((Self { rank, size, node, process, membership: Arc::new(membership.into()) }, worker))
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This rank's node, which makes further workers. They are numbered from 1 as they are made.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The handle by which `worker` reaches the first worker of `rank`.
    ///
    /// The first call for a rank asks the launcher, and contact is made at the first send. Keep the
    /// handle, since every call takes a lock.
    pub fn peer(&self, worker: &mut Worker, rank: usize) -> Result<Peer, Error> {
        worker.peer(&self.address(rank, 0)?)
    }

    /// The address of the worker numbered `worker` of `rank`, for [`Worker::peer`] or
    /// [`Worker::connect`]. Contact waits up to the peer timeout for that worker to be made.
    pub fn address(&self, rank: usize, worker: u32) -> Result<Address, Error> {
        Ok(self.membership()?.address(rank, worker)?)
    }

    /// The name of the host on which `rank` runs.
    pub fn host(&self, rank: usize) -> Result<String, Error> {
        Ok(self.membership()?.host(rank)?)
    }

    /// Polls `worker` until every rank has called this. One thread of each rank does so.
    ///
    /// It goes through the launcher and contacts no rank, so it is slower than a message and says
    /// nothing of those under way. After a timeout, the next call waits for the same barrier.
    pub fn barrier(&self, worker: &mut Worker, timeout: Duration) -> Result<(), Error> {
        let look = || self.membership()?.barrier(Duration::ZERO);
        let outcome = worker.wait_until(timeout, || look().transpose())?.transpose()?;
        conclude(&mut *self.membership()?, outcome, timeout)
    }
}

impl Member for Job {
    fn membership(&self) -> Result<MutexGuard<'_, Membership>, SetupError> {
        // In a forked child the mutex may be held by a thread that is not there.
        if self.process != std::process::id() {
            return Err(SetupError::Forked);
        }
        Ok(self.membership.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn conclude(
    membership: &mut Membership,
    outcome: Option<Result<(), Absence>>,
    waited: Duration,
) -> Result<(), Error> {
    Ok(outcome.map_or_else(|| membership.find_absent(waited), Ok)??)
}

impl std::fmt::Debug for Job {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Job")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}

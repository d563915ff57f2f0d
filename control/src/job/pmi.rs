//! A client of PMI-1.1, which hydra, `srun --mpi=pmi2` and `spinwire run` serve on a socket.
#![allow(unsafe_code)]

use std::fmt::Display;
use std::iter::repeat_n;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketType, recv, send, sockopt};
use rustix::process::Pid;

use super::line::{LONGEST_LINE, Line, MAPPING, MISSING};
use super::{Absentees, Launcher, Place, Release, parse_ranks};
use crate::Error;
use crate::settings::format_duration;

/// The bytes of a value in one request. Slurm reads no line of over 1,024 characters.
const PIECE: usize = 320;
/// Ends each piece but the last.
const MORE: char = '+';

/// The local stream socket with this number, if there is one. It is never closed, as hydra would
/// take that for a crash, and end the job before this process could say what is wrong.
pub fn inherited_socket(number: RawFd) -> Option<BorrowedFd<'static>> {
    // SAFETY: the launcher opened it for us alone. If it did not, the look at its type fails.
    let socket = (number >= 0).then(|| unsafe { BorrowedFd::borrow_raw(number) })?;
    // A rank's child inherits the number alone, and may have a connection of its own there.
    let kind = (sockopt::socket_domain(socket), sockopt::socket_type(socket));
    (kind == (Ok(AddressFamily::UNIX), Ok(SocketType::STREAM))).then_some(socket)
}

pub struct Pmi {
    socket: BorrowedFd<'static>,
    timeout: Duration,
    job: String,
    rank: usize,
    size: usize,
    unread: Vec<u8>,
    /// The end of a barrier, which came while another answer was awaited.
    release: Option<Line>,
    /// After a lost answer, a later one could be taken for the wrong question's.
    breakdown: Option<String>,
}

impl Pmi {
    pub fn open(
        socket: BorrowedFd<'static>,
        rank: usize,
        size: usize,
        timeout: Duration,
    ) -> Result<(Self, Place), Error> {
        fcntl_setfd(socket, FdFlags::CLOEXEC)
            .map_err(Error::system("take the launcher's socket"))?;
        let (job, unread) = Default::default();
        let mut pmi =
            Self { socket, timeout, job, rank, size, unread, release: None, breakdown: None };
        pmi.demand("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let answer = pmi.demand("get_my_kvsname", "my_kvsname")?;
        pmi.job = answer.field("kvsname").unwrap_or_default().into();
        let place = Place { job: pmi.job.clone(), rank, size, launcher: maker_of(socket) };
        Ok((pmi, place))
    }

    fn fail(&mut self, what: impl Display) -> Error {
        let text = format!("the launcher {what}; see its own output, and start the job again");
        Error::Launcher(self.breakdown.insert(text).clone())
    }

    fn tell(&mut self, request: &str) -> Result<(), Error> {
        if let Some(text) = &self.breakdown {
            return Err(Error::Launcher(text.clone()));
        }
        // Slurm takes whatever one read gives for one request, and a barrier has no prompt answer.
        let start = Instant::now();
        while has_unread_output(self.socket) && start.elapsed() < self.timeout {
            std::thread::sleep(Duration::from_micros(200));
        }
        let line = format!("cmd={request}\n");
        match retry_on_intr(|| send(self.socket, line.as_bytes(), SendFlags::NOSIGNAL)) {
            Ok(sent) if sent == line.len() => Ok(()),
            _ => Err(self.fail("has closed its PMI socket")),
        }
    }

    fn hear(&mut self, timeout: Duration) -> Result<Option<Line>, Error> {
        let (start, mut buffer) = (Instant::now(), [0; 2048]);
        loop {
            if let Some(line) = Line::take(&mut self.unread) {
                return Ok(Some(line));
            } else if self.unread.len() > LONGEST_LINE {
                return Err(self.fail("sent something that is not PMI"));
            }
            match recv(self.socket, &mut buffer, RecvFlags::DONTWAIT) {
                Ok((len @ 1.., _)) => self.unread.extend(&buffer[..len]),
                Err(Errno::AGAIN | Errno::INTR) => {
                    let Some(left) = timeout.checked_sub(start.elapsed()) else { return Ok(None) };
                    let readable = &mut [PollFd::new(&self.socket, PollFlags::IN)];
                    // However it ends, the next turn looks again.
                    let _ = poll(readable, left.try_into().ok().as_ref());
                }
                _ => return Err(self.fail("has closed its PMI socket")),
            }
        }
    }

    fn ask(&mut self, request: &str, answer: &str) -> Result<Line, Error> {
        self.tell(request)?;
        loop {
            match self.hear(self.timeout)? {
                Some(line) if line.command() == answer => return Ok(line),
                Some(line) if line.command() == "barrier_out" && self.release.is_none() => {
                    self.release = Some(line);
                }
                Some(line) => {
                    return Err(self.fail(format_args!("sent {:?} for {answer}", line.command())));
                }
                None => {
                    let timeout = format_duration(self.timeout);
                    return Err(self.fail(format_args!("did not answer within {timeout}")));
                }
            }
        }
    }

    fn demand(&mut self, request: &str, answer: &str) -> Result<Line, Error> {
        let line = self.ask(request, answer)?;
        if line.is_success() { Ok(line) } else { Err(self.refusal(&line)) }
    }

    fn refusal(&mut self, line: &Line) -> Error {
        let reason = line.field("msg").unwrap_or("no reason");
        self.fail(format_args!("refused in its {}, giving {reason:?}", line.command()))
    }

    fn look_up(&mut self, key: &str) -> Result<Option<String>, Error> {
        let line = self.ask(&format!("get kvsname={} key={key}", self.job), "get_result")?;
        Ok(line.field("value").filter(|_| line.is_success()).map(String::from))
    }
}

impl Launcher for Pmi {
    fn put(&mut self, name: &str, value: &[u8]) -> Result<(), Error> {
        for (index, piece) in value.chunks(PIECE).enumerate() {
            let mut text = hex::encode(piece);
            text.extend(((index + 1) * PIECE < value.len()).then_some(MORE));
            let key = key(self.rank, name, index);
            self.demand(&format!("put kvsname={} key={key} value={text}", self.job), "put_result")?;
        }
        Ok(())
    }

    fn get(&mut self, rank: usize, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let mut value = Vec::new();
        for index in 0.. {
            let Some(text) = self.look_up(&key(rank, name, index))? else { return Ok(None) };
            let piece = hex::decode(text.trim_end_matches(MORE));
            value.extend(piece.map_err(|_| self.fail("gave back a damaged value"))?);
            if !text.ends_with(MORE) {
                break;
            }
        }
        Ok(Some(value))
    }

    fn enter_barrier(&mut self) -> Result<(), Error> {
        self.tell("barrier_in")
    }

    fn await_release(&mut self, timeout: Duration) -> Result<Option<Release>, Error> {
        let line = self.release.take().map_or_else(|| self.hear(timeout), |line| Ok(Some(line)));
        let Some(line) = line? else { return Ok(None) };
        match line.field(MISSING) {
            Some(ranks) => Ok(Some(Release::Deserted(parse_ranks(ranks)))),
            None if line.command() == "barrier_out" && line.is_success() => {
                Ok(Some(Release::Passed))
            }
            None => Err(self.refusal(&line)),
        }
    }

    fn absentees(&mut self) -> Result<Absentees, Error> {
        if let Some(ranks) = self.look_up(MISSING)? {
            return Ok(Absentees::Missing(parse_ranks(&ranks)));
        }
        let mapping = self.look_up(MAPPING)?.unwrap_or_default();
        Ok(Absentees::Neighbours(neighbours(&mapping, self.rank, self.size)))
    }

    fn leave(&mut self) {
        // A launcher that has gone need not be told.
        let _ = self.ask("finalize", "finalize_ack");
    }
}

fn key(rank: usize, name: &str, piece: usize) -> String {
    format!("spinwire.{name}.{rank}.{piece}")
}

/// The host of each of the first `size` ranks, by a mapping such as `(vector,[(0,2,4),2]x3,(3,1,2))`.
///
/// A triple is a first host, a count of hosts, and the ranks on each. A bare number is the host of one
/// rank. What stands in brackets repeats, and so does the whole.
fn hosts(mapping: &str, size: usize) -> Option<Vec<u32>> {
    let mapping = mapping.replace(' ', "");
    let mut rest = mapping.strip_prefix("(vector,")?.strip_suffix(')')?;
    let (mut hosts, mut bracket) = (Vec::<u32>::new(), 0);
    while !rest.is_empty() {
        let room = size - hosts.len();
        if let Some(inside) = rest.strip_prefix('[') {
            (bracket, rest) = (hosts.len(), inside);
        } else if let Some(times) = rest.strip_prefix("]x") {
            let (times, repeated) = (number(times, &mut rest)?, hosts[bracket..].to_vec());
            let more = repeated.len().saturating_mul(times.checked_sub(1)? as usize);
            hosts.extend(repeated.iter().cycle().take(more.min(room)));
        } else if let Some(triple) = rest.strip_prefix('(') {
            let first = number(triple, &mut rest)?;
            let (count, each) = (number(rest, &mut rest)?, number(rest, &mut rest)?);
            rest = rest.strip_prefix(')')?.trim_start_matches(',');
            let block = (first..first.saturating_add(count)).take_while(|_| each > 0);
            hosts.extend(block.flat_map(|host| repeat_n(host, each as usize)).take(room));
        } else {
            hosts.extend(repeat_n(number(rest, &mut rest)?, room.min(1)));
        }
    }
    Some(hosts.iter().copied().cycle().take(size).collect())
}

/// The number at the start of `text`. `rest` becomes what follows it and its comma.
fn number<'a>(text: &'a str, rest: &mut &'a str) -> Option<u32> {
    let after = text.trim_start_matches(|it: char| it.is_ascii_digit());
    *rest = after.trim_start_matches(',');
    text[..text.len() - after.len()].parse().ok()
}

/// The ranks on the host of `rank`.
fn neighbours(mapping: &str, rank: usize, size: usize) -> Vec<usize> {
    let hosts = hosts(mapping, size).unwrap_or_default();
    let is_near =
        |other: &usize| *other == rank || hosts.get(*other).is_some_and(|it| *it == hosts[rank]);
    (0..size).filter(is_near).collect()
}

fn has_unread_output(socket: BorrowedFd<'_>) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one integer.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes > 0
}

/// The process that made the socket, if it is in our PID namespace.
fn maker_of(socket: BorrowedFd<'_>) -> Option<Pid> {
    let (mut maker, mut len) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as _);
    let (level, option) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: it writes at most `len` bytes. The call in rustix cannot hold the id 0 of another namespace.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut maker).cast(), &mut len)
    };
    Pid::from_raw(maker.pid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_socket_is_not_taken_for_the_launchers() {
        let socket = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(inherited_socket(socket.as_raw_fd()).is_none());
    }

    #[test]
    fn a_mapping_gives_the_ranks_of_one_host() {
        assert_eq!(neighbours("(vector,(0,2,3))", 4, 6), [3, 4, 5]);
        assert_eq!(neighbours("(vector,(0,2,1))", 1, 5), [1, 3]);
        assert_eq!(neighbours("(vector,(0,1,2),(1,2,1))", 0, 6), [0, 1, 4, 5]);
        assert_eq!(neighbours("(vector,0,1,1,(2,1,2),0)", 0, 6), [0, 5]);
        assert_eq!(neighbours("(vector, [(0,2,1),1]x2, (2,1,2))", 1, 8), [1, 2, 4, 5]);
        assert_eq!(neighbours("(vector,2,[0,1]x4000000000)", 1, 6), [1, 3, 5]);
        for senseless in [
            "",
            "(vector,]x0)",
            "(vector,[]x4000000000)",
            "(vector,(0,4000000000,0))",
            "(vector,(0,0,1))",
            "(vector,(1",
        ] {
            assert_eq!(neighbours(senseless, 2, 4), [2]);
        }
    }
}

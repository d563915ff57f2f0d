//! The server's side of PMI-1.1: as much as our own ranks and MPICH's need. No call here blocks.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use itertools::Itertools;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use spinwire_control::job::line::{LONGEST_LINE, Line, MAPPING, MISSING};

const LONGEST_KEY: usize = 64;
const LONGEST_VALUE: usize = 1024;
const MOST_KEYS: usize = 1 << 18;

#[derive(Default)]
struct Client {
    socket: Option<UnixStream>,
    unread: Vec<u8>,
    spawn: Option<Spawn>,
    is_at_barrier: bool,
    has_ended: bool,
}

/// A request to spawn, which has a line for each field, and one such block for each program.
#[derive(Default)]
struct Spawn {
    programs: Option<String>,
    so_far: Option<String>,
}

pub struct Server {
    job: String,
    clients: Vec<Client>,
    values: HashMap<String, String>,
}

/// A rank's demand that the job end with this status.
pub struct Abort(pub u8);

impl Server {
    pub fn new(label: &str, sockets: Vec<UnixStream>) -> Self {
        // MPICH names its shared memory after the job, and hangs on what an earlier one has left.
        let job = format!("{label}-{:x}", RandomState::new().hash_one(label));
        let values = [(MAPPING.into(), format!("(vector,(0,1,{}))", sockets.len()))].into();
        let client = |socket| Client { socket: Some(socket), ..Client::default() };
        Self { job, clients: sockets.into_iter().map(client).collect(), values }
    }

    /// The sockets that are still open, each with its rank.
    pub fn sockets(&self) -> impl Iterator<Item = (usize, BorrowedFd<'_>)> {
        let clients = self.clients.iter().enumerate();
        clients.filter_map(|(rank, client)| Some((rank, client.socket.as_ref()?.as_fd())))
    }

    /// Answers what `rank` has sent. Call it when its socket is readable.
    pub fn serve(&mut self, rank: usize) -> Result<(), Abort> {
        let (client, mut buffer) = (&mut self.clients[rank], [0; 4096]);
        match client.socket.as_ref().map(|socket| recv(socket, &mut buffer, RecvFlags::DONTWAIT)) {
            Some(Ok((len @ 1.., _))) if client.unread.len() < LONGEST_LINE => {
                client.unread.extend(&buffer[..len]);
            }
            _ => client.socket = None,
        }
        while let Some(request) = Line::take(&mut self.clients[rank].unread) {
            if self.clients[rank].take_spawn_line(&request) {
                continue;
            }
            match request.command() {
                "abort" => {
                    let code = request.field("exitcode").and_then(|code| code.parse::<i32>().ok());
                    // A status has eight bits, and 256 must not turn into success.
                    let status = code.filter(|&code| code == 0 || code as u8 != 0);
                    return Err(Abort(status.map_or(1, |code| code as u8)));
                }
                "barrier_in" => {
                    self.clients[rank].is_at_barrier = true;
                    self.settle_barrier();
                }
                _ => {
                    let answer = self.answer(&request);
                    self.clients[rank].send(&answer);
                }
            }
        }
        Ok(())
    }

    /// Notes that `rank` will come to no more barriers.
    pub fn bury(&mut self, rank: usize) {
        self.clients[rank].has_ended = true;
        self.settle_barrier();
    }

    fn answer(&mut self, request: &Line) -> String {
        let (key, value) = (request.field("key"), request.field("value"));
        match request.command() {
            "init" => {
                let code = u8::from(request.field("pmi_version") != Some("1"));
                format!("response_to_init rc={code} pmi_version=1 pmi_subversion=1")
            }
            "get_maxes" => {
                format!(
                    "maxes rc=0 kvsname_max=256 keylen_max={LONGEST_KEY} vallen_max={LONGEST_VALUE}"
                )
            }
            "get_appnum" => "appnum rc=0 appnum=0".into(),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.clients.len()),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.job),
            "put" => match key.zip(value) {
                Some((key, value))
                    if key.len() <= LONGEST_KEY
                        && value.len() <= LONGEST_VALUE
                        && self.values.len() < MOST_KEYS =>
                {
                    self.values.insert(key.into(), value.into());
                    "put_result rc=0".into()
                }
                _ => "put_result rc=1 msg=key_or_value_too_long_or_too_many_keys".into(),
            },
            "get" if key == Some(MISSING) => format!("get_result rc=0 value={}", self.missing()),
            "get" => match key.and_then(|key| self.values.get(key)) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=1 msg=no_such_key".into(),
            },
            "finalize" => "finalize_ack rc=0".into(),
            _ => "error rc=1 msg=spinwire_run_does_not_serve_this_request".into(),
        }
    }

    fn missing(&self) -> String {
        self.clients.iter().positions(|client| !client.is_at_barrier).join(",")
    }

    /// Ends the barrier once nobody is left who could still come.
    fn settle_barrier(&mut self) {
        if !self.clients.iter().all(|client| client.is_at_barrier || client.has_ended) {
            return;
        }
        let answer = match self.missing() {
            none if none.is_empty() => "barrier_out rc=0".into(),
            ranks => format!("barrier_out rc=1 msg=ranks_have_ended {MISSING}={ranks}"),
        };
        for client in self.clients.iter_mut().filter(|client| client.is_at_barrier) {
            client.is_at_barrier = false;
            client.send(&answer);
        }
    }
}

impl Client {
    /// Says whether `line` is part of a request to spawn, and refuses that once, at its end.
    fn take_spawn_line(&mut self, line: &Line) -> bool {
        if line.field("mcmd") == Some("spawn") {
            self.spawn = Some(Spawn::default());
        }
        let Some(spawn) = &mut self.spawn else { return false };
        if let Some(programs) = line.text().strip_prefix("totspawns=") {
            spawn.programs = Some(programs.into());
        } else if let Some(so_far) = line.text().strip_prefix("spawnssofar=") {
            spawn.so_far = Some(so_far.into());
        } else if line.text() == "endcmd"
            && self.spawn.take().is_some_and(|it| it.programs == it.so_far)
        {
            self.send("spawn_result rc=1 msg=spinwire_run_does_not_spawn");
        }
        true
    }

    /// A client reads each answer before it asks again, so one whose socket is full is broken.
    fn send(&mut self, answer: &str) {
        let (line, flags) = (format!("cmd={answer}\n"), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        self.socket.take_if(|socket| send(socket, line.as_bytes(), flags) != Ok(line.len()));
    }
}

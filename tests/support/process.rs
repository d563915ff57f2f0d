//! Child processes: this test binary run again, to play one function of a test.
#![allow(dead_code, reason = "each test target uses a part")]
#![allow(unsafe_code)]

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Command, ExitStatus, Stdio};
use std::{env, fs};

use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use rustix::process::{PTracer, Pid, Signal, WaitOptions, kill_process, waitpid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use spinwire::{Address, Peer, Settings};

use crate::support::{PATIENCE, until};
use crate::talker::Talker;

const ROLE: &str = "SPINWIRE_TEST_ROLE";
pub const KEY: &str = "a-key-that-only-these-tests-ever-use";

/// Whole messages between a parent and its child.
pub struct Line(UnixStream);

impl Line {
    pub fn say(&self, words: impl AsRef<[u8]>) {
        (&self.0).write_all(words.as_ref()).unwrap();
    }

    #[track_caller]
    pub fn hear(&self) -> Vec<u8> {
        let mut words = [0; 1024];
        self.0.set_read_timeout(Some(PATIENCE)).unwrap();
        let len = loop {
            match (&self.0).read(&mut words) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => break read.expect("the other process is silent"),
            }
        };
        assert!(len > 0, "the other process has ended");
        words[..len].to_vec()
    }

    #[track_caller]
    pub fn expect(&self, words: &str) {
        assert_eq!(String::from_utf8_lossy(&self.hear()), words);
    }

    /// Whether `hear` would return at once.
    pub fn has_news(&self) -> bool {
        rustix::net::recv(&self.0, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok()
    }

    /// Connects `talker` to the one at the other end, and returns when both are through.
    #[track_caller]
    pub fn meet(&self, talker: &mut Talker) -> Peer {
        self.say(talker.address().to_bytes());
        let peer = talker.connect(&Address::from_bytes(&self.hear()).unwrap()).unwrap();
        self.say("connected");
        self.expect("connected");
        peer
    }
}

/// What a child is given.
pub struct Stage {
    pub settings: Settings,
    pub line: Line,
}

impl Stage {
    /// A new worker, connected to the one with which the parent calls [`Line::meet`].
    pub fn join(&self) -> (Talker, Peer) {
        let mut talker = Talker::start(&self.settings);
        let peer = self.line.meet(&mut talker);
        (talker, peer)
    }
}

/// A child, which is killed when this is dropped.
pub struct Process {
    child: process::Child,
    pub line: Line,
}

impl Process {
    pub fn spawn(settings: &Settings, role: fn(Stage)) -> Self {
        Self::spawn_under(&[], settings, role)
    }

    /// `wrapper` is a command that runs its arguments, such as `unshare --user`.
    pub fn spawn_under(wrapper: &[&str], settings: &Settings, role: fn(Stage)) -> Self {
        let (unix, whole) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (ours, theirs) =
            rustix::net::socketpair(unix, whole, SocketFlags::CLOEXEC, None).unwrap();
        let variables = settings.entries().map(|entry| {
            (format!("SPINWIRE_{}", entry.name.to_ascii_uppercase()), entry.value.to_string())
        });
        let child = Command::new("env")
            .args(wrapper)
            .arg(env::current_exe().unwrap())
            .args(["--exact", "process::a_child_plays_its_role", "--nocapture"])
            .envs(variables)
            .env(ROLE, (role as usize).wrapping_sub(origin()).to_string())
            .stdin(theirs)
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Self { child, line: Line(ours.into()) }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        self.wait_until_stopped();
    }

    pub fn wait_until_stopped(&self) {
        let (_, status) = waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap().unwrap();
        assert!(status.stopped());
    }

    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }

    pub fn ended(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Waits for the role to return. Each of its waits has a limit, so this one needs none.
    #[track_caller]
    pub fn finish(mut self) {
        let status = self.child.wait().unwrap();
        assert!(status.success(), "the child ended with {status}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs `test` in a process of its own, as it changes or measures the whole of one.
#[track_caller]
pub fn alone(settings: &Settings, test: fn(Stage)) {
    Process::spawn(settings, test).finish();
}

/// Ends this process as `kill -9` does.
pub fn die() -> ! {
    // A card sends what is posted, but the software adapter would die with its process.
    // SAFETY: the name ends with a zero, and is that of a function without arguments, or of nothing.
    let step: Option<extern "C" fn()> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"soft_mlx5_step".as_ptr())) };
    step.inspect(|step| step());
    kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
    unreachable!()
}

/// Makes this thread, and those that it starts, subject to the limits of an ordinary user.
pub fn drop_capabilities() {
    let none = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
        .unwrap();
}

/// Lets this process's children touch its memory, which Yama forbids by default.
pub fn open_to_children() {
    // Without Yama it fails, and there is no need.
    let _ = rustix::process::set_ptracer(PTracer::ProcessID(rustix::process::getpid()));
}

/// A size from this process's status, such as `VmRSS`, in bytes.
pub fn memory(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

/// The bytes that this process's allocator has handed out.
pub fn heap() -> usize {
    // SAFETY: it takes no pointers.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// The segments that this process has mapped, one for each peer on shared memory.
pub fn segments() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().matches("spinwire-rings").count()
}

/// Functions lie at the same distance from this one in every run of the binary.
#[inline(never)]
fn origin() -> usize {
    (origin as fn() -> usize) as usize
}

/// Every child enters here.
#[test]
fn a_child_plays_its_role() {
    let Ok(distance) = env::var(ROLE) else {
        let mut child = Process::spawn(&Settings::default().max_peers(7), |stage| {
            assert!(stage.settings.entries().any(|it| it.name == "max_peers" && it.value == "7"));
            stage.line.say("playing");
            process::exit(3);
        });
        child.line.expect("playing");
        return until(|| child.ended().is_some_and(|status| status.code() == Some(3)));
    };
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let address = origin().wrapping_add(distance.parse().unwrap());
    // SAFETY: the parent, which is this same binary, measured the distance to such a function.
    let role = unsafe { std::mem::transmute::<usize, fn(Stage)>(address) };
    let line = Line(io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    role(Stage { settings: Settings::load().unwrap().key(KEY), line });
}

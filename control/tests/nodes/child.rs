//! Running the current test again in a process of its own.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::process::{self, Command, Stdio};
use std::{env, thread};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use spinwire_control::Settings;

use crate::stand_in::StandIn;

const ROLE: &str = "SPINWIRE_TEST_ROLE";

fn this_test(wrapper: &[&str], role: &str) -> Command {
    let mut command = Command::new("env");
    command.args(wrapper).arg(env::current_exe().unwrap()).env(ROLE, role);
    command.args(["--exact", thread::current().name().unwrap(), "--include-ignored"]);
    command
}

/// Runs `test` alone in a new process, which `wrapper` starts.
pub fn isolated(wrapper: &[&str], test: impl FnOnce()) {
    if env::var_os(ROLE).is_some() {
        return test();
    }
    let output = this_test(wrapper, "isolated").output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
}

/// A process that dials its parent, and then waits.
pub struct Caller(process::Child);

impl Caller {
    /// In such a process this never returns, so a test calls it first.
    pub fn play_if_asked(settings: Settings) {
        let Some(listener) = Self::listener() else { return };
        let worker = StandIn::start(settings);
        worker.link.dial(&[listener]).unwrap();
        let _ = io::stdin().read(&mut [0]);
        process::exit(0);
    }

    /// Whom to dial, in such a process.
    pub fn listener() -> Option<SocketAddr> {
        env::var(ROLE).ok().map(|listener| listener.parse().unwrap())
    }

    pub fn wait(&mut self) -> process::ExitStatus {
        self.0.wait().unwrap()
    }

    pub fn spawn(wrapper: &[&str], listener: &StandIn) -> Self {
        let mut command = this_test(wrapper, &listener.node().local_addr().to_string());
        Self(command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    pub fn stop(&self) {
        kill_process(self.pid(), Signal::STOP).unwrap();
        waitpid(Some(self.pid()), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(self.pid(), Signal::CONT).unwrap();
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

//! A recorded fabric, brought up by `with-opensm` for as long as a test needs it.
#![cfg_attr(not(feature = "verbs"), allow(dead_code))]

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use itertools::Itertools;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::support::PATIENCE;
use crate::support::command::{Ended, program, run};

pub const TESTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");
pub const TORUS: &str = "torus-6x5-switch-down";

pub fn table_of(fabric: &str) -> PathBuf {
    format!("{TESTS}/fabric/recorded/{fabric}/path-sl.tsv").into()
}

/// The service level that OpenSM gave each pair of LIDs when the fabric was recorded.
pub fn recorded_levels(fabric: &str) -> BTreeMap<(u16, u16), u16> {
    let table = fs::read_to_string(table_of(fabric)).unwrap();
    let row = |line: &str| line.split('\t').map(|it| it.parse().unwrap()).collect_tuple().unwrap();
    table.lines().skip(1).map(row).map(|(from, to, level)| ((from, to), level)).collect()
}

pub struct Host {
    pub id: String,
    pub guid: u64,
    pub lid: u16,
}

impl Host {
    pub fn gid(&self) -> Ipv6Addr {
        (0xfe80 << 112 | u128::from(self.guid)).into()
    }
}

pub struct Subnet {
    /// OpenSM runs on the first.
    pub hosts: Vec<Host>,
    pub folder: TempDir,
    script: Child,
    /// What `with-opensm` gives its command.
    variables: BTreeMap<String, String>,
    manager: Option<Child>,
}

impl Subnet {
    /// Service id 1 gets the second QoS level, which adds 8 to the SL.
    pub fn start(fabric: &str) -> Self {
        Self::start_with(fabric, |_| {})
    }

    /// `change` may add to the folder that `with-opensm` reads, or edit it.
    pub fn start_with(fabric: &str, change: impl FnOnce(&Path)) -> Self {
        let folder = TempDir::new().unwrap();
        // Processes share paths by GUID, and must not with those of another test's subnet.
        let maker = format!("{:x}", fastrand::u32(0x10000..0x100000));
        let copy = |name| {
            let text = fs::read_to_string(table_of(fabric).with_file_name(name)).unwrap();
            fs::write(folder.path().join(name), text.replace("2c903", &maker)).unwrap();
            text.replace("2c903", &maker)
        };
        let (topology, _) = (copy("fabric.net"), copy("torus-2QoS.conf"));
        let host = |(node, port): (&str, &str)| {
            Some(Host {
                id: node.strip_prefix("Ca")?.split('"').nth(1)?.into(),
                guid: u64::from_str_radix(port.split(['(', ')']).nth(1)?, 16).ok()?,
                lid: port.split_once("# lid ")?.1.split(' ').next()?.parse().ok()?,
            })
        };
        let hosts = topology.lines().tuple_windows().filter_map(host).collect();
        write_policy(&folder, "default : 0\nany, service-id 0x1 : 8");
        change(folder.path());

        let mut script = Command::new(format!("{TESTS}/lab/with-opensm"));
        let shown = "printenv | grep -E '^(OPENSM_DIR|IBSIM_SOCKNAME|LD_PRELOAD)='; read -r _";
        script.arg(folder.path()).args(["sh", "-c", shown]).current_dir(&folder);
        let errors = folder.path().join("errors");
        script.stderr(fs::File::create(&errors).unwrap());
        let mut script = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(script.stdout.take().unwrap()).lines().take(3);
        let pair = |line: String| line.splitn(2, '=').map(String::from).collect_tuple().unwrap();
        let variables: BTreeMap<_, _> = lines.map(Result::unwrap).map(pair).collect();
        assert_eq!(variables.len(), 3, "{}", fs::read_to_string(errors).unwrap());
        Self { hosts, folder, script, variables, manager: None }
    }

    /// The arguments with which `env` runs a program on `host`.
    pub fn on(&self, host: &Host) -> Vec<String> {
        let variables = self.variables.iter().map(|(name, value)| format!("{name}={value}"));
        let place = format!("--chdir={}", self.folder.path().display());
        [place, format!("SIM_HOST={}", host.id)].into_iter().chain(variables).collect()
    }

    pub fn command(&self, host: &Host, path: impl AsRef<OsStr>) -> Command {
        let mut command = program("env");
        command.args(self.on(host)).arg(path);
        command
    }

    pub fn path(&self, host: &Host, arguments: &str) -> Ended {
        let mut command = self.command(host, env!("CARGO_BIN_EXE_spinwire"));
        run(command.arg("path").args(arguments.split(' ')))
    }

    /// The LID that a host has now.
    pub fn lid_of(&self, host: &Host) -> u16 {
        let path = self.path(host, &format!("--to-gid {} --json", host.gid())).json();
        path["dlid"].as_u64().unwrap() as u16
    }

    /// A process's view of its port is a snapshot, which this brings up to date.
    pub fn show_manager_to(&self, process: Pid) {
        let file = format!("sys-{process}/sys/class/infiniband/ibsim0/ports/1/sm_lid");
        let (lid, draft) = (self.lid_of(&self.hosts[0]), self.folder.path().join("draft"));
        fs::write(&draft, format!("{lid:#x}")).unwrap();
        fs::rename(draft, self.folder.path().join(file)).unwrap();
    }

    /// Kills OpenSM. The simulator's library names a folder after its process id.
    pub fn kill_manager(&mut self) {
        if let Some(mut manager) = self.manager.take() {
            return manager.kill().and_then(|()| manager.wait()).map(drop).unwrap();
        }
        let entries = fs::read_dir(&self.variables["OPENSM_DIR"]).unwrap();
        let mut names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let pid = names.find_map(|name| name.strip_prefix("sys-")?.parse().ok()).unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    }

    /// Starts an OpenSM that remembers nothing, and gives all paths `level` on top of their own.
    pub fn start_manager(&mut self, level: u8, more: &[&str]) {
        write_policy(&self.folder, &format!("default : {level}"));
        let home = tempfile::tempdir_in(&self.folder).unwrap().keep();
        let (log, mut command) =
            (home.join("log"), self.command(&self.hosts[0], "/usr/sbin/opensm"));
        command.args("-F /dev/null -d2 -Q -R torus-2QoS,no_fallback".split(' ')).args(more);
        command.args("--torus_config torus-2QoS.conf -Y qos-policy.conf -f".split(' ')).arg(&log);
        command.envs([("OSM_TMP_DIR", &home), ("OSM_CACHE_DIR", &home)]);
        self.manager = Some(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        eventually(|| fs::read_to_string(&log).is_ok_and(|log| log.contains("SUBNET UP")));
    }
}

impl Drop for Subnet {
    fn drop(&mut self) {
        if self.manager.is_some() {
            self.kill_manager();
        }
        // This closes its input, which ends it.
        self.script.wait().unwrap();
    }
}

fn write_policy(folder: &TempDir, rules: &str) {
    let policy = format!("qos-ulps\n{rules}\nend-qos-ulps\n");
    fs::write(folder.path().join("qos-policy.conf"), policy).unwrap();
}

/// For a condition that is dear to test.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "no progress");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Builds `guest.c` as librdmacm, in `folder`.
pub fn compile_guest(folder: &Path) {
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", "librdmacm.so.1"]);
    compiler.arg("-Wl,-soname,librdmacm.so.1");
    assert!(
        compiler
            .arg(format!("{TESTS}/subnet/guest.c"))
            .current_dir(folder)
            .status()
            .unwrap()
            .success()
    );
}

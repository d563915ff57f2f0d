//! What the libfabric provider and the Open MPI component share, so that a rank behaves alike on both.

mod adaptive_yield;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

pub use adaptive_yield::AdaptiveYield;
use spinwire::{Error, Node, Origin, Settings, Worker};

/// On a Xeon, a direct copy is no slower than pieces as soon as the sender helps with it.
const INTEL_DIRECT_THRESHOLD: usize = 32 << 10;
/// A correct program may want its last message first, so a rank can keep this part of the host's memory.
const OVERFLOW_SHARE: u64 = 8;
/// Printed lines that are remembered, so as not to repeat them.
const MAX_REMEMBERED: usize = 1 << 16;

static PRINTED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// A rank's node, and whether it takes a silent peer for dead.
pub fn start_node() -> Result<(Node, bool), Error> {
    start_node_at(None)
}

/// As [`start_node`], on an address that the program has chosen, if any.
pub fn start_node_at(bind: Option<IpAddr>) -> Result<(Node, bool), Error> {
    let mut settings = bind.into_iter().fold(Settings::load()?, Settings::bind);
    let setting =
        |name| settings.entries().find(|it| it.name == name && it.origin != Origin::Default);
    // A rank that is held in a debugger is silent too, so only the user can make silence fatal.
    let times_out = setting("fail_on_timeout")
        .map_or_else(|| setting("peer_timeout").is_some(), |it| it.value == "true");
    let [has_threshold, has_overflow] =
        ["direct_threshold", "unexpected_overflow"].map(|name| setting(name).is_some());
    if !has_threshold && is_intel() {
        settings = settings.direct_threshold(INTEL_DIRECT_THRESHOLD);
    }
    if !has_overflow {
        let memory = nix::sys::sysinfo::sysinfo().map_or(0, |host| host.ram_total());
        settings = settings.unexpected_overflow((memory / OVERFLOW_SHARE).min(1 << 40) as usize);
    }
    Ok((Node::start(settings.fail_on_timeout(times_out))?, times_out))
}

fn is_intel() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// MPI does not say which send is the last of a window, so the worker has to guess.
pub fn new_worker(node: &Node) -> Result<Worker, Error> {
    let mut worker = node.worker()?;
    worker.coalesce_sends()?;
    Ok(worker)
}

/// Prints one line, once, for an error that will end the job: MPI shows only the error's number.
#[cold]
pub fn fatal(text: impl Display) {
    let text = text.to_string();
    let line = format!("spinwire: {}\n", text.lines().collect::<Vec<_>>().join(" "));
    let mut printed = PRINTED.lock().unwrap_or_else(PoisonError::into_inner);
    if printed.len() == MAX_REMEMBERED {
        printed.clear();
    }
    if printed.insert(BuildHasherDefault::<DefaultHasher>::new().hash_one(&line)) {
        // In one write, as the ranks of a job share the stream.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

/// MPI has no call that could return this.
#[cold]
pub fn report_full(setting: &str) {
    fatal(format_args!(
        "messages that no receive matches have reached this rank's limit, so their senders wait; \
         receive them sooner, or raise SPINWIRE_{}",
        setting.to_uppercase()
    ));
}

/// Has a panic print such a line. Each library has a standard library of its own, so the hook is
/// not the program's.
pub fn report_panics() {
    std::panic::set_hook(Box::new(|panic| fatal(format_args!("a bug in Spinwire: {panic}"))));
}

/// Writes the worker's counters to a file of their own in `folder`. The error names that file.
pub fn save_counters(worker: &mut Worker, folder: &Path) -> Result<(), String> {
    let (address, pid) = (worker.address().to_string(), std::process::id());
    let counters: serde_json::Value = worker.counters().iter().collect();
    let text = serde_json::json!({
        "version": 1, "pid": pid, "address": address, "counters": counters,
    });
    // Process ids recur among the hosts that share a folder, and an address starts with a random id.
    let id = address.split(' ').next().unwrap_or_default().replace('/', "-");
    let path = folder.join(format!("{pid}-{id}.json"));
    std::fs::write(&path, format!("{text}\n"))
        .map_err(|error| format!("cannot write {}: {error}", path.display()))
}

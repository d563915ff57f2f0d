//! The latency and rate workloads of `spinwire perf`, between two processes on a peer.
//!
//! Each round prints one line: its work, its figure, and the time of a cache line between the two
//! cores before and after.

mod aeron;
mod iceoryx;
mod lines;
mod rounds;

use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use core_affinity::CoreId;

use lines::Lines;
use rounds::{End, Work};

const USAGE: &str =
    "usage: spinwire-peers aeron|iceoryx2 CORE,CORE SECONDS latency:8|rate:8|latency:4194304...";
/// Set for the second process, to the file of the lines that the two share.
const LINES: &str = "PEERS_LINES";
/// If this is set, the second process runs in the network namespace of that process, and Aeron uses UDP.
const FAR: &str = "PEERS_FAR";

/// The second process, which must not outlive an error in the first.
struct Follower(Child);

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [peer, cores, seconds, works @ ..] = &arguments[..] else { bail!(USAGE) };
    let (first, second) = cores.split_once(',').context(USAGE)?;
    let duration = Duration::try_from_secs_f64(seconds.parse().context(USAGE)?).context(USAGE)?;
    let works = works.iter().map(|work| Work::named(work).context(USAGE));
    let works = works.collect::<Result<Vec<_>>>()?;

    let inherited = std::env::var_os(LINES).map(PathBuf::from);
    let leads = inherited.is_none();
    let (lines, path) = Lines::share(inherited)?;
    let far = std::env::var(FAR).ok();
    let has_driver = peer == "aeron" && (leads || far.is_some());
    let driver = has_driver.then(aeron::Driver::launch).transpose()?;
    let start = || {
        let mut command = Command::new(if far.is_some() { "nsenter" } else { "env" });
        if let Some(far) = &far {
            command.args(["-t", far, "-n"]).env("AERON_DIR", std::env::var("AERON_DIR")? + "-far");
        }
        anyhow::Ok(command.arg(std::env::current_exe()?).args(&arguments).env(LINES, path).spawn()?)
    };
    let mut follower = leads.then(start).transpose()?.map(Follower);
    // After the peer has started its own threads, which would otherwise inherit the core.
    let core = CoreId { id: if leads { first } else { second }.parse().context(USAGE)? };
    let pin = || core_affinity::set_for_current(core).then_some(()).context("no such core");

    let mut end = End::new(lines, leads, duration);
    match peer.as_str() {
        "aeron" if !works.contains(&Work::LargeLatency) => {
            let mut streams = aeron::Streams::open(driver.as_ref(), leads, far.is_some())?;
            pin()?;
            works.iter().try_for_each(|&work| end.play(&mut streams, work))?;
        }
        "iceoryx2" => {
            pin()?;
            works.iter().try_for_each(|&work| match work {
                Work::LargeLatency => {
                    end.play(&mut iceoryx::Ports::<{ (4 << 20) / 8 }>::open(leads, work)?, work)
                }
                _ => end.play(&mut iceoryx::Ports::<1>::open(leads, work)?, work),
            })?;
        }
        _ => bail!(USAGE),
    }
    let ended = follower.as_mut().map(|follower| follower.0.wait()).transpose()?;
    ensure!(ended.is_none_or(|status| status.success()), "the second process failed");
    Ok(())
}

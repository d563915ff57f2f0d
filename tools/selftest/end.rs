//! What both hosts do: describe themselves, and make the command of a step.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use spinwire::{LinkKind, Settings};
use spinwire_control::settings::{Values, format_duration};

use super::process::Transcript;
use super::steps::{Program, STEPS, Shows, Step, Unit};
use crate::link_options::{pass_on, variable};

#[derive(Serialize, Deserialize)]
pub struct Host {
    /// All but the key.
    pub settings: BTreeMap<String, String>,
    pub info: Transcript,
    pub doctor: Transcript,
    /// For the adapter's model and firmware.
    pub ibv_devinfo: Transcript,
}

/// The part of `info` that the steps need.
#[derive(Deserialize)]
pub struct Port {
    name: String,
    pub lid: Option<u16>,
    gid_index: Option<u8>,
    gid_address: Option<Ipv6Addr>,
}

impl Host {
    fn list(&self, key: &str) -> impl Iterator<Item = &Value> {
        self.info.output[key].as_array().into_iter().flatten()
    }

    /// The verbs ports that a worker opens.
    pub fn rails(&self) -> impl Iterator<Item = &Value> {
        self.list("sockets").filter(|socket| socket["purpose"] == "verbs")
    }

    pub fn has_direct_path(&self) -> bool {
        self.rails().any(|rail| rail["data_path"] == "mlx5")
    }

    /// The one that the steps use, or why there is none.
    pub fn port(&self) -> Result<Port> {
        let first = self.rails().next().map(|rail| &rail["device"]);
        let port = self.list("rdma_ports").find(|port| Some(&port["name"]) == first);
        let why_not = || self.info.complaint().unwrap_or("`spinwire info` shows no port".into());
        Ok(Port::deserialize(port.with_context(why_not)?)?)
    }
}

/// One run of a step, as both ends need to know it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Run {
    /// Its place in [`STEPS`].
    pub step: usize,
    pub avoids_direct_path: bool,
    /// For the programs that do not ask the subnet.
    pub service_level: Option<u8>,
    pub duration: Duration,
    pub limit: Duration,
}

pub struct End {
    spinwire: PathBuf,
    settings: Settings,
    pub host: Host,
}

fn ours(spinwire: &Path, settings: &Settings, words: &str) -> Command {
    let mut command = Command::new(spinwire);
    pass_on(settings, command.args(words.split_whitespace()));
    command
}

impl End {
    pub fn new(settings: &Settings, limit: Duration) -> Result<Self> {
        let spinwire = std::env::current_exe().context("cannot find this command's own file")?;
        let settings = settings.clone().link(LinkKind::Verbs);
        let ask = |words: &str| Transcript::of(ours(&spinwire, &settings, words), limit);
        let host = Host {
            settings: settings.entries().map(|entry| (entry.name.into(), entry.value)).collect(),
            info: ask("info --json"),
            doctor: ask(&format!("doctor --json --timeout {}ms", limit.as_millis() / 2)),
            ibv_devinfo: Transcript::of(Command::new("ibv_devinfo"), limit),
        };
        Ok(Self { spinwire, settings, host })
    }

    pub fn service_level(&self) -> Option<u8> {
        Values::of(&self.settings).service_level
    }

    /// A table knows only LIDs, and rdma_cm only GIDs.
    pub fn path_to(&self, port: &Port) -> Result<Command> {
        let from = self.host.port()?;
        let ends = match (&Values::of(&self.settings).path_table, from.lid.zip(port.lid)) {
            (Some(_), Some((from, to))) => format!("--from-lid {from} --to-lid {to}"),
            _ => {
                let to = port.gid_address.context("the listener's port has no GID")?;
                format!("--device {} --to-gid {to}", from.name)
            }
        };
        Ok(ours(&self.spinwire, &self.settings, &format!("path --json {ends}")))
    }

    /// The listener's command, on `port` if it is another project's. The connector's names `host` too.
    pub fn command(&self, run: Run, host: &str, port: u16, listens: bool) -> Result<Command> {
        let step = STEPS.get(run.step).context("there is no such step")?;
        if step.program != Program::Perf {
            let mut command = self.peer_command(step, run)?;
            command.args(["-p", &port.to_string()]).env_remove("SPINWIRE_KEY");
            command.args((!listens).then_some(host));
            return Ok(command);
        }
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        let verify = if matches!(step.shows, Shows::Figure(_)) { "" } else { "--verify" };
        let (words, duration) = (step.words, format_duration(run.duration).replace(' ', ""));
        let words = match listens {
            true => format!("perf latency --listen {host}:0"),
            false => {
                format!(
                    "perf {words} {verify} --duration {duration} --json --connect {host}:{port}"
                )
            }
        };
        let mut command = ours(&self.spinwire, &self.settings, &words);
        let path = run.avoids_direct_path.then_some(&("mlx5_direct", "false"));
        command.envs(step.settings.iter().chain(path).map(|(name, value)| (variable(name), value)));
        Ok(command)
    }

    /// On the same port, GID and service level as ours.
    fn peer_command(&self, step: &Step, run: Run) -> Result<Command> {
        let Port { name, lid, gid_index, .. } = self.host.port()?;
        let gid_index = gid_index.filter(|_| lid.is_none());
        let mut command;
        if step.program == Program::IbSendLat {
            let (device, number) = name.split_once(':').unwrap_or((&name, "1"));
            command = Command::new("ib_send_lat");
            command.args(["-d", device, "-i", number]);
            command.args(gid_index.map(|index| format!("--gid-index={index}")));
            command.args(run.service_level.map(|level| format!("--sl={level}")));
        } else {
            command = Command::new("ucx_perftest");
            command.args(["-f", "-v", "-w", &(iterations(step, run) / 10).to_string()]);
            command.env("UCX_NET_DEVICES", &name);
            command.env("UCX_TLS", std::env::var_os("UCX_TLS").unwrap_or("ib".into()));
            command.envs(gid_index.map(|index| ("UCX_IB_GID_INDEX", index.to_string())));
            command.envs(run.service_level.map(|level| ("UCX_IB_SL", level.to_string())));
        }
        command.args(step.words.split(' ')).args(["-n", &iterations(step, run).to_string()]);
        Ok(command)
    }
}

/// The other programs take a count. This one lasts about the run's duration on a modest adapter.
fn iterations(step: &Step, run: Run) -> u64 {
    let per_second = match step.shows {
        Shows::Figure(Unit::Rate) => 1e6,
        Shows::Figure(Unit::Bandwidth) => 2e3,
        _ => 1e5,
    };
    ((per_second * run.duration.as_secs_f64()) as u64).max(10)
}

//! `spinwire path`: one path, as a node on this host would get it.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::{ArgGroup, Args};
use serde::Serialize;
use spinwire::Settings;
use spinwire_control::settings::{Values, parse_duration};
use spinwire_control::subnet::{self, LocalPort, Origin, Port, Record, UNICAST_LIDS};
use spinwire_control::text::number;

use crate::exit::{self, bad_input};
use crate::link_options::load_settings;

#[derive(Args)]
#[command(group(ArgGroup::new("to").required(true)))]
pub struct Path {
    /// The destination port, in decimal or after 0x
    #[arg(long, group = "to", value_name = "LID", value_parser = lid)]
    to_lid: Option<u16>,
    /// The destination port by its GID, which a user who has only rdma_cm needs
    #[arg(long, group = "to", value_name = "GID")]
    to_gid: Option<Ipv6Addr>,
    /// The port to ask from. By default the first of the device setting, or the first active one
    #[arg(long, value_name = "NAME[:PORT]")]
    device: Option<String>,
    /// The service id, by which the subnet's QoS policy chooses a level
    #[arg(long, value_name = "ID")]
    service_id: Option<String>,
    /// A table in the format of path-sl.tsv, to read in place of asking
    #[arg(long, value_name = "FILE")]
    path_table: Option<String>,
    /// With a table, the row's source, so that this host needs no port
    #[arg(long, value_name = "LID", value_parser = lid, conflicts_with_all = ["to_gid", "device"])]
    from_lid: Option<u16>,
    /// How long to keep trying
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = timeout)]
    timeout: Duration,
    /// A settings file, in place of SPINWIRE_CONFIG
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn lid(text: &str) -> Result<u16, &'static str> {
    let lid = number(text.trim()).filter(|lid| UNICAST_LIDS.contains(lid));
    lid.ok_or("give a port's LID, from 1 to 49151")
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    let timeout = parse_duration(text).ok().filter(|timeout| allowed.contains(timeout));
    timeout.ok_or("give a duration with its unit, from 10ms to 1h")
}

#[derive(Serialize)]
struct Report {
    slid: u16,
    dlid: u16,
    sl: u8,
    mtu: Option<u16>,
    pkey: Option<u16>,
    gigabits_per_s: Option<f64>,
    source: &'static str,
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "LID {} to LID {}: SL {}", self.slid, self.dlid, self.sl)?;
        self.mtu.map_or(Ok(()), |mtu| write!(formatter, ", MTU {mtu}"))?;
        self.gigabits_per_s.map_or(Ok(()), |rate| write!(formatter, ", {rate} Gbit/s"))?;
        self.pkey.map_or(Ok(()), |pkey| write!(formatter, ", P_Key {pkey:#06x}"))?;
        write!(formatter, " ({})", self.source)
    }
}

pub fn run(path: Path) -> Result<ExitCode> {
    let flags = [
        ("device", &path.device),
        ("service_id", &path.service_id),
        ("path_table", &path.path_table),
    ];
    let settings = load_settings(path.config.as_deref(), &flags)?;
    let (record, origin) = find(&path, &settings)?;
    if let Some(level) = Values::of(&settings).service_level {
        exit::note(format_args!("warning: service_level is set, so nodes use SL {level} instead"));
    } else if let Some(caveat) = origin.caveat(Values::of(&settings)) {
        exit::note(format_args!("warning: {caveat}"));
    }
    let report = Report {
        slid: record.source_lid,
        dlid: record.lid,
        sl: record.service_level,
        mtu: record.mtu,
        pkey: record.pkey,
        gigabits_per_s: record.gigabits_per_s(),
        source: match origin {
            Origin::Table => "path_table",
            Origin::Umad => "libibumad",
            Origin::RdmaCm => "rdma_cm",
        },
    };
    if path.json { exit::print(serde_json::to_string(&report)?) } else { exit::print(report) }?;
    Ok(ExitCode::SUCCESS)
}

fn find(path: &Path, settings: &Settings) -> Result<(Record, Origin)> {
    let values = Values::of(settings);
    let found = match (path.from_lid.zip(path.to_lid), &values.path_table) {
        (Some((from, to)), Some(table)) => {
            subnet::look_up_in_table(table, from, to).map(|record| (record, Origin::Table))
        }
        (Some(_), None) => return Err(bad_input(anyhow!("--from-lid needs --path-table"))),
        (None, _) => {
            // A LID is meant as it is given. A GID stands for a node with the same settings.
            let path_bits = if path.to_lid.is_some() { 0 } else { values.source_path_bits };
            let to = Port { gid: path.to_gid, path_bits, lid: path.to_lid };
            LocalPort::find(values.device.first().map(String::as_str), values)
                .and_then(|from| subnet::ask_once(settings, from, to, path.timeout))
        }
    };
    found.map_err(|error| match error {
        subnet::Error::Table(_) => bad_input(error),
        subnet::Error::Unavailable(_) => error.into(),
    })
}

//! The flags of every command that sends.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use spinwire::{HostPort, Idle, Origin, Settings, SetupError};
use spinwire_control::names::to_listen_on;
use spinwire_control::settings::{Values, credit_to_flag};

use crate::exit::{bad_input, note};

const LOOK_UP_EVERY: Duration = Duration::from_millis(500);

#[derive(Args)]
#[command(next_help_heading = "Link")]
pub struct LinkOptions {
    /// The link to use. One that is named is used or refused, never swapped
    #[arg(long, ignore_case = true, value_parser = ["auto", "shm", "udp", "verbs", "xdp"])]
    link: Option<String>,
    /// An RDMA device, or a network interface for UDP or AF_XDP. Repeat it for more rails
    #[arg(long, value_name = "NAME[:PORT]")]
    device: Vec<String>,
    /// How long a peer may be silent, and how long --connect keeps trying
    #[arg(long, value_name = "DURATION")]
    peer_timeout: Option<String>,
    /// A settings file, in place of SPINWIRE_CONFIG
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl LinkOptions {
    /// The flags, over the environment, over the file.
    pub fn settings(&self) -> Result<Settings> {
        let devices = (!self.device.is_empty()).then(|| self.device.join(","));
        let flags =
            [("link", &self.link), ("device", &devices), ("peer_timeout", &self.peer_timeout)];
        load_settings(self.config.as_deref(), &flags)
    }

    /// As [`Self::settings`], with no socket open to other hosts if `peers` are on one loopback.
    pub fn settings_towards(&self, peers: &[SocketAddr]) -> Result<Settings> {
        let settings = self.settings()?;
        let are_all =
            |is_ipv4| peers.iter().all(|it| it.ip().is_loopback() && it.is_ipv4() == is_ipv4);
        Ok(match is_default(&settings, "bind") && is_default(&settings, "device") {
            true if are_all(true) => settings.bind(Ipv4Addr::LOCALHOST),
            true if are_all(false) => settings.bind(Ipv6Addr::LOCALHOST),
            _ => settings,
        })
    }

    /// Every address of the listener at a `host:port`. A name has the peer timeout in which to appear.
    pub fn find(&self, address: &str) -> Result<Vec<SocketAddr>> {
        let (start, timeout) = (Instant::now(), Values::of(&self.settings()?).peer_timeout);
        let is_typo = |error: &io::Error| error.kind() == io::ErrorKind::InvalidInput;
        loop {
            match resolve(address) {
                Err(error)
                    if !error.downcast_ref().is_some_and(is_typo) && start.elapsed() < timeout =>
                {
                    std::thread::sleep(LOOK_UP_EVERY.min(timeout / 4));
                }
                found => return found.map_err(bad_input),
            }
        }
    }
}

/// Each flag that was given sets the setting of its name.
pub fn load_settings(
    config: Option<&Path>,
    flags: &[(&'static str, &Option<String>)],
) -> Result<Settings> {
    let mut settings =
        config.map_or_else(Settings::load, Settings::load_from).map_err(bad_input)?;
    for (name, value) in flags {
        let Some(value) = value else { continue };
        settings.set(name, value).map_err(|error| match error {
            SetupError::BadSetting { expected, .. } => bad_input(anyhow::anyhow!(
                "--{} cannot be {value:?}; give {expected}",
                name.replace('_', "-")
            )),
            other => bad_input(other),
        })?;
        credit_to_flag(&mut settings, name);
    }
    Ok(settings)
}

/// Gives `settings` to another process of this command.
pub fn pass_on(settings: &Settings, child: &mut Command) {
    child.env_remove("SPINWIRE_CONFIG");
    for entry in settings.entries().filter(|entry| entry.origin != Origin::Default) {
        child.env(variable(entry.name), entry.value);
    }
}

pub fn variable(setting: &str) -> String {
    format!("SPINWIRE_{}", setting.to_ascii_uppercase())
}

pub fn is_default(settings: &Settings, name: &str) -> bool {
    settings.entries().any(|entry| entry.name == name && entry.origin == Origin::Default)
}

/// For a command that may wait for hours, and shares its cores with the programs at its ends.
pub fn frugal(settings: Settings) -> Settings {
    if is_default(&settings, "idle") { settings.idle(Idle::Park) } else { settings }
}

/// Every address of a `host:port`; at least one.
fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let resolved =
        HostPort(address.into()).to_socket_addrs().map(Vec::from_iter).map_err(anyhow::Error::from);
    let resolved =
        resolved.and_then(|all| Some(all).filter(|all| !all.is_empty()).context("no such host"));
    resolved.with_context(|| format!("{address:?} is not a host:port that can be found"))
}

/// Where to listen for a `host:port`: at an address that this host has, of IPv4 if it can.
pub fn listening_address(address: &str) -> Result<SocketAddr> {
    let chosen =
        to_listen_on(resolve(address).map_err(bad_input)?.into_iter()).expect("there is one");
    let is_plain = address.trim().parse::<SocketAddr>().is_ok() || address.contains("localhost");
    if chosen.ip().is_loopback() && !is_plain {
        note(format_args!(
            "warning: {address:?} is the loopback address {} on this host, so no other host can \
             connect; listen on 0.0.0.0:{}, or on the address that others dial",
            chosen.ip(),
            chosen.port()
        ));
    }
    Ok(chosen)
}

/// Marks the errors of a node that come from what the user typed.
pub fn blame(error: anyhow::Error) -> anyhow::Error {
    use SetupError::*;
    use spinwire::JournalError;
    match error.downcast_ref() {
        Some(spinwire::Error::Setup(
            BadSetting { .. }
            | ConflictingSettings { .. }
            | ShortKey { .. }
            | BadKey { .. }
            | KeyLog { .. }
            | KeyFile { .. }
            | ExposedKey { .. }
            | OutsidePortRange { .. }
            | UnknownDevice { .. }
            | BadOption { .. }
            | Journal(JournalError::OtherName { .. } | JournalError::OldTerm { .. })
            | BadEndpoint,
        )) => bad_input(error),
        _ => error,
    }
}

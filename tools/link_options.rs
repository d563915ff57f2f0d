//! The flags of every command that sends.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;
use spinwire::{Idle, Origin, Settings, SetupError};
use spinwire_control::settings::credit_to_flag;

use crate::exit::bad_input;

#[derive(Args)]
#[command(next_help_heading = "Link")]
pub struct LinkOptions {
    /// The link to use. One that is named is used or refused, never swapped
    #[arg(long, ignore_case = true, value_parser = ["auto", "shm", "udp", "verbs"])]
    link: Option<String>,
    /// An RDMA device, or a network interface for UDP. Repeat it for more rails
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

    /// As [`Self::settings`], with no socket open to other hosts if `peer` is on loopback.
    pub fn settings_towards(&self, peer: SocketAddr) -> Result<Settings> {
        let settings = self.settings()?;
        if !peer.ip().is_loopback()
            || !is_default(&settings, "bind")
            || !is_default(&settings, "device")
        {
            return Ok(settings);
        }
        Ok(if peer.is_ipv4() {
            settings.bind(Ipv4Addr::LOCALHOST)
        } else {
            settings.bind(Ipv6Addr::LOCALHOST)
        })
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
pub fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let resolved =
        address.trim().to_socket_addrs().map(Vec::from_iter).map_err(anyhow::Error::from);
    let resolved =
        resolved.and_then(|all| Some(all).filter(|all| !all.is_empty()).context("no such host"));
    resolved
        .with_context(|| format!("{address:?} is not a host:port that can be found"))
        .map_err(bad_input)
}

/// Marks the errors of a node that come from what the user typed.
pub fn blame(error: anyhow::Error) -> anyhow::Error {
    use SetupError::*;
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
            | BadEndpoint,
        )) => bad_input(error),
        _ => error,
    }
}

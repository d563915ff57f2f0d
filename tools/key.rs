//! `spinwire key`: making keys, narrowing them, and telling them apart without showing them.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand};
use itertools::Itertools;
use serde_json::{Value, json};
use spinwire::{Group, Settings, SetupError};
use spinwire_control::key::{self, KeyStore, Keyring};

use crate::exit::{bad_input, note, print};
use crate::link_options::load_settings;

#[derive(Subcommand)]
pub enum Key {
    /// Print a new shared key, or make a file of it
    New {
        /// Only its owner can read it. One that exists is left as it is
        file: Option<PathBuf>,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print credentials whose holder can only dial, and only under this name
    Dial {
        /// What the listener is told: 1 to 64 bytes
        name: String,
        #[command(flatten)]
        options: Options,
    },
    /// Print credentials whose holder can only subscribe, and only to these groups
    Subscribe {
        /// A multicast address and a port, such as 239.1.2.3:7500 or '[ff15::1]:7500'
        #[arg(required = true, value_name = "GROUP")]
        groups: Vec<Group>,
        #[command(flatten)]
        options: Options,
    },
    /// Show where the keys are read from, and a fingerprint of each
    Show(Options),
}

#[derive(Args)]
pub struct Options {
    /// A settings file, in place of SPINWIRE_CONFIG
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The same as text and as JSON.
type Answer = (String, Value);

impl Key {
    pub fn run(self) -> Result<ExitCode> {
        let is_secret = !matches!(self, Self::Show(_) | Self::New { file: Some(_), .. });
        let (answer, as_json) = match self {
            Self::New { file: None, json } => (new_key(), json),
            Self::New { file: Some(path), json } => (new_file(&path), json),
            Self::Dial { name, options } => {
                (options.derive(|ring| ring.dial_credentials(&name)), options.json)
            }
            Self::Subscribe { groups, options } => {
                let lines = |ring: &Keyring| {
                    groups.iter().map(|&it| ring.subscribe_credentials(it)).flatten_ok().collect()
                };
                (options.derive(lines), options.json)
            }
            Self::Show(options) => (options.read().map(|ring| summary(&ring)), options.json),
        };
        let (mut text, json) = answer?;
        if is_secret {
            let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            hide(&output)
                .context("other users can read the output file; choose one of your own")?;
            // The file of `>> FILE` may lack its final line end, and a blank line does no harm.
            if output.metadata().is_ok_and(|it| it.is_file() && it.len() > 0) {
                text.insert(0, '\n');
            }
        }
        if as_json { print(json) } else { print(text) }.map(|()| ExitCode::SUCCESS)
    }
}

/// The shell makes the file of `> FILE` for all to read, and a node would refuse it.
fn hide(output: &File) -> io::Result<()> {
    let metadata = output.metadata()?;
    if metadata.is_file() && metadata.mode() & 0o007 != 0 {
        output.set_permissions(Permissions::from_mode(0o600))?;
    }
    Ok(())
}

impl Options {
    /// Makes no key: what is derived from one that no other host has would open nothing.
    fn read(&self) -> Result<Keyring> {
        let settings = load_settings(self.config.as_deref(), &[])?;
        let ring = KeyStore::of(&settings).read().map_err(|error| match error {
            SetupError::KeyFile { path, error, .. } if error.kind() == ErrorKind::NotFound => {
                bad_input(anyhow!(
                    "there is no key file {path:?}; copy it from another host, or make it with \
                     `spinwire key new FILE`"
                ))
            }
            other => bad_input(other),
        })?;
        ring.warning().iter().for_each(|warning| note(format_args!("warning: {warning}")));
        Ok(ring)
    }

    fn derive(
        &self,
        lines: impl Fn(&Keyring) -> Result<Vec<String>, SetupError>,
    ) -> Result<Answer> {
        let lines = lines(&self.read()?).map_err(bad_input)?;
        Ok((lines.join("\n"), json!({"credentials": lines})))
    }
}

fn new_key() -> Result<Answer> {
    let mut line = Vec::new();
    key::write_new_key(&mut line).context("cannot draw a key")?;
    let key = str::from_utf8(&line)?.trim();
    Ok((key.into(), json!({"key": key})))
}

fn new_file(path: &Path) -> Result<Answer> {
    if !key::create(path).with_context(|| format!("cannot make {path:?}")).map_err(bad_input)? {
        return Err(bad_input(anyhow!(
            "{path:?} exists, and is left as it is; to rotate, add the output of `spinwire key new` \
             to it as a line"
        )));
    }
    let (text, json) = summary(&KeyStore::of(&Settings::default().key_file(path)).read()?);
    Ok((format!("made a new key; copy its file to each host that is to connect\n{text}"), json))
}

fn summary(ring: &Keyring) -> Answer {
    let mut lines = ring.summary().map(|(kind, subject, fingerprint)| {
        format!("  {fingerprint}  {kind} {}", subject.as_deref().unwrap_or("key"))
    });
    let keys = ring.summary().map(
        |(kind, subject, fingerprint)| json!({"kind": kind, "for": subject, "fingerprint": fingerprint}),
    );
    let text = format!("keys from {}:\n{}", ring.source(), lines.join("\n"));
    (text, json!({"source": ring.source(), "keys": keys.collect_vec()}))
}

/// The notice of a key that a command has made. It is shown on the way out at the latest.
///
/// A node would make the key itself, but only once it dials or listens, which may then take hours.
pub struct NewKey(Option<String>);

impl NewKey {
    pub fn if_missing(settings: &Settings) -> Result<Self, spinwire::Error> {
        Ok(Self(KeyStore::of(settings).make_if_missing()?))
    }

    /// A listener first gives its address, which scripts take from the first line.
    pub fn announce(self) {}
}

impl Drop for NewKey {
    fn drop(&mut self) {
        self.0.iter().for_each(|notice| note(format_args!("warning: {notice}")));
    }
}

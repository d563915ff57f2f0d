//! A node's settings: from the program, the environment and a file.

mod kinds;
mod load;
mod reference;
mod table;
mod units;
mod variables;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use kinds::Group;
use kinds::Kind;
pub use reference::reference;
pub use table::Values;
use table::{DECLARATIONS, Declaration, PEER_TIMEOUT};
pub(crate) use units::format_nanos;
pub use units::{UnitError, format_duration, format_size, parse_duration, parse_size};

use crate::Error;
pub use crate::error::Origin;
use crate::key::{GivenKeys, KeyStore};
use crate::notices::Notices;

/// How a node is set up.
///
/// Each setting has one name: a builder method, a key in the settings file, and `SPINWIRE_<NAME>`
/// in the environment. [`load`](Self::load) reads the last two, and [`default`](Self::default)
/// reads nothing. Values given to builder methods are checked when the node starts.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    values: Values,
    origins: BTreeMap<&'static str, Origin>,
    key: Option<GivenKeys>,
    /// As the file left them, before anything overruled it.
    filed: Option<Box<Self>>,
}

/// What a poller does when it finds no work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Polls again at once: the lowest latency, for a core of its own.
    Spin,
    /// Lets other threads on its core run first.
    Yield,
    /// Sleeps until there is work.
    Park,
}

/// Where the xdp link's program runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum XdpMode {
    /// In the adapter's driver.
    Native,
    /// At the start of the kernel's network stack, which works on any interface.
    Generic,
}

/// One setting and its value, as text.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The setting's name.
    pub name: &'static str,
    /// Its value, as [`Settings::set`] reads it.
    pub value: String,
    /// Where that came from.
    pub origin: Origin,
    /// What the setting does.
    pub meaning: &'static str,
}

impl Settings {
    /// The key that both ends of a `host:port` connection must have: 32 characters or more. The text may
    /// also hold several keys or credentials, one on each line, as a key file does.
    #[must_use]
    pub fn key(mut self, key: &str) -> Self {
        self.key = Some(GivenKeys::new(key, "the program"));
        self
    }

    /// Sets a value by name, from text such as an environment variable would hold.
    pub fn set(&mut self, name: &str, text: &str) -> Result<(), Error> {
        self.assign(name, text, Origin::Program)
    }

    /// Every setting but the key.
    pub fn entries(&self) -> impl Iterator<Item = Setting> {
        DECLARATIONS.iter().map(|setting| Setting {
            name: setting.name,
            value: (setting.show)(&self.values),
            origin: self.origin(setting),
            meaning: setting.meaning,
        })
    }

    pub(crate) fn values(&self) -> &Values {
        &self.values
    }

    fn origin(&self, setting: &Declaration) -> Origin {
        self.origins.get(setting.name).cloned().unwrap_or(Origin::Default)
    }

    fn assign(&mut self, name: &str, text: &str, origin: Origin) -> Result<(), Error> {
        let setting = find(name, &origin)?;
        setting.read(&mut self.values, text, &origin)?;
        self.origins.insert(setting.name, origin);
        Ok(())
    }

    /// Holds what builder methods were given to the same ranges as text.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        let mut scratch = Values::default();
        for setting in DECLARATIONS {
            setting.read(&mut scratch, &(setting.show)(&self.values), &self.origin(setting))?;
        }
        if !self.values.device.is_empty() && !self.values.exclude_device.is_empty() {
            return Err(Error::ConflictingSettings { first: "device", second: "exclude_device" });
        }
        Ok(())
    }

    pub(crate) fn key_store(&self, notices: Notices) -> KeyStore {
        KeyStore::new(self.key.clone(), self.values.key_file.clone(), notices)
    }
}

// These three are not methods of `Settings`, since the `spinwire` crate exports it with all of those.

impl Values {
    pub fn of(settings: &Settings) -> &Self {
        &settings.values
    }
}

/// What the settings file says by itself, or the defaults if there was none.
pub fn filed(settings: &Settings) -> Settings {
    settings.filed.as_deref().cloned().unwrap_or_default()
}

/// Notes that a setting's value came from the flag of its name.
pub fn credit_to_flag(settings: &mut Settings, name: &'static str) {
    settings.origins.insert(name, Origin::Flag(format!("--{}", name.replace('_', "-"))));
}

/// Holds one peer's timeout to the range of the setting.
pub(crate) fn check_peer_timeout(timeout: Duration) -> Result<(), Error> {
    if PEER_TIMEOUT.0.contains(&timeout) {
        return Ok(());
    }
    let (value, expected) = (PEER_TIMEOUT.show(&timeout), PEER_TIMEOUT.expected());
    Err(Error::BadSetting { name: "peer_timeout", value, expected, origin: Origin::Program })
}

impl Declaration {
    fn read(&self, values: &mut Values, text: &str, origin: &Origin) -> Result<(), Error> {
        (self.assign)(values, text.trim()).ok_or_else(|| Error::BadSetting {
            name: self.name,
            value: text.to_owned(),
            expected: (self.expected)(),
            origin: origin.clone(),
        })
    }
}

fn normalized(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('-', "_")
}

fn declaration(name: &str) -> Option<&'static Declaration> {
    DECLARATIONS.iter().find(|setting| setting.name == name)
}

fn find(name: &str, origin: &Origin) -> Result<&'static Declaration, Error> {
    let plain = normalized(name);
    declaration(&plain).ok_or_else(|| {
        let nearest = match &*plain {
            "key" => "key_file, as the key itself is kept out of settings",
            _ => nearest(&plain),
        };
        Error::UnknownSetting { name: name.into(), nearest: nearest.into(), origin: origin.clone() }
    })
}

/// Counts both slips of the finger and words left out. Of equals, the first declared is taken.
fn nearest(wrong: &str) -> &'static str {
    let likeness = |name| {
        strsim::normalized_damerau_levenshtein(wrong, name) + strsim::sorensen_dice(wrong, name)
    };
    let names = DECLARATIONS.iter().map(|setting| setting.name);
    names.min_by(|one, other| likeness(other).total_cmp(&likeness(one))).unwrap_or_default()
}

//! Telling our environment variables from other people's.
//!
//! Module files, package managers, Kubernetes and Docker all set variables that start with
//! `SPINWIRE_`. So an unknown one is a mistake only if it is a near miss of one of ours.

use super::table::{DECLARATIONS, Values};

pub const PREFIX: &str = "SPINWIRE_";
/// Variables of ours that are not settings.
const SPECIAL: [&str; 2] = ["config", "key"];
/// A name this long may hold two typing errors, and a shorter one only one.
const LONG_NAME: usize = 10;

pub fn variable(name: &str) -> String {
    format!("{PREFIX}{}", name.to_ascii_uppercase())
}

/// Whether Docker has set it for a link called `spinwire`, to `/CONTAINER/spinwire`.
pub fn is_docker_link(name: &str, text: &str) -> bool {
    name == "name" && text.starts_with('/') && text.to_ascii_lowercase().ends_with("/spinwire")
}

/// The name of ours that `wrong` was probably meant to be, given that it was set to `text`.
pub fn near_miss(wrong: &str, text: &str) -> Option<&'static str> {
    // By analogy with `key_file`.
    let wrong = if wrong == "config_file" { "config" } else { wrong };
    let names = DECLARATIONS.iter().map(|setting| setting.name).chain(SPECIAL);
    let (errors, name) = names.map(|name| (typing_errors(wrong, name), name)).min()?;
    let is_near = errors <= 1 + usize::from(name.len() >= LONG_NAME);
    (is_near && !is_foreign_location(name, text)).then_some(name)
}

/// The right words in the wrong order count as none.
fn typing_errors(wrong: &str, name: &str) -> usize {
    let words = |name: &str| {
        let mut words = Vec::from_iter(name.split('_').map(String::from));
        words.sort();
        words
    };
    if words(wrong) == words(name) { 0 } else { strsim::osa_distance(wrong, name) }
}

/// Whether `text` is a path or a URL that the setting would not take. `SPINWIRE_BIN=/opt/bin` is
/// no attempt at `bind`, nor `SPINWIRE_MAX_PORT=udp://...` at `max_ports`.
fn is_foreign_location(name: &str, text: &str) -> bool {
    let setting = DECLARATIONS.iter().find(|setting| setting.name == name);
    (text.starts_with('/') || text.contains("://"))
        && setting.is_some_and(|setting| (setting.assign)(&mut Values::default(), text).is_none())
}

//! The kinds of value that a setting can take: how each is read, shown and described.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use super::units::{format_duration, format_size, parse_duration, parse_size};
use crate::text::list;

pub trait Kind<T> {
    /// `None` for text that is malformed or out of range.
    fn parse(&self, text: &str) -> Option<T>;
    /// Text that `parse` reads back, if the value is in range.
    fn show(&self, value: &T) -> String;
    /// Completes "give …".
    fn expected(&self) -> String;
}

/// A whole number, in decimal or after `0x`.
pub struct Number(pub RangeInclusive<u64>);

impl<T: TryFrom<u64> + ToString> Kind<T> for Number {
    fn parse(&self, text: &str) -> Option<T> {
        crate::text::number(text)
            .filter(|number| self.0.contains(number))
            .and_then(|it| it.try_into().ok())
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }

    fn expected(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }
}

/// A [`Number`] that is usually written in hexadecimal.
pub struct Hex(pub RangeInclusive<u64>);

impl<T: TryFrom<u64> + ToString + std::fmt::LowerHex> Kind<T> for Hex {
    fn parse(&self, text: &str) -> Option<T> {
        Number(self.0.clone()).parse(text)
    }

    fn show(&self, value: &T) -> String {
        format!("{value:#x}")
    }

    fn expected(&self) -> String {
        format!("a number from {:#x} to {:#x}", self.0.start(), self.0.end())
    }
}

pub struct Size(pub RangeInclusive<usize>);

impl Kind<usize> for Size {
    fn parse(&self, text: &str) -> Option<usize> {
        parse_size(text).ok().filter(|size| self.0.contains(size))
    }

    fn show(&self, value: &usize) -> String {
        format_size(*value)
    }

    fn expected(&self) -> String {
        format!("a size from {} to {}", self.show(self.0.start()), self.show(self.0.end()))
    }
}

pub struct PowerOfTwo(pub Size);

impl Kind<usize> for PowerOfTwo {
    fn parse(&self, text: &str) -> Option<usize> {
        self.0.parse(text).filter(|size| size.is_power_of_two())
    }

    fn show(&self, value: &usize) -> String {
        self.0.show(value)
    }

    fn expected(&self) -> String {
        format!("{} that is a power of two", self.0.expected())
    }
}

pub struct Span(pub RangeInclusive<Duration>);

impl Kind<Duration> for Span {
    fn parse(&self, text: &str) -> Option<Duration> {
        parse_duration(text).ok().filter(|span| self.0.contains(span))
    }

    fn show(&self, value: &Duration) -> String {
        format_duration(*value)
    }

    fn expected(&self) -> String {
        let (least, most) = (self.show(self.0.start()), self.show(self.0.end()));
        format!("a duration with its unit, from {least} to {most}")
    }
}

pub struct Flag;

impl Kind<bool> for Flag {
    fn parse(&self, text: &str) -> Option<bool> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Some(true),
            "false" | "off" | "no" | "0" => Some(false),
            _ => None,
        }
    }

    fn show(&self, value: &bool) -> String {
        value.to_string()
    }

    fn expected(&self) -> String {
        "true or false".into()
    }
}

pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Kind<T> for Choice<T> {
    fn parse(&self, text: &str) -> Option<T> {
        self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value)
    }

    fn show(&self, value: &T) -> String {
        self.0.iter().filter(|(_, choice)| choice == value).map(|(word, _)| *word).collect()
    }

    fn expected(&self) -> String {
        format!("one of {}", list(self.0.iter().map(|(word, _)| word)))
    }
}

/// Printable text of at most this many bytes.
pub struct Name(pub usize);

impl Kind<String> for Name {
    fn parse(&self, text: &str) -> Option<String> {
        ((1..=self.0).contains(&text.len()) && !text.contains(char::is_control))
            .then(|| text.to_owned())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }

    fn expected(&self) -> String {
        format!("a name of up to {} bytes", self.0)
    }
}

pub struct File;

impl Kind<PathBuf> for File {
    fn parse(&self, text: &str) -> Option<PathBuf> {
        // No shell has expanded these, and a key would be made in a new folder of that name.
        let is_unexpanded = text.starts_with(['~', '$']);
        let was_not_utf8 = text.contains(char::REPLACEMENT_CHARACTER);
        std::path::absolute(text).ok().filter(|_| !is_unexpanded && !was_not_utf8)
    }

    fn show(&self, value: &PathBuf) -> String {
        value.display().to_string()
    }

    fn expected(&self) -> String {
        "a file's UTF-8 path written out, without ~ or a variable".into()
    }
}

pub struct Folder;

impl Kind<PathBuf> for Folder {
    fn parse(&self, text: &str) -> Option<PathBuf> {
        File.parse(text)
    }

    fn show(&self, value: &PathBuf) -> String {
        File.show(value)
    }

    fn expected(&self) -> String {
        "a folder's UTF-8 path written out, without ~ or a variable".into()
    }
}

pub struct Group;

impl Group {
    pub fn number(name: &str) -> Option<u32> {
        name.parse().ok().or_else(|| Some(uzers::get_group_by_name(name)?.gid()))
    }
}

impl Kind<String> for Group {
    fn parse(&self, text: &str) -> Option<String> {
        Self::number(text).map(|_| text.to_owned())
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }

    fn expected(&self) -> String {
        "a group's number, or a name that `getent group` knows".into()
    }
}

pub struct Ip {
    /// Whether `0.0.0.0` and `::` are allowed.
    pub wildcard: bool,
}

impl Kind<IpAddr> for Ip {
    fn parse(&self, text: &str) -> Option<IpAddr> {
        let ip: IpAddr = text.trim_matches(['[', ']']).parse().ok()?;
        (!ip.is_multicast() && (self.wildcard || !ip.is_unspecified())).then_some(ip)
    }

    fn show(&self, value: &IpAddr) -> String {
        value.to_string()
    }

    fn expected(&self) -> String {
        "a host's IP address without a port".into()
    }
}

pub struct Ports;

impl Kind<RangeInclusive<u16>> for Ports {
    fn parse(&self, text: &str) -> Option<RangeInclusive<u16>> {
        let (first, last) = text.split_once('-')?;
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (0 < first && first <= last).then_some(first..=last)
    }

    fn show(&self, value: &RangeInclusive<u16>) -> String {
        format!("{}-{}", value.start(), value.end())
    }

    fn expected(&self) -> String {
        "the first and last port, such as 7000-7099".into()
    }
}

/// Up to this many values, with commas between them.
pub struct List<K>(pub usize, pub K);

impl<T: PartialEq, K: Kind<T>> Kind<Vec<T>> for List<K> {
    fn parse(&self, text: &str) -> Option<Vec<T>> {
        let mut values = Vec::new();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let value = self.1.parse(item)?;
            if values.len() == self.0 || values.contains(&value) {
                return None;
            }
            values.push(value);
        }
        Some(values)
    }

    fn show(&self, values: &Vec<T>) -> String {
        list(values.iter().map(|value| self.1.show(value)))
    }

    fn expected(&self) -> String {
        format!("a list of up to {} different items, each {}", self.0, self.1.expected())
    }
}

/// A value, or `auto` to leave the choice to the node.
pub struct Auto<K>(pub K);

impl<T, K: Kind<T>> Kind<Option<T>> for Auto<K> {
    fn parse(&self, text: &str) -> Option<Option<T>> {
        if text.eq_ignore_ascii_case("auto") { Some(None) } else { self.0.parse(text).map(Some) }
    }

    fn show(&self, value: &Option<T>) -> String {
        value.as_ref().map_or_else(|| "auto".into(), |value| self.0.show(value))
    }

    fn expected(&self) -> String {
        format!("auto, or {}", self.0.expected())
    }
}

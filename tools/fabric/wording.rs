//! Lists and counts in messages.

use std::fmt::{self, Display};

use itertools::Itertools;

const MAX_LISTED: usize = 8;

/// The first few items, and how many more there are.
pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items = items.into_iter();
    let first = items.by_ref().take(MAX_LISTED).join(", ");
    match items.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

/// The first `most` items, each on a line of its own, and how many more `--json` has.
pub fn write_lines(f: &mut fmt::Formatter, items: &[impl Display], most: usize) -> fmt::Result {
    items.iter().take(most).try_for_each(|item| write!(f, "\n  {item}"))?;
    match items.len().saturating_sub(most) {
        0 => Ok(()),
        more => write!(f, "\n  … and {more} more, which --json lists"),
    }
}

/// `1 host`, `2 hosts`, `3 switches`.
pub fn counted(count: usize, noun: &str) -> String {
    match count {
        1 => format!("1 {noun}"),
        _ if noun.ends_with("ch") => format!("{count} {noun}es"),
        _ => format!("{count} {noun}s"),
    }
}

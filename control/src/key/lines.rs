//! The lines of a key file, however they were typed and saved, and what may be amiss with them.

use super::{MOST_KEYS, credential};

pub const SHORTEST_KEY: usize = 32;
/// The hexadecimal digits of a key that we make.
const NEW_KEY: usize = 64;

/// A key or a credential, and the number of its line.
pub type Line<'a> = (&'a str, usize);

/// Files that were joined keep their byte order marks.
fn numbered(text: &str) -> impl Iterator<Item = Line<'_>> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    lines.map(|line| line.trim_start_matches('\u{feff}').trim()).zip(1..)
}

/// Those that are neither blank nor comments.
pub fn of(text: &str) -> Vec<Line<'_>> {
    let lines = numbered(text).map(|(line, number)| (without_comment(line), number));
    let mut lines: Vec<_> = lines.filter(|(line, _)| !line.is_empty()).collect();
    // A random key that stands alone may start with any sign.
    let may_be_key = |line: &str| {
        !line.contains(char::is_whitespace) && !credential::is_in(line) && !is_guessable(line)
    };
    if !matches!(lines[..], [(line, _)] if may_be_key(line)) {
        lines.retain(|(line, _)| !line.starts_with('#'));
    }
    lines
}

/// A ruler or a link, as people put above a key.
fn is_guessable(line: &str) -> bool {
    line.contains("://")
        || 4 * line.chars().filter(|it| it.is_alphanumeric()).count() < line.chars().count()
}

/// A comment may follow a key that has no spaces, or has quotes round it.
fn without_comment(line: &str) -> &str {
    let quoted = line.strip_prefix('"').and_then(|rest| rest.find('"'));
    let end = quoted.map(|len| len + 2).or_else(|| line.find(char::is_whitespace));
    let parts = end.map(|end| line.split_at(end)).filter(|(key, rest)| {
        key.chars().count() >= SHORTEST_KEY
            && !credential::is_in(key)
            && rest.starts_with(char::is_whitespace)
            && rest.trim_start().starts_with('#')
    });
    parts.map_or(line, |(key, _)| key)
}

pub fn unquoted(line: &str) -> &str {
    line.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(line)
}

pub fn why_no_list(lines: &[Line<'_>]) -> Option<String> {
    let keys = lines.iter().filter(|(line, _)| !credential::is_in(line));
    // A line of prose, or the first of a PEM file, may be long enough, and anyone could guess it.
    let is_no_key = |line: &str| {
        line.chars().count() < SHORTEST_KEY
            || (line.contains(char::is_whitespace) || is_guessable(line)) && unquoted(line) == line
    };
    match keys.clone().find(|(line, _)| is_no_key(line)) {
        Some((_, number)) => Some(format!(
            "line {number} is no key: one has 32 characters or more, and quotes round it if it has spaces or is like a ruler or a link"
        )),
        None => (keys.count() > MOST_KEYS).then(|| format!("there are over {MOST_KEYS} keys")),
    }
}

/// The first line that looks as if a new key was appended where the file had no final line end.
pub fn first_fused(text: &str) -> Option<usize> {
    let is_hex = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let is_fused = |line: &str| {
        let (start, end) = line.split_at_checked(line.len().checked_sub(NEW_KEY)?)?;
        let is_in_comment = line.starts_with('#') || without_comment(line) != line;
        let rest_of_word = start.rsplit([' ', '\t', '#']).next()?;
        let fits = match is_in_comment {
            true => !is_hex(rest_of_word) && !credential::is_in(line),
            false if is_hex(start) => [SHORTEST_KEY, NEW_KEY].contains(&start.len()),
            false => start.len() >= SHORTEST_KEY && !credential::is_in(line),
        };
        Some(fits && is_hex(end))
    };
    numbered(text).find(|(line, _)| is_fused(line) == Some(true)).map(|(_, number)| number)
}

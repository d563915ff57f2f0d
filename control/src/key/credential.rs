//! A credential as a line of text: its kind, hexadecimal digits, and its name or group.
//!
//! The last digits are a check of all else. Its holder can work that out, so it catches only mistakes.

use hex::FromHex;
use hmac::Mac;

use super::ring::Scope;
use super::secret::{Secret, TAG_LEN, hash};
use crate::limits::LONGEST_NAME;

const DIAL: &str = "spinwire-dial:";
const SUBSCRIBE: &str = "spinwire-subscribe:";
const CHECK_LEN: usize = 4;

pub fn is_name(name: &str) -> bool {
    (1..=LONGEST_NAME).contains(&name.len())
        && name == name.trim()
        && !name.contains(char::is_control)
}

/// Whether `text` has the start of a credential anywhere.
pub fn is_in(text: &str) -> bool {
    [DIAL, SUBSCRIBE].iter().any(|kind| {
        text.as_bytes().windows(kind.len()).any(|it| it.eq_ignore_ascii_case(kind.as_bytes()))
    })
}

/// The kind, the digits that are no secret, and the name or group.
fn parts(scope: &Scope) -> (&'static str, String, String) {
    match scope {
        Scope::All => unreachable!("a shared key is no credential"),
        Scope::Dial(name) => (DIAL, String::new(), name.to_string()),
        Scope::Subscribe(group, public) => (SUBSCRIBE, hex::encode(public), group.to_string()),
    }
}

fn check(scope: &Scope, secret: &[u8]) -> String {
    let (kind, public, subject) = parts(scope);
    let tag = hash(secret, format!("{kind}{public}:{subject}").as_bytes()).finalize();
    hex::encode(&tag.into_bytes()[..CHECK_LEN])
}

pub fn write(scope: &Scope, secret: &Secret) -> String {
    let (kind, public, subject) = parts(scope);
    secret
        .with_bytes(|it| format!("{kind}{}{public}{}:{subject}", hex::encode(it), check(scope, it)))
}

/// Writes the line's secret to `secret`. The error follows the words "line 1".
pub fn read(line: &str, secret: &mut [u8]) -> Result<Scope, &'static str> {
    const DAMAGED: &str = "is a damaged credential; make it again with `spinwire key`";
    const EDITED: &str = "is a credential that was edited, or that has more text after it; it holds \
                          only for the name or group that it was made for, so make another with \
                          `spinwire key`, and give it a line of its own";
    const CROWDED: &str =
        "has other text before a credential; give each key and credential a line of its own";

    let (line, closing) = line.strip_prefix('"').map_or((line, ""), |rest| (rest, "\""));
    let after = |kind: &'static str| {
        let (start, rest) = line.split_at_checked(kind.len())?;
        start.eq_ignore_ascii_case(kind).then_some((kind, rest))
    };
    let (kind, rest) = after(DIAL).or_else(|| after(SUBSCRIBE)).ok_or(CROWDED)?;
    let (digits, rest) = rest.split_once(':').ok_or(DAMAGED)?;
    let (secret_digits, digits) = digits.split_at_checked(2 * TAG_LEN).ok_or(DAMAGED)?;
    hex::decode_to_slice(secret_digits, secret).map_err(|_| DAMAGED)?;
    let public_len = if kind == DIAL { 0 } else { 2 * TAG_LEN };
    let parts = digits.split_at_checked(public_len).filter(|it| it.1.len() == 2 * CHECK_LEN);
    let (public, checked) = parts.ok_or(DAMAGED)?;

    // A name may have a `#` in it, so only the check tells where a comment starts.
    let ends = rest.match_indices('#').map(|(at, _)| at).take(LONGEST_NAME).chain([rest.len()]);
    let subjects = ends.filter_map(|end| rest[..end].trim_end().strip_suffix(closing));
    let mut scopes = subjects.filter_map(|subject| match kind {
        DIAL => is_name(subject).then(|| Scope::Dial(subject.into())),
        _ => Some(Scope::Subscribe(subject.parse().ok()?, FromHex::from_hex(public).ok()?)),
    });
    match scopes.find(|scope| check(scope, secret).eq_ignore_ascii_case(checked)) {
        Some(scope) => Ok(scope),
        None if is_in(rest) => Err(CROWDED),
        None => Err(EDITED),
    }
}

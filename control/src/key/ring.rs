//! The keys and credentials that a node has been given, and the text that they come in.

use std::net::SocketAddrV4;
use std::sync::Arc;

use hmac::Mac;
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::multicast::GroupKey;

use super::group::{GroupSecret, GroupSecrets, PublicKey};
use super::secret::{Secret, TAG_LEN, hash, hidden_memory, leaving_no_trace};
use crate::Error;
use crate::limits::LONGEST_NAME;

/// Shared keys, or credentials for one purpose, that a node holds at once.
pub const MOST_KEYS: usize = 8;
const SHORTEST_KEY: usize = 32;
const DIAL: &str = "spinwire-dial:";
const SUBSCRIBE: &str = "spinwire-subscribe:";

/// What a secret opens.
#[derive(Clone, Debug, PartialEq)]
enum Scope {
    /// A shared key opens everything.
    All,
    Dial(Arc<str>),
    /// With the key by which it knows the group's publishers.
    Subscribe(SocketAddrV4, PublicKey),
}

impl Scope {
    fn has_purpose_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Subscribe(group, _), Self::Subscribe(other, _)) => group == other,
            _ => self == other,
        }
    }
}

/// In the order given: of those that suit a purpose, all are accepted and the first is used.
#[derive(Clone, Debug, PartialEq)]
pub struct Keyring {
    entries: Arc<[(Scope, Secret)]>,
    /// Where it came from, for people.
    source: Arc<str>,
    /// Why text of several lines was taken for one key.
    doubt: Option<Arc<str>>,
}

impl Keyring {
    /// Reads one key or credential from each line. Text that cannot be such a list is one key as a
    /// whole, such as the wrapped output of `base64`.
    pub fn parse(text: &str, source: &str) -> Result<Self, Error> {
        let lines = text.lines().map(without_comment).zip(1..).filter(|it| !it.0.is_empty());
        let mut lines: Vec<_> = lines.collect();
        // A random key that stands alone may start with any sign.
        if lines.len() > 1 || lines.iter().any(|(line, _)| line.contains(char::is_whitespace)) {
            lines.retain(|(line, _)| !line.starts_with('#'));
        }
        let doubt = why_no_list(&lines).filter(|_| lines.len() > 1);
        let length = lines.iter().map(|(line, _)| line.chars().count()).sum();
        if length < SHORTEST_KEY && !lines.iter().any(|(line, _)| is_credential(line)) {
            return Err(Error::ShortKey { from: source.into(), length });
        }
        let bad = |reason| Error::BadKey { from: source.into(), reason };
        if let Some(doubt) = doubt.as_ref().filter(|_| lines.iter().any(|it| is_credential(it.0))) {
            return Err(bad(format!("{doubt}; give each key and credential whole, on a line")));
        }

        let mut memory =
            hidden_memory(lines.len() * TAG_LEN).map_err(Error::system("map memory"))?;
        let entries = lines.chunks(if doubt.is_some() { lines.len() } else { 1 });
        let mut scopes = Vec::new();
        for (entry, secret) in entries.zip(memory.chunks_exact_mut(TAG_LEN)) {
            let scope = leaving_no_trace(|| read_entry(entry, secret));
            scopes.push(scope.map_err(|flaw| bad(format!("line {} {flaw}", entry[0].1)))?);
        }
        let (memory, offsets) = (Arc::new(memory), (0..).step_by(TAG_LEN));
        let secrets = offsets.map(|offset| Secret::hidden(memory.clone(), offset));
        let entries = scopes.into_iter().zip(secrets).collect();
        let ring = Self { entries, source: source.into(), doubt: doubt.map(Into::into) };
        match ring.entries.iter().any(|(scope, _)| ring.with(scope).count() > MOST_KEYS) {
            true => Err(bad(format!("over {MOST_KEYS} lines have one purpose; drop the oldest"))),
            false => Ok(ring),
        }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn doubt(&self) -> Option<&str> {
        self.doubt.as_deref()
    }

    /// The kind of each entry, the name or group that it is for, and a fingerprint of its secret.
    pub fn summary(&self) -> impl Iterator<Item = (&'static str, Option<String>, String)> {
        self.entries.iter().map(|(scope, secret)| {
            let (kind, subject) = match scope {
                Scope::All => ("shared", None),
                Scope::Dial(name) => ("dial", Some(name.to_string())),
                Scope::Subscribe(group, _) => ("subscribe", Some(group.to_string())),
            };
            (kind, subject, hex::encode(secret.short_tag::<6>(b"spinwire fingerprint")))
        })
    }

    fn with<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Secret> {
        self.entries.iter().filter(move |it| it.0.has_purpose_of(scope)).map(|(_, secret)| secret)
    }

    pub fn shared_keys(&self) -> impl Iterator<Item = &Secret> {
        self.with(&Scope::All)
    }

    /// The first shared key. The error says that `action` needs one.
    pub fn shared_key(&self, action: &str) -> Result<&Secret, Error> {
        self.shared_keys().next().ok_or_else(|| self.lacks(action))
    }

    pub(crate) fn lacks(&self, action: &str) -> Error {
        let reason = format!(
            "it holds only credentials, and none that may {action}; make one with `spinwire key`, or use the shared key"
        );
        Error::BadKey { from: self.source.to_string(), reason }
    }

    /// The name that this end proves when it dials, which is empty if it has a shared key.
    pub fn dialling_name(&self) -> Result<&str, Error> {
        let mut names = self.entries.iter().filter_map(|(scope, _)| match scope {
            Scope::All => Some(""),
            Scope::Dial(name) => Some(&**name),
            Scope::Subscribe(..) => None,
        });
        let shared = names.clone().find(|name| name.is_empty());
        shared.or_else(|| names.next()).ok_or_else(|| self.lacks("dial"))
    }

    /// What this end may dial with under `name`.
    pub fn dials(&self, name: &str) -> Vec<Secret> {
        let scope = if name.is_empty() { Scope::All } else { Scope::Dial(name.into()) };
        self.with(&scope).cloned().collect()
    }

    /// What a caller may prove `name` with.
    pub fn accepts(&self, name: &str) -> Vec<Secret> {
        let narrow = |key: &Secret| match name {
            "" => key.clone(),
            _ => key.derive(format!("spinwire dial {name}")),
        };
        self.shared_keys().map(narrow).collect()
    }

    /// For each shared key, a line with which its holder can only dial, and only under `name`.
    pub fn dial_credentials(&self, name: &str) -> Result<Vec<String>, Error> {
        self.shared_key("make credentials")?;
        if !is_name(name) {
            let reason = format!("{name:?} {NO_NAME}");
            return Err(Error::BadKey { from: self.source.to_string(), reason });
        }
        let line =
            |secret: &Secret| format!("{DIAL}{}:{name}", secret.with_bytes(|it| hex::encode(it)));
        Ok(self.accepts(name).iter().map(line).collect())
    }

    /// All with which this end may play `role` in one of `groups`, each once.
    pub fn group_secrets(&self, groups: &[SocketAddrV4], role: Role) -> GroupSecrets {
        let mut secrets = GroupSecrets::new();
        for ((scope, secret), &group) in
            self.entries.iter().flat_map(|entry| groups.iter().map(move |group| (entry, group)))
        {
            let secret = match *scope {
                Scope::All => GroupSecret::of_shared_key(secret, group),
                Scope::Subscribe(named, public_key)
                    if named == group && role == Role::Subscriber =>
                {
                    GroupSecret::of_credential(secret.clone(), public_key)
                }
                _ => continue,
            };
            if secrets.iter().all(|known| known.id() != secret.id()) {
                secrets.push(secret.into());
            }
        }
        secrets
    }

    /// For each shared key, a line with which its holder can only subscribe, and only to `group`.
    pub fn subscribe_credentials(
        &self,
        group: impl Into<SocketAddrV4>,
    ) -> Result<Vec<String>, Error> {
        self.shared_key("make credentials")?;
        let group = group.into();
        let line = |key: &Arc<GroupSecret>| {
            let secret = key.secret.with_bytes(|it| hex::encode(it));
            format!("{SUBSCRIBE}{secret}{}:{group}", hex::encode(key.public_key()))
        };
        Ok(self.group_secrets(&[group], Role::Publisher).iter().map(line).collect())
    }
}

const NO_NAME: &str =
    "is no name: use 1 to 64 bytes of printable text, with no space at either end";

fn is_name(name: &str) -> bool {
    (1..=LONGEST_NAME).contains(&name.len())
        && name == name.trim()
        && !name.contains(char::is_control)
}

fn is_credential(line: &str) -> bool {
    [DIAL, SUBSCRIBE].iter().any(|prefix| after_prefix(line, prefix).is_some())
}

fn after_prefix<'a>(line: &'a str, prefix: &str) -> Option<&'a str> {
    line.split_at_checked(prefix.len())
        .filter(|it| it.0.eq_ignore_ascii_case(prefix))
        .map(|it| it.1)
}

/// A comment may follow a key that has no spaces. Files that were joined keep their byte order marks.
fn without_comment(line: &str) -> &str {
    let line = line.trim_start_matches('\u{feff}').trim();
    let parts = line.split_once(char::is_whitespace).filter(|(key, rest)| {
        key.chars().count() >= SHORTEST_KEY && !is_credential(key) && rest.trim().starts_with('#')
    });
    parts.map_or(line, |(key, _)| key)
}

fn unquoted(line: &str) -> &str {
    line.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(line)
}

fn why_no_list(lines: &[(&str, usize)]) -> Option<String> {
    let keys = lines.iter().filter(|(line, _)| !is_credential(line));
    // A line of prose, or the first of a PEM file, may be long enough, and anyone could guess it.
    let is_no_key = |line: &str| {
        line.chars().count() < SHORTEST_KEY
            || line.contains(char::is_whitespace) && unquoted(line) == line
    };
    match keys.clone().find(|(line, _)| is_no_key(line)) {
        Some((_, number)) => Some(format!(
            "line {number} is no key: one has 32 characters or more, and quotes round it if it has spaces"
        )),
        None => (keys.count() > MOST_KEYS).then(|| format!("there are over {MOST_KEYS} keys")),
    }
}

/// Writes the secret that `lines` stand for. The error follows the words "line 1".
fn read_entry(lines: &[(&str, usize)], secret: &mut [u8]) -> Result<Scope, String> {
    let damaged = || "is a damaged credential; make it again with `spinwire key`".to_string();
    if let Some(credential) = after_prefix(lines[0].0, SUBSCRIBE) {
        return read_subscribe_credential(credential, secret).ok_or_else(damaged);
    } else if let Some(credential) = after_prefix(lines[0].0, DIAL) {
        let (digits, name) =
            credential.split_once(':').filter(|it| is_name(it.1)).ok_or_else(damaged)?;
        return hex::decode_to_slice(digits, secret)
            .map(|()| Scope::Dial(name.into()))
            .map_err(|_| damaged());
    }
    let mut mac = hash(b"spinwire shared key", b"");
    lines.iter().for_each(|(line, _)| mac.update(unquoted(line).as_bytes()));
    secret.copy_from_slice(&mac.finalize().into_bytes());
    Ok(Scope::All)
}

fn read_subscribe_credential(credential: &str, secret: &mut [u8]) -> Option<Scope> {
    let (digits, group) = credential.split_once(':')?;
    let (secret_digits, public_digits) = digits.split_at_checked(2 * TAG_LEN)?;
    hex::decode_to_slice(secret_digits, secret).ok()?;
    Some(Scope::Subscribe(group.parse().ok()?, hex::FromHex::from_hex(public_digits).ok()?))
}

/// Keys from the program or the environment. What is wrong with them matters only once they are needed.
#[derive(Clone, Debug)]
pub struct GivenKeys(Result<Keyring, Arc<Error>>);

impl GivenKeys {
    pub fn new(text: &str, source: &str) -> Self {
        Self(Keyring::parse(text, source).map_err(Arc::new))
    }

    pub fn checked(&self) -> Result<Keyring, Error> {
        self.0.clone().map_err(|error| match &*error {
            Error::ShortKey { from, length } => {
                Error::ShortKey { from: from.clone(), length: *length }
            }
            Error::BadKey { from, reason } => {
                Error::BadKey { from: from.clone(), reason: reason.clone() }
            }
            other => Error::BadKey { from: "the program".into(), reason: other.to_string() },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "0123456789abcdef0123456789abcdef";
    const NEW: &str = "\"a pass phrase with spaces is a key too\"";

    fn ring(text: &str) -> Keyring {
        Keyring::parse(text, "a test").unwrap()
    }

    fn keys(text: &str) -> Vec<Secret> {
        ring(text).accepts("")
    }

    fn refusal(text: &str) -> String {
        Keyring::parse(text, "a test").unwrap_err().to_string()
    }

    #[test]
    fn a_list_has_a_key_on_each_line_however_it_was_typed() {
        let both = [keys(NEW), keys(OLD)].concat();
        assert!(both.len() == 2 && both[0] != both[1]);
        assert_eq!(keys(&format!("# from March\r\n  {NEW} \r\n\r\n\t{OLD}\r\n# the end")), both);
        assert_eq!(keys(&format!("{NEW}\n\u{feff}{OLD}  # the old one")), both);
        assert_eq!(keys(NEW.trim_matches('"')), both[..1]);
    }

    #[test]
    fn neither_prose_nor_a_comment_opens_anything() {
        let prose = "This is the production key, do not share it";
        let accepted = keys(&format!("{prose}\n{OLD}"));
        assert!(accepted.len() == 1 && accepted != keys(prose) && accepted != keys(OLD));
        assert!(refusal(&format!("# {prose}\n")).contains("has 0 characters"));
    }

    #[test]
    fn the_lines_of_a_wrapped_key_can_be_joined_to_list_it() {
        assert_eq!(keys(&format!("{NEW}\n{OLD}AbCd=="))[1..], keys(&format!("{OLD}\nAbCd==\n")));
    }

    #[test]
    fn text_that_is_no_list_is_one_key_of_which_no_line_opens_anything() {
        let wrapped = format!("{OLD}\nAbCd==\n");
        let pem = format!(
            "-----BEGIN OPENSSH PRIVATE KEY-----\n{OLD}\n-----END OPENSSH PRIVATE KEY-----"
        );
        for text in [wrapped, pem, format!("{OLD}\n").repeat(MOST_KEYS + 1)] {
            let whole = keys(&text);
            assert!(whole.len() == 1 && whole != keys(OLD) && ring(&text).doubt().is_some());
            assert_eq!(keys(&text.replace('\n', "\r\n")), whole);
        }
        assert_eq!(keys(&format!("#{OLD}\n")).len(), 1);
    }

    #[test]
    fn a_credential_proves_its_own_name_and_no_more() {
        let listener = ring(&format!("{NEW}\n{OLD}"));
        let lines = listener.dial_credentials("desk 7: rates").unwrap();
        let caller = ring(&lines.join("\n"));
        assert_eq!(caller.dialling_name().unwrap(), "desk 7: rates");
        assert_eq!(caller.dials("desk 7: rates"), listener.accepts("desk 7: rates"));
        let renamed = ring(&lines[0].replace("desk 7", "desk 8"));
        assert_ne!(renamed.dials("desk 8: rates")[0], listener.accepts("desk 8: rates")[0]);
        assert!(caller.accepts("").is_empty() && caller.accepts("desk 7: rates").is_empty());
        assert!(caller.dial_credentials("another").is_err());
        assert!(["", " x", "a\nb"].iter().all(|name| listener.dial_credentials(name).is_err()));
    }

    #[test]
    fn a_credential_for_a_group_subscribes_to_that_and_no_more() {
        let [group, other] = ["239.0.0.1:7500", "239.0.0.1:7501"].map(|it| it.parse().unwrap());
        let shared = ring(&format!("{NEW}\n{OLD}"));
        let lines = shared.subscribe_credentials(group).unwrap();
        let holder = ring(&lines.join("\r\n").to_uppercase());
        let theirs = shared.group_secrets(&[group, group], Role::Publisher);
        let ours = holder.group_secrets(&[group, other], Role::Subscriber);
        assert_eq!((ours.len(), theirs.len()), (2, 2));
        for (ours, theirs) in ours.iter().zip(&theirs) {
            assert!(ours.id() == theirs.id() && ours.epoch_key(7).0 == theirs.epoch_key(7).0);
            assert_ne!(ours.epoch_key(7).0, ours.epoch_key(8).0);
            let signature = theirs.sign(b"claim").unwrap();
            assert!(ours.is_signed(b"claim", &signature) && !ours.is_signed(b"other", &signature));
            assert!(ours.sign(b"claim").is_none() && !ours.is_signed(b"claim", &signature[1..]));
        }
        let renamed = ring(&lines[0].replace(":7500", ":7501"));
        let [renamed, real] =
            [renamed, shared].map(|it| it.group_secrets(&[other], Role::Subscriber));
        assert_ne!(renamed[0].epoch_key(7).0, real[0].epoch_key(7).0);
        assert!(holder.group_secrets(&[group], Role::Publisher).is_empty());
        assert!(holder.dialling_name().is_err() && holder.accepts("").is_empty());
        assert!(holder.subscribe_credentials(group).is_err());
        for damaged in [&lines[0][..100], &lines[0].replace(":7500", ""), "spinwire-subscribe:"] {
            assert!(refusal(damaged).contains("line 1 is a damaged"));
        }
    }

    #[test]
    fn what_is_no_key_is_refused_without_being_shown() {
        let given = GivenKeys::new("hunter2", "SPINWIRE_KEY");
        let shown = format!("{given:?} {}", given.checked().unwrap_err());
        assert!(shown.contains("SPINWIRE_KEY has 7 characters") && !shown.contains("hunter2"));
        assert!(
            refusal("# none yet, and this line is long\n# so is this").contains("has 0 characters")
        );

        let credential = &ring(OLD).dial_credentials("desk").unwrap()[0];
        let cut_short = refusal(&format!("{OLD}\n\n{}", &credential[..60]));
        assert!(
            cut_short.contains("line 3 is a damaged") && !cut_short.contains(&credential[14..30])
        );
        let wrapped = format!("{}\n{}", &credential[..72], &credential[72..]);
        assert!(refusal(&wrapped).contains("line 2 is no key"));
        assert!(refusal(&format!("{credential}\n").repeat(MOST_KEYS + 1)).contains("over 8 lines"));
    }
}

//! The keys and credentials that a node has been given, and the text that they come in.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use hmac::Mac;
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::multicast::GroupKey;

use super::credential;
use super::group::{GroupSecret, GroupSecrets, PublicKey};
use super::lines::{self, Line, SHORTEST_KEY, unquoted};
use super::secret::{Secret, TAG_LEN, hash, hidden_memory, leaving_no_trace};
use crate::Error;

/// Shared keys, or credentials for one purpose, that a node holds at once.
pub const MOST_KEYS: usize = 8;

/// What a secret opens.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Scope {
    /// A shared key opens everything.
    All,
    Dial(Arc<str>),
    /// With the key by which it knows the group's publishers.
    Subscribe(SocketAddr, PublicKey),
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
    /// The shared keys as they were typed.
    texts: Arc<[Secret]>,
    /// Where it came from, for people.
    source: Arc<str>,
    /// Why text of several lines was taken for one key.
    doubt: Option<Arc<str>>,
    /// A line that may be two keys.
    fused_line: Option<usize>,
}

impl Keyring {
    /// Reads one key or credential from each line. Text that cannot be such a list is one key as a
    /// whole, such as the wrapped output of `base64`.
    pub fn parse(text: &str, source: &str) -> Result<Self, Error> {
        let lines = lines::of(text);
        let doubt = lines::why_no_list(&lines).filter(|_| lines.len() > 1);
        let has_credential = lines.iter().any(|(line, _)| credential::is_in(line));
        let length = lines.iter().map(|(line, _)| line.chars().count()).sum();
        if length < SHORTEST_KEY && !has_credential {
            return Err(Error::ShortKey { from: source.into(), length });
        }
        let bad = |reason| Error::BadKey { from: source.into(), reason };
        if let Some(doubt) = doubt.as_ref().filter(|_| has_credential) {
            return Err(bad(format!("{doubt}; give each key and credential whole, on a line")));
        }

        let mut memory = hidden_memory(lines.len() * TAG_LEN + text.len())
            .map_err(Error::system("map memory"))?;
        let (mut places, mut start) = (Vec::new(), 0);
        for entry in lines.chunks(if doubt.is_some() { lines.len() } else { 1 }) {
            let read = leaving_no_trace(|| read_entry(entry, &mut memory[start..]));
            let (scope, len) = read.map_err(|flaw| bad(format!("line {} {flaw}", entry[0].1)))?;
            places.push((scope, start..start + TAG_LEN, start + TAG_LEN..start + len));
            start += len;
        }
        let memory = Arc::new(memory);
        let hidden = |place: &Range<usize>| Secret::hidden(memory.clone(), place.clone());
        let ring = Self {
            entries: places.iter().map(|(scope, at, _)| (scope.clone(), hidden(at))).collect(),
            texts: places.iter().filter(|it| it.0 == Scope::All).map(|it| hidden(&it.2)).collect(),
            source: source.into(),
            doubt: doubt.map(Into::into),
            fused_line: lines::first_fused(text),
        };
        match ring.entries.iter().any(|(scope, _)| ring.with(scope).count() > MOST_KEYS) {
            true => Err(bad(format!("over {MOST_KEYS} lines have one purpose; drop the oldest"))),
            false => Ok(ring),
        }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// What the user should hear of how the text was taken.
    pub fn warning(&self) -> Option<String> {
        let source = &self.source;
        let joined = self
            .doubt
            .as_ref()
            .map(|why| format!("all the lines of {source} are one key, as {why}"));
        joined.or(self.fused_line.map(|number| {
            format!(
                "line {number} of {source} looks as if {NO_LINE_END}; if so, break the line before \
                 its last 64 characters, and if it is one key, put it in double quotes"
            )
        }))
    }

    /// Why a change from `earlier` to this must be a mistake, which would end every connection.
    pub(super) fn why_spoilt(&self, earlier: &Self) -> Option<String> {
        let swallows = |new: &[u8], old: &[u8]| {
            new.len() >= old.len() + SHORTEST_KEY && new.windows(old.len()).any(|it| it == old)
        };
        let dropped = || earlier.texts.iter().filter(|old| !self.texts.contains(old));
        let is_fused = self.texts.iter().filter(|new| !earlier.texts.contains(new)).any(|new| {
            dropped().any(|old| new.with_bytes(|new| old.with_bytes(|old| swallows(new, old))))
        });
        self.doubt.as_deref().map(Into::into).or(is_fused.then(|| {
            format!("an earlier key shares its line with more, as if {NO_LINE_END}; break the line")
        }))
    }

    /// The first shared key as version 1 of the protocols used it.
    pub(crate) fn first_text(&self) -> Option<&Secret> {
        self.texts.first()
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

    /// That name, and the secret with which it dials first.
    pub(crate) fn dialling_key(&self) -> Result<(String, Secret), Error> {
        let name = self.dialling_name()?;
        Ok((name.into(), self.dials(name).swap_remove(0)))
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
        if !credential::is_name(name) {
            let reason = format!("{name:?} {NO_NAME}");
            return Err(Error::BadKey { from: self.source.to_string(), reason });
        }
        let line = |secret| credential::write(&Scope::Dial(name.into()), secret);
        Ok(self.accepts(name).iter().map(line).collect())
    }

    /// All with which this end may play `role` in one of `groups`, each once.
    pub fn group_secrets(&self, groups: &[SocketAddr], role: Role) -> GroupSecrets {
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
        group: impl Into<SocketAddr>,
    ) -> Result<Vec<String>, Error> {
        self.shared_key("make credentials")?;
        let group = group.into();
        let line = |key: &Arc<GroupSecret>| {
            credential::write(&Scope::Subscribe(group, key.public_key()), &key.secret)
        };
        Ok(self.group_secrets(&[group], Role::Publisher).iter().map(line).collect())
    }
}

const NO_NAME: &str =
    "is no name: use 1 to 64 bytes of printable text, with no space at either end";

const NO_LINE_END: &str = "a key was added to a file that had no final line end";

/// Writes the secret that `lines` stand for to `memory`, and then the text of a shared key. Gives how
/// many bytes that was. The error follows the words "line 1".
fn read_entry(lines: &[Line<'_>], memory: &mut [u8]) -> Result<(Scope, usize), &'static str> {
    let (secret, text) = memory.split_at_mut(TAG_LEN);
    if credential::is_in(lines[0].0) {
        return Ok((credential::read(lines[0].0, secret)?, TAG_LEN));
    }
    let bytes = lines.iter().flat_map(|(line, _)| unquoted(line).bytes());
    let len = text.iter_mut().zip(bytes).map(|(place, byte)| *place = byte).count();
    secret.copy_from_slice(&hash(b"spinwire shared key", &text[..len]).finalize().into_bytes());
    Ok((Scope::All, TAG_LEN + len))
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
        assert_eq!(keys(&format!("{NEW} # new\r{OLD}\r")), both);
        assert_eq!(keys(&format!("# from March\r{NEW}\r{OLD}\n")), both);
        assert_eq!(keys(NEW.trim_matches('"')), both[..1]);
    }

    #[test]
    fn neither_prose_nor_a_comment_opens_anything() {
        let prose = "This is the production key, do not share it";
        for line in [prose, &"-".repeat(40), "https://wiki.example.com/ops/spinwire-keys"] {
            let accepted = keys(&format!("{line}\n{OLD}"));
            assert!(accepted.len() == 1 && accepted != keys(line) && accepted != keys(OLD));
            assert!(refusal(&format!("# {line}\n")).contains("has 0 characters"));
        }
        assert!(refusal(&format!("#{}", "=".repeat(40))).contains("has 0 characters"));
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
            assert!(whole.len() == 1 && whole != keys(OLD) && ring(&text).warning().is_some());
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
        let renamed = Scope::Dial("desk 8: rates".into());
        let renamed = ring(&credential::write(&renamed, &caller.entries[0].1));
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
        let renamed = Scope::Subscribe(other, ours[0].public_key());
        let renamed = ring(&credential::write(&renamed, &ours[0].secret));
        let [renamed, real] =
            [renamed, shared].map(|it| it.group_secrets(&[other], Role::Subscriber));
        assert_ne!(renamed[0].epoch_key(7).0, real[0].epoch_key(7).0);
        assert!(holder.group_secrets(&[group], Role::Publisher).is_empty());
        assert!(holder.dialling_name().is_err() && holder.accepts("").is_empty());
        assert!(holder.subscribe_credentials(group).is_err());
        for damaged in [&lines[0][..100], "spinwire-subscribe:"] {
            assert!(refusal(damaged).contains("line 1 is a damaged"));
        }
    }

    #[test]
    fn a_credential_reads_the_same_in_quotes_or_before_a_comment_and_not_once_it_is_edited() {
        let group: SocketAddr = "239.0.0.1:7500".parse().unwrap();
        let lines = [ring(OLD).dial_credentials("desk #7"), ring(OLD).subscribe_credentials(group)];
        for line in lines.map(|lines| lines.unwrap().remove(0)) {
            for typed in
                [format!("\"{line}\""), format!("{line} # Ann"), format!("\"{line}\"\t# Ann")]
            {
                assert_eq!(ring(&typed), ring(&line));
            }
            let (start, end) = line.split_at(line.len() - 1);
            let other_digit = if &line[30..31] == "0" { "1" } else { "0" };
            let mistyped = [&line[..30], other_digit, &line[31..]].concat();
            for edited in [format!("{start}8"), format!("{start}{end}{OLD}"), mistyped] {
                assert!(refusal(&edited).contains("line 1 is a credential that was edited"));
            }
            for before in [OLD, "SPINWIRE_KEY=", "'", &line] {
                assert!(refusal(&format!("{before}{line}")).contains("a line of its own"));
            }
            assert!(refusal(&format!("#{line}")).contains("has 0 characters"));
        }
    }

    #[test]
    fn a_new_key_that_runs_on_from_the_last_line_is_pointed_out() {
        let new = OLD.repeat(2);
        for last in [&new, OLD, NEW, "# the end", &format!("{OLD} # old")] {
            let warning = ring(&format!("{OLD}\n\"{new}\"\n{last}{new}\n")).warning().unwrap();
            assert!(warning.contains("line 3"), "{warning}");
        }
        for sound in [format!("\"{new}{new}\""), format!("prod-{new}"), format!("{OLD}\n# {new}")] {
            assert_eq!(ring(&sound).warning(), None);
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

//! Why contact has failed, in words that follow the peer's name.

use rustix::io::Errno;

use super::Path;
use super::connection::{Connection, Credentials};
use super::message::{Endpoint, LinkCode};
use crate::address::Locator;
use crate::settings::format_nanos;
use crate::text::list;

pub const RECONNECTED: &str = "dropped this connection and has made a new one; use the new handle";
pub const FORGOTTEN: &str = "no longer has this connection; connect again";
pub const RESTARTED: &str = "has gone, and another process has its address; connect to that one";
pub const ENDED: &str = "ended while connecting; start it again";
pub const NOT_ON_SHM: &str = "cannot be reached by shm: it has ended, or is on another host or in \
                              another network namespace; set link to auto to use the network";
pub const NOT_LISTENING: &str =
    "does not listen for connections by host and port; start it listening, or use its address";

/// Why shared memory was passed over.
pub const OTHER_HOST: &str = "the peer is on another host";
pub const OTHER_NAMESPACE: &str = "the peer is on this host, but in another network namespace";

/// What came back to an attempt whose time is up.
pub enum Heard<'a> {
    Nothing,
    Strangers,
    NoWorkerYet(&'a str),
    AtFirst,
    WhilePreparing,
}

pub fn silence(to: &Connection, from: Locator, heard: Heard<'_>, error: Option<Errno>) -> String {
    let timeout = format_nanos(to.timeout);
    let heard = match heard {
        Heard::Nothing => "nothing was heard back",
        Heard::Strangers => "only another process was heard back",
        Heard::AtFirst => "it answered at first, so both directions worked, and then fell silent",
        Heard::NoWorkerYet(reason) => return format!("did not connect within {timeout}: {reason}"),
        Heard::WhilePreparing => {
            return format!(
                "answered, but its link took over {timeout} to resolve; raise peer_timeout"
            );
        }
    };
    let (there, here) = (list(to.paths(true)), list(from.endpoints()));
    let error = error.map(|error| format!(" (sending gave: {error})")).unwrap_or_default();
    format!(
        "did not connect within {timeout}: this end, at {here}, called {there}{error}, and {heard}; \
         check that it runs, and that UDP passes both ways between those addresses"
    )
}

/// `spent` are the links that were tried, and what was wrong with each.
pub fn no_common_link(
    theirs: &[Endpoint],
    ours: &[Endpoint],
    spent: &[(LinkCode, String)],
) -> String {
    let tried: String = spent.iter().map(|spent| format!("; {}", why_not(spent))).collect();
    format!(
        "has no usable link in common with this end: it offers {}, and this end {}{tried}; \
         change the link or device setting at one end",
        link_names(theirs),
        link_names(ours),
    )
}

fn link_names(offers: &[Endpoint]) -> String {
    let offered = LinkCode::ALL.iter().filter(|(link, _)| offers.iter().any(|it| it.link == *link));
    let names = offered.map(|(_, kind)| kind.to_string()).collect::<Vec<_>>();
    if names.is_empty() { "none".into() } else { names.join(" and ") }
}

pub fn why_not((link, reason): &(LinkCode, String)) -> String {
    format!("{link} cannot be used: {reason}")
}

pub fn bad_exchange(reason: &str) -> String {
    format!("answered, but {reason}; check that both ends have one release")
}

pub fn replaced(path: Path) -> String {
    format!("has gone: another process answers at {path}; get its new address")
}

pub fn wrong_key(credentials: &Credentials, source: &str) -> String {
    let remedy = match (credentials.by_key, &*credentials.name) {
        (true, "") => "give both ends the same SPINWIRE_KEY, or copy the key file",
        (true, _) => "make the credential again from the listener's key, with `spinwire key dial`",
        (false, _) => {
            return "refused the secret key in its address; pass the address's 64 bytes on unchanged"
                .into();
        }
    };
    format!("refused this end's key, from {source}; {remedy}")
}

pub fn no_key_left(source: &str) -> String {
    format!("has none of the keys that {source} holds now; give it the new key, and connect again")
}

pub fn port_closed(path: Option<Path>) -> String {
    format!(
        "is dead: its host says that nothing listens at {}; see why its process ended, or whether \
         a firewall rejects UDP",
        list(path)
    )
}

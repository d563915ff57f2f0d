//! Whom a dial that does not block calls, and for how long.

use std::fmt::Display;
use std::net::SocketAddr;
use std::time::Duration;

use crate::Error;
use crate::names::HostPort;
use crate::text::quoted;

/// The addresses of a dial, and how it tries them. One `host:port` converts into this.
#[derive(Clone, Debug)]
#[must_use]
pub struct DialOptions {
    pub(crate) addresses: Vec<HostPort>,
    pub(crate) redials: bool,
    pub(crate) attempt_timeout: Duration,
}

impl DialOptions {
    /// Each address is a `host:port`. They are tried one at a time, in this order.
    pub fn new(addresses: impl IntoIterator<Item = impl Display>) -> Self {
        let addresses = addresses.into_iter().map(|it| HostPort(it.to_string())).collect();
        Self { addresses, redials: false, attempt_timeout: Duration::from_millis(500) }
    }

    /// Never gives up, and starts again from the first address whenever its connection ends.
    pub fn redial(self, redials: bool) -> Self {
        Self { redials, ..self }
    }

    /// How long an address has to answer before the next is tried: 500 ms by default. Less than
    /// 10 ms counts as that. It doubles with each pass over the list, until it reaches two seconds.
    pub fn attempt_timeout(self, attempt_timeout: Duration) -> Self {
        Self { attempt_timeout: attempt_timeout.max(Duration::from_millis(10)), ..self }
    }

    /// It looks nothing up.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let is_sound = |it: &&HostPort| {
            it.parts().is_ok_and(|(host, port)| {
                port != 0 && !host.is_empty() && !host.contains([',', ' ', '/'])
            })
        };
        match self.addresses.iter().find(|it| !is_sound(it)) {
            Some(HostPort(text)) => Err(Error::BadHostPort(quoted(text))),
            None if self.addresses.is_empty() => Err(Error::BadEndpoint),
            None => Ok(()),
        }
    }
}

impl From<&str> for DialOptions {
    fn from(address: &str) -> Self {
        Self::new([address])
    }
}

impl From<SocketAddr> for DialOptions {
    fn from(address: SocketAddr) -> Self {
        Self::new([address])
    }
}

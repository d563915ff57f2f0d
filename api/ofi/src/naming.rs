//! Addresses by node and service.
//!
//! An endpoint's address holds a secret, so it cannot be worked out from a host and a port. Instead an
//! endpoint that has a service listens there, and tells its address to whoever proves the shared key.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use spinwire::{Address, Error, Event, Idle, Node, Settings, Worker};

/// Starts the bytes of a place, and of no address.
const MARK: u8 = b'@';
const TAG: u64 = 0;
const ANSWER_TIME: Duration = Duration::from_secs(10);
const STOP_CHECK: Duration = Duration::from_millis(50);

/// A `host:port`, in as many bytes as an address.
pub struct Place {
    text: String,
    first: SocketAddr,
}

impl Place {
    /// Nothing unless the host can be found and the service is a port's number.
    pub fn new(node: Option<&str>, service: Option<&str>, is_source: bool) -> Option<Self> {
        let host = node.unwrap_or(if is_source { "0.0.0.0" } else { "127.0.0.1" });
        let port: u16 = service.unwrap_or("0").parse().ok()?;
        let first = (host, port).to_socket_addrs().ok()?.next()?;
        // A name is kept if it fits, so that each of its addresses is tried.
        let named = Some(format!("{host}:{port}"));
        let named = named.filter(|it| it.len() < Address::LEN && !host.contains(':'));
        Some(Self { text: named.unwrap_or_else(|| first.to_string()), first })
    }

    pub fn to_bytes(&self) -> [u8; Address::LEN] {
        let mut bytes = [MARK].into_iter().chain(self.text.bytes());
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    }

    /// The `host:port` in `bytes`, if they are a place's.
    pub fn text_in(bytes: &[u8]) -> Option<&str> {
        Some(str::from_utf8(bytes.strip_prefix(&[MARK])?).ok()?.trim_end_matches('\0'))
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let text = Self::text_in(bytes)?;
        Some(Self { first: text.to_socket_addrs().ok()?.next()?, text: text.into() })
    }

    /// The local address that it names, unless any will do.
    pub fn ip(&self) -> Option<IpAddr> {
        Some(self.first.ip()).filter(|ip| !ip.is_unspecified())
    }

    pub fn has_service(&self) -> bool {
        self.first.port() != 0
    }
}

fn settings() -> Result<Settings, Error> {
    Ok(Settings::load()?.idle(Idle::Park).encryption(true).fail_on_timeout(true).stat(false))
}

/// The address that `bytes` are, or that is found at the place which they are.
pub fn address_in(bytes: &[u8]) -> Result<Address, Error> {
    let Some(place) = Place::text_in(bytes) else { return Ok(Address::from_bytes(bytes)?) };
    let mut worker = Node::start(settings()?)?.worker()?;
    let listener = worker.dial(place)?;
    let selector = spinwire::Selector::new(TAG).source(listener);
    let answer = worker.receive(selector, vec![0; Address::LEN], ANSWER_TIME).map_err(|error| {
        match error {
            Error::TimedOut(_) => Error::TimedOut(format!(
                "what listens at {place} is not a libfabric endpoint; check the node and the service"
            )),
            error => error,
        }
    })?;
    Ok(Address::from_bytes(answer.data())?)
}

/// Tells callers one endpoint's address, until it is dropped.
pub struct Listener {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Listener {
    pub fn start(place: &Place, address: Address) -> Result<Self, Error> {
        let worker = Node::listen(settings()?, place.first)?.worker()?;
        let stop = Arc::<AtomicBool>::default();
        let stopped = stop.clone();
        // The thread must take none of the program's signals.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
        let thread = std::thread::Builder::new().name("spinwire-names".into());
        let thread = thread.spawn(move || answer(worker, address, &stopped));
        let _ = mask.and_then(|mask| mask.thread_set_mask());
        Ok(Self { stop, thread: Some(thread.map_err(Error::Thread)?) })
    }
}

fn answer(mut worker: Worker, address: Address, stop: &AtomicBool) {
    while !stop.load(Relaxed) {
        match worker.wait_event(STOP_CHECK) {
            // A caller that has left needs no answer.
            Ok(Event::Up { peer, .. }) => drop(worker.send_tagged(peer, TAG, &address.to_bytes())),
            Ok(_) | Err(Error::TimedOut(_)) => {}
            Err(_) => return,
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

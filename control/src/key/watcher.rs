//! The thread that notices when the key file changes. A slow file system holds up nothing else.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::thread::{gettid, sched_getaffinity, sched_setaffinity};

use super::KeyStore;

const INTERVAL: Duration = Duration::from_secs(1);

pub struct KeyWatcher(Option<(mpsc::Sender<Infallible>, JoinHandle<()>)>);

impl KeyWatcher {
    /// Calls `on_load` after each reading of the file. It keeps to the calling thread's cores.
    pub fn start(keys: Arc<KeyStore>, on_load: impl Fn() + Send + 'static) -> io::Result<Self> {
        let ((stop, stopped), starter) = (mpsc::channel(), gettid());
        let watch = move || {
            let (mut last, mut is_settled) = (None, false);
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let _ = sched_getaffinity(Some(starter)).map(|it| sched_setaffinity(None, &it));
                let stamp = keys.stamp();
                let is_same = stamp == last;
                // A write within the clock's tick leaves the stamp as it was, so it is read once more.
                if !(is_same && is_settled) {
                    is_settled = load(&keys) && is_same;
                    on_load();
                }
                last = stamp;
            }
        };
        let thread = thread::Builder::new().name("spinwire-keys".into()).spawn(watch)?;
        Ok(Self(Some((stop, thread))))
    }
}

/// On a thread that ends, since the registers of one that sleeps would go into a core dump.
fn load(keys: &KeyStore) -> bool {
    thread::scope(|scope| {
        let reader = thread::Builder::new().spawn_scoped(scope, || keys.load());
        reader.is_ok_and(|reader| reader.join().is_ok())
    })
}

impl Drop for KeyWatcher {
    /// No thread may outlive the node: the library may be unloaded next.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

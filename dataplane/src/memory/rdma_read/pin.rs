//! Memory that helper threads register and deregister, as each call sleeps for the device.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::base::Request;
use crate::conduit::Io;
use crate::link::verbs::{CallError, Extent, Pinned};

enum State {
    Asked(Extent),
    Held(Pinned),
    Failed(Option<CallError>),
    Gone,
}

/// A helper holds the lock through each call, and a polling core only tries it.
pub struct Pin {
    state: Arc<Mutex<State>>,
    pub(super) is_released: bool,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pin {
    pub fn new(extent: Extent, io: &Io) -> Self {
        let pin = Self { state: Arc::new(Mutex::new(State::Asked(extent))), is_released: false };
        pin.change(io, |state| {
            if let State::Asked(extent) = state {
                *state = extent.pin().map_or_else(|error| State::Failed(Some(error)), State::Held);
            }
        });
        pin
    }

    fn change(&self, io: &Io, change: fn(&mut State)) {
        let state = self.state.clone();
        io.control.request(Request::Register(Box::new(move || change(&mut lock(&state)))));
    }

    /// Nothing until the memory is registered.
    pub fn with<T>(&self, work: impl FnOnce(&Pinned) -> T) -> Result<Option<T>, CallError> {
        match self.state.try_lock().as_deref_mut() {
            Ok(State::Held(pinned)) => Ok(Some(work(pinned))),
            Ok(State::Failed(error)) => error.take().map_or(Ok(None), Err),
            _ => Ok(None),
        }
    }

    pub fn release(&mut self, io: &Io) {
        if !std::mem::replace(&mut self.is_released, true) {
            self.change(io, |state| *state = State::Gone);
        }
    }

    /// Whether the memory is out of the device's reach for good.
    pub fn is_gone(&self) -> bool {
        self.is_released && matches!(self.state.try_lock().as_deref(), Ok(State::Gone))
    }
}

impl Drop for Pin {
    /// Unless the pin is gone already, this blocks until it is.
    fn drop(&mut self) {
        *lock(&self.state) = State::Gone;
    }
}

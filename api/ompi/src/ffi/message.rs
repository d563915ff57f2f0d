//! An `MPI_Message`: a claim, in the form in which the program holds it.

use spinwire::Claim;

use super::Communicator;
use super::object::{release, retain};
use super::sys::*;
use crate::{Error, Result};

pub struct Message(pub(super) *mut ompi_message_t);

impl Message {
    pub fn new(claim: Claim, communicator: Communicator) -> Result<Self> {
        // SAFETY: a message from the free list is ours to fill in.
        unsafe {
            let message = spinwire_message_alloc().as_mut().ok_or(Error(MPI_ERR_NO_MEM))?;
            retain(communicator.0.cast());
            message.comm = communicator.0;
            (message.peer, message.count) = (claim.status().immediate as i32, claim.status().len);
            message.req_ptr = Box::into_raw(Box::new(claim)).cast();
            Ok(Self(message))
        }
    }

    /// Ends the message, once `receive` has had its parts.
    pub fn open<R>(self, receive: impl FnOnce(Claim, Communicator) -> R) -> R {
        // SAFETY: what `new` put there.
        unsafe {
            let (claim, communicator) = (Box::from_raw((*self.0).req_ptr.cast()), (*self.0).comm);
            spinwire_message_return(self.0);
            let result = receive(*claim, Communicator(communicator));
            release(communicator.cast());
            result
        }
    }
}

//! What a simulator needs to run the control thread's state machines.

use crate::Address;
pub use crate::address::{Identity, Locator, NodeId, WorkerId};
pub use crate::key::{GroupSecret, KeyLog, Keyring, Secret, for_worker};
pub use crate::protocol::message::{Endpoint, LinkCode, Rail, VERSIONS};
pub use crate::protocol::{
    Delivery, Directory, Enclosure, Engine, File, Host, Job, Medium, Offers, Path, Prepared,
    Profile,
};

pub fn address(identity: Identity, locator: Locator, secret: [u8; 16]) -> Address {
    Address::new(identity, locator, secret)
}

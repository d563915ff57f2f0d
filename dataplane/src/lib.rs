//! All that a polling core runs. Each module uses only those before it here: [`base`], [`wire`],
//! [`link`], [`conduit`], [`memory`], [`multicast`], [`protocol`], [`worker`].
//! `docs/internals.md` follows a message through them.

pub mod base;
pub mod conduit;
pub mod link;
pub mod memory;
pub mod multicast;
pub mod protocol;
pub mod wire;
pub mod worker;

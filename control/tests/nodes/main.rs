//! Real nodes on loopback, with stand-ins for their workers.

mod child;
mod connecting;
mod goodbyes;
mod hosting;
mod liveness;
mod namespaces;
mod rescue;
mod stand_in;
mod strangers;

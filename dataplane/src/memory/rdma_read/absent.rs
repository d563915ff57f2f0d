//! What stands in for RDMA READ in a build without verbs: nothing is ever read.

use super::Means;
use crate::base::Peer;
use crate::conduit::{Conduit, Io};
use crate::wire::Record;

pub enum Pin {}

impl Pin {
    pub fn is_gone(&self) -> bool {
        match *self {}
    }
}

pub enum Reading {}

impl Reading {
    pub fn step(&mut self, _: u64, _: &mut [u8], _: &mut Means) -> Option<bool> {
        match *self {}
    }

    pub fn cancel(self, _: &Io) -> Vec<Pin> {
        match self {}
    }
}

#[derive(Default)]
pub struct Reads {
    pub evicted: Vec<Peer>,
}

impl Reads {
    pub fn is_open(&self, _: Peer) -> bool {
        false
    }

    pub fn is_busy(&self, _: Peer) -> bool {
        false
    }

    pub fn begin(&mut self, _: Peer, _: usize, _: &Conduit, _: &Io) -> Option<Reading> {
        None
    }

    pub fn revoke(&mut self, _: Peer, _: u64, _: &Io) -> Vec<Pin> {
        Vec::new()
    }

    pub fn advance<'a>(
        &mut self,
        _: Peer,
        _: impl Fn(u64) -> Option<&'a [u8]>,
        _: &mut Conduit,
        _: &mut Io,
    ) -> usize {
        0
    }

    pub fn on_record(&mut self, _: Peer, _: Record, _: &Conduit, _: &Io) -> Option<()> {
        None
    }

    pub fn stop_reading(&mut self, _: Peer, _: &Io) {}

    pub fn end(&mut self, _: Peer, _: &Io) {}
}

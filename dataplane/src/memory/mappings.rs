//! The memory files of one peer's that we have mapped.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, TryRecvError};

use super::{Mover, SharedFile};
use crate::base::Request;
use crate::conduit::Io;
use crate::wire::FileOffer;

/// What a peer offers beyond this is reached through the rings.
const MOST: usize = 1024;

pub struct Mapped {
    pub id: u64,
    pub rights: u8,
    /// A region with several keys is mapped once.
    pub file: Arc<SharedFile>,
}

#[derive(Default)]
pub struct Mappings {
    /// In order of their ids.
    mapped: Vec<Mapped>,
    /// Those that helper threads are mapping.
    opening: Vec<(FileOffer, Receiver<SharedFile>)>,
}

impl Mappings {
    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<&Mapped> {
        match &self.mapped[..] {
            [only] => Some(only).filter(|it| it.id == id),
            all => all.get(all.binary_search_by_key(&id, |it| it.id).ok()?),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.mapped.is_empty()
    }

    pub fn is_opening(&self) -> bool {
        !self.opening.is_empty()
    }

    /// Starts to map a file. False if the peer offers far more than any correct one.
    pub fn open(&mut self, offer: FileOffer, mover: &Mover, io: &Io) -> bool {
        let (opened, result) = mpsc::sync_channel(1);
        let has_room = self.mapped.len() + self.opening.len() < MOST;
        if let Some(pid) = mover.pid().filter(|_| has_room && io.limits.direct_copy) {
            let open = move || _ = SharedFile::open(pid, &offer).map(|file| opened.send(file));
            io.control.request(Request::Register(Box::new(open)));
        }
        self.opening.push((offer, result));
        self.opening.len() <= 64 * MOST
    }

    /// Takes in the files that helpers are through with, and tells `each` the id and whether it is mapped.
    pub fn collect(&mut self, io: &Io, mut each: impl FnMut(u64, bool)) {
        self.opening.retain(|(offer, result)| {
            let (id, rights, result) =
                (offer.id.get(), offer.rights.get() as u8, result.try_recv());
            if matches!(result, Err(TryRecvError::Empty)) {
                return true;
            }
            each(id, result.is_ok());
            let Ok(file) = result else { return false };
            let file = match self.mapped.iter().find(|it| it.file.identity == file.identity) {
                Some(same) => {
                    io.control.request(Request::Discard(Box::new(file)));
                    same.file.clone()
                }
                None => Arc::new(file),
            };
            let mut new = Mapped { id, rights, file };
            match self.mapped.binary_search_by_key(&id, |it| it.id) {
                Ok(place) => {
                    std::mem::swap(&mut self.mapped[place], &mut new);
                    io.control.request(Request::Discard(Box::new(new)));
                }
                Err(place) => self.mapped.insert(place, new),
            }
            false
        });
    }

    /// Has the files unmapped that their owner has closed, if they are `unneeded` after that.
    pub fn sweep(&mut self, io: &Io, unneeded: impl Fn() -> bool) {
        for closed in self.mapped.extract_if(.., |it| it.file.is_closed() && unneeded()) {
            io.control.request(Request::Discard(Box::new(closed)));
        }
    }
}

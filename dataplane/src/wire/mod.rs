//! Packet and record formats: checked views over bytes. `docs/protocol.md` describes them.

mod access;
mod cipher;
pub mod group;
pub mod journal;
mod packet;
mod queue;
mod read;
mod record;
mod replay;
mod sequence;
mod signals;

pub use access::{
    ATOMIC_PIECE, AccessDenial, AccessHeader, AccessNotification, FileOffer, GET_PIECE,
    SharedMessage, Verb,
};
pub use cipher::{Key, Nonce, TAG};
pub use packet::{
    Ack, CHECKSUM, ConnectionId, Flags, Form, HEADER, Header, MAIN_WINDOW, Packet, Piece,
    SIDE_WINDOW, VERSION, checksum,
};
pub use queue::RecordQueue;
pub use read::{PairEnd, PairTerms, PartKey, PartRequest};
pub use record::{
    CHUNK_HEADER, ChunkHeader, ClearToSend, Done, Kind, MAX_RECORD, RECORD_HEADER, Record,
    RecordHeader, RequestToSend, TagHeader, copy_bytes,
};
pub use replay::ReplayWindow;
pub use sequence::{PacketNumber, Sequence};
pub use signals::{Drain, SignalRecord, Signals, Stream};

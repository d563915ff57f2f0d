//! Which of libfabric's atomics we have.

use spinwire::{AtomicOp, Datatype};

use crate::attributes::MAX_ATOMIC_SIZE;
use crate::errno::{Errno, Result};
use crate::sys::*;

/// The three families of calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Plain,
    Fetch,
    Compare,
}

impl Family {
    pub fn translate(self, datatype: fi_datatype, op: fi_op) -> Result<(AtomicOp, Datatype)> {
        let datatype = match datatype {
            FI_INT32 => Datatype::I32,
            FI_UINT32 => Datatype::U32,
            FI_INT64 => Datatype::I64,
            FI_UINT64 => Datatype::U64,
            FI_FLOAT => Datatype::F32,
            FI_DOUBLE => Datatype::F64,
            _ => return Err(Errno(FI_EOPNOTSUPP)),
        };
        let op = match (self, op) {
            (Self::Compare, FI_CSWAP) => AtomicOp::CompareSwap,
            (Self::Compare, FI_MSWAP) => AtomicOp::MaskedSwap,
            (Self::Compare, _) => return Err(Errno(FI_EOPNOTSUPP)),
            (Self::Fetch, FI_ATOMIC_READ) => AtomicOp::Load,
            (_, FI_ATOMIC_WRITE) => AtomicOp::Swap,
            (_, FI_SUM) => AtomicOp::Add,
            (_, FI_MIN) => AtomicOp::Min,
            (_, FI_MAX) => AtomicOp::Max,
            (_, FI_BAND) => AtomicOp::And,
            (_, FI_BOR) => AtomicOp::Or,
            (_, FI_BXOR) => AtomicOp::Xor,
            _ => return Err(Errno(FI_EOPNOTSUPP)),
        };
        op.takes(datatype).then_some((op, datatype)).ok_or(Errno(FI_EOPNOTSUPP))
    }

    /// The size of a number, and the most that one call takes.
    pub fn limits(self, datatype: fi_datatype, op: fi_op) -> Result<fi_atomic_attr> {
        let size = self.translate(datatype, op)?.1.size();
        Ok(fi_atomic_attr { count: MAX_ATOMIC_SIZE / size, size })
    }
}

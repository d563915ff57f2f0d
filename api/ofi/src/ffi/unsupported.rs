//! Calls that we do not offer. libfabric follows a table's pointers without looking, so each needs
//! a function that says so.

use super::call::{Code, call};
use crate::errno::Errno;
use crate::sys::*;

pub trait Unsupported {
    const FUNCTION: Self;
}

/// A function of whatever type is wanted, which returns `-FI_ENOSYS`.
pub const fn unsupported<F: Unsupported>() -> F {
    F::FUNCTION
}

macro_rules! for_each_arity {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<R: Code, $first, $($rest),*> Unsupported for Option<unsafe extern "C" fn($first, $($rest),*) -> R> {
            const FUNCTION: Self = {
                extern "C" fn refuse<R: Code, $first, $($rest),*>(_: $first, $(_: $rest),*) -> R {
                    call(|| Err(Errno(FI_ENOSYS)))
                }
                Some(refuse)
            };
        }
        for_each_arity!($($rest)*);
    };
}

for_each_arity!(A B C D E F G H I J K L M N O P);

/// A table of calls, with its size: the ones that we have, and after `unsupported:` the others.
/// Calls that newer headers add are null, which libfabric checks for.
macro_rules! table {
    ($type:ident { $($field:ident: $function:expr),* $(,)? } $(unsupported: $($missing:ident)*)?) => {
        const {
            // SAFETY: a table holds only a size and pointers that may be null.
            let mut table: $type = unsafe { std::mem::zeroed() };
            table.size = size_of::<$type>();
            $(table.$field = Some($function);)*
            $($(table.$missing = $crate::ffi::unsupported::unsupported();)*)?
            table
        }
    };
}

pub(super) use table;

pub static COLLECTIVE: fi_ops_collective = table!(fi_ops_collective {}
    unsupported: barrier broadcast alltoall allreduce allgather reduce_scatter reduce scatter
        gather msg barrier2);

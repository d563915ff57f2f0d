//! The list of links, and the enums that are made from it.
//!
//! A link is a module with a `Destination`, a `Transmitter` that implements `Transmit` and a
//! `Receiver` that implements `Receive`, and a line at the end of this file.

use std::fmt;

macro_rules! links {
    ($($(#[doc = $doc:literal])* $Link:ident: $module:ident $(if $built:meta)?,)*) => {
        /// The kind of link that carries a peer's messages.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum LinkKind {
            /// Rings in shared memory.
            Shm,
            $($(#[doc = $doc])* $Link,)*
        }

        impl LinkKind {
            pub(crate) const ALL: [Self; [Self::Shm, $(Self::$Link),*].len()] =
                [Self::Shm, $(Self::$Link),*];
        }

        impl fmt::Display for LinkKind {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    Self::Shm => "shm",
                    $(Self::$Link => stringify!($module),)*
                })
            }
        }

        ports!($($Link: $module $(if $built)?,)* Sim: sim,);
    };
}

/// The enums have a plain tag, which is quicker to test than one hidden in a field's spare values.
macro_rules! ports {
    ($($Link:ident: $module:ident $(if $built:meta)?,)*) => {
        /// Another port, resolved off the polling core into all that a send needs.
        #[derive(Clone)]
        #[repr(u8)]
        pub enum Destination {
            $($(#[cfg($built)])? $Link(super::$module::Destination),)*
        }

        #[repr(u8)]
        #[allow(clippy::large_enum_variant, reason = "a box would cost each send a load")]
        pub enum Transmitter {
            $($(#[cfg($built)])? $Link(super::$module::Transmitter),)*
        }

        #[repr(u8)]
        #[allow(clippy::large_enum_variant, reason = "a box would cost each poll a load")]
        pub enum Receiver {
            $($(#[cfg($built)])? $Link(super::$module::Receiver),)*
        }

        /// A `match` on one half of a port, or on a transmitter and a destination, with the same
        /// call in every arm.
        macro_rules! dispatch {
            ($half:ident, |$link:ident| $call:expr) => {
                match $half {
                    $($(#[cfg($built)])? Self::$Link($link) => $call,)*
                }
            };
            ($half:ident, $to:ident, |$link:ident| $call:expr) => {
                match ($half, $to) {
                    $($(#[cfg($built)])? (Self::$Link($link), Destination::$Link($to)) => $call,)*
                    _ => unreachable!("a destination was resolved for another kind of port"),
                }
            };
        }
    };
}

links! {
    /// UDP over IPv4 or IPv6.
    Udp: udp,
    /// Unreliable datagram queue pairs on InfiniBand or RoCE.
    Verbs: verbs if feature = "verbs",
}

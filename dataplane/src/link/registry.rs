//! The list of links, and the enums that are made from it.
//!
//! A link is a module with a `Destination`, a `Transmitter` that implements `Transmit` and a
//! `Receiver` that implements `Receive`, and a line at the end of this file. One that sends to another link's
//! destinations says so there, and has none of its own.

use std::fmt;

macro_rules! links {
    (
        $($(#[doc = $doc:literal])* $Link:ident: $module:ident $(if $built:meta)?,)*;
        $($(#[doc = $other_doc:literal])* $Other:ident: $other:ident to $Known:ident,)*
    ) => {
        /// The kind of link that carries a peer's messages.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum LinkKind {
            /// Rings in shared memory.
            Shm,
            $($(#[doc = $doc])* $Link,)*
            $($(#[doc = $other_doc])* $Other,)*
        }

        impl LinkKind {
            pub(crate) const ALL: [Self; [Self::Shm, $(Self::$Link,)* $(Self::$Other),*].len()] =
                [Self::Shm, $(Self::$Link,)* $(Self::$Other),*];
        }

        impl fmt::Display for LinkKind {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.pad(match self {
                    Self::Shm => "shm",
                    $(Self::$Link => stringify!($module),)*
                    $(Self::$Other => stringify!($other),)*
                })
            }
        }

        /// Another port, resolved off the polling core into all that a send needs.
        #[derive(Clone)]
        #[repr(u8)]
        pub enum Destination {
            $($(#[cfg($built)])? $Link(super::$module::Destination),)*
            Sim(super::sim::Destination),
        }

        ports!($($Link: $module to $Link $(if $built)?,)* Sim: sim to Sim, $($Other: $other to $Known,)*);
    };
}

/// The enums have a plain tag, which is quicker to test than one hidden in a field's spare values.
macro_rules! ports {
    ($($Link:ident: $module:ident to $Known:ident $(if $built:meta)?,)*) => {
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
                    $($(#[cfg($built)])? (Self::$Link($link), Destination::$Known($to)) => $call,)*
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
    Verbs: verbs if feature = "verbs",;
    /// UDP's datagrams through AF_XDP, past the kernel's network stack.
    Xdp: xdp to Udp,
}

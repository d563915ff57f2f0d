//! The port that a node listens on, which also carries its callers' data, so that no other need be open.
//!
//! Each worker has a socket of its own on it. The kernel hands it the datagrams whose connection id has
//! its number, and the control socket all else.

use std::io;
use std::mem::MaybeUninit;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_RSH};
use nix::sys::socket::{setsockopt, sockopt};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use socket2::{Domain, SockRef, Socket, Type};
use spinwire_dataplane::link::udp;
use spinwire_dataplane::wire::{Header, VERSION};

use crate::fork::ClosedOnFork;
use crate::protocol::message::ConnectionId;
use crate::sync::lock;

pub struct SharedPort {
    pub address: SocketAddr,
    /// In the kernel's order, after the control socket. It would renumber them if one were closed, so that
    /// of a worker that has gone waits for the next.
    sockets: Mutex<Vec<(ClosedOnFork, Arc<UdpSocket>)>>,
    /// An epoll set of their ICMP errors, if those matter. The kernel hands each to any one socket of the port.
    errors: Option<OwnedFd>,
}

impl SharedPort {
    /// `control` was bound without `SO_REUSEPORT`, so a second listener is refused as usual.
    pub fn new(control: &UdpSocket, hears_icmp: bool) -> io::Result<Self> {
        let errors = hears_icmp.then(|| epoll::create(CreateFlags::CLOEXEC)).transpose()?;
        let this = Self { address: control.local_addr()?, sockets: Mutex::default(), errors };
        SockRef::from(control).set_reuse_port(true)?;
        // The program needs a group, and a group needs a second socket.
        this.take()?;
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let steering = std::mem::offset_of!(Header, connection) + ConnectionId::STEERING_BYTE;
        let mut steps = [
            step(BPF_LD | BPF_B | BPF_ABS, 0, 0),
            step(BPF_ALU | BPF_RSH, 0, 4),
            step(BPF_JMP | BPF_JEQ, 2, VERSION.into()),
            step(BPF_LD | BPF_B | BPF_ABS, 0, steering as u32),
            step(BPF_RET | BPF_A, 0, 0),
            step(BPF_RET, 0, 0),
        ];
        attach(control, &mut steps)?;
        Ok(this)
    }

    /// A socket and its number, unless all 255 are taken. It is free again once it is dropped.
    pub fn take(&self) -> io::Result<Option<(u8, Arc<UdpSocket>)>> {
        let mut sockets = lock(&self.sockets);
        let free =
            sockets.iter().position(|it| Arc::strong_count(&it.1) == 1).unwrap_or(sockets.len());
        let Ok(number) = u8::try_from(free + 1) else { return Ok(None) };
        if free == sockets.len() {
            let socket = Socket::new(Domain::for_address(self.address), Type::DGRAM, None)?;
            if self.address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.set_reuse_port(true)?;
            if let Some(errors) = &self.errors {
                udp::keep_errors(&socket)?;
                epoll::add(errors, &socket, EventData::new_u64(free as u64), EventFlags::ERR)?;
            }
            socket.bind(&self.address.into())?;
            sockets
                .push((ClosedOnFork::new([socket.as_fd()].into_iter()), Arc::new(socket.into())));
        }
        Ok(Some((number, sockets[free].1.clone())))
    }

    /// Readable while a worker's socket has an error.
    pub fn errors(&self) -> Option<BorrowedFd<'_>> {
        self.errors.as_ref().map(AsFd::as_fd)
    }

    /// Has `read` take the next error of such a socket.
    pub fn take_error<T>(&self, read: impl FnOnce(&UdpSocket) -> Option<T>) -> Option<T> {
        let mut space = [MaybeUninit::uninit()];
        let (ready, _) =
            epoll::wait(self.errors()?, &mut space, Some(&Timespec::default())).ok()?;
        let (_, socket) = &lock(&self.sockets)[ready.first()?.data.u64() as usize];
        let error = read(socket);
        // Or one that its queue had no room for would keep the set readable.
        _ = socket.take_error();
        error
    }
}

/// The program's padding is zeroed, or valgrind would report it in every program that listens.
#[allow(unsafe_code)]
fn attach(socket: &UdpSocket, steps: &mut [libc::sock_filter]) -> io::Result<()> {
    let mut program = MaybeUninit::<libc::sock_fprog>::uninit();
    // SAFETY: zeros are a valid length and a valid raw pointer. In place, since a move drops padding.
    let program = unsafe {
        program.as_mut_ptr().write_bytes(0, 1);
        program.assume_init_mut()
    };
    (program.len, program.filter) = (steps.len() as u16, steps.as_mut_ptr());
    Ok(setsockopt(socket, sockopt::AttachReusePortCbpf, program)?)
}

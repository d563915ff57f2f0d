//! The XDP program: it redirects a datagram that one of its queue's claims names, and passes all else.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use spinwire_dataplane::link::xdp::frame::*;
use spinwire_dataplane::wire::{Header, VERSION};
use zerocopy::{FromZeros, Immutable, IntoBytes};

use crate::address::to_ipv6;
use crate::protocol::message::ConnectionId;

/// It changes with the layout of the maps, as other processes use them.
pub const NAME: &[u8; 16] = b"spinwire_1\0\0\0\0\0\0";
/// Ports on one queue. The socket of a queue's port has the index `queue * PORTS + port`.
pub const PORTS: usize = 8;

/// The datagrams of one port, in the network's byte order. One of zeros names none.
#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub struct Claim {
    ip: [u8; 16],
    port: [u8; 2],
    vlan: [u8; 2],
    /// If it is not zero, only the packets that a shared port steers to this socket.
    steering: u8,
    unused: [u8; 3],
}

impl Claim {
    pub fn new(to: SocketAddr, vlan: Option<u16>, steering: u8) -> Self {
        let (ip, port, vlan) =
            (to_ipv6(to.ip()).octets(), to.port().to_be_bytes(), vlan.unwrap_or(0).to_be_bytes());
        Self { ip, port, vlan, steering, unused: [0; 3] }
    }
}

/// A queue's entry in the first map.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub struct Claims {
    /// The longest UDP packet that fits a frame.
    pub longest: u64,
    /// Unless it is zero, each frame gets the monotonic time in its first 8 bytes.
    pub timestamps: u64,
    pub ports: [Claim; PORTS],
}

#[derive(Clone, Copy)]
enum Operand {
    Register(u8),
    Number(i32),
}
use Operand::{Number, Register};

/// From `linux/bpf.h` and `linux/bpf_common.h`.
const ADD: u8 = 0x00;
const OR: u8 = 0x40;
const AND: u8 = 0x50;
const LEFT: u8 = 0x60;
const RIGHT: u8 = 0x70;
const MOVE: u8 = 0xb0;
const ALWAYS: u8 = 0x00;
const IF_EQUAL: u8 = 0x10;
const IF_ABOVE: u8 = 0x20;
const IF_UNEQUAL: u8 = 0x50;
const LOOK_UP: i32 = 1;
const GET_TIME: i32 = 5;
const REDIRECT: i32 = 51;
const XDP_PASS: i32 = 2;
const XDP_REDIRECT: i32 = 4;

/// A jump that is yet to be given its target.
#[must_use]
struct Jump(usize);

#[derive(Default)]
struct Code(Vec<[u8; 8]>);

impl Code {
    fn add(&mut self, code: u8, to: u8, offset: usize, operand: Operand) {
        let (from, number) = match operand {
            Register(from) => (from, 0),
            Number(number) => (0, number),
        };
        self.raw(code, [to, from], offset as i16, number);
    }

    fn raw(&mut self, code: u8, [to, from]: [u8; 2], offset: i16, number: i32) {
        let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), number.to_le_bytes());
        self.0.push([code, from << 4 | to, a, b, c, d, e, f]);
    }

    fn source(operand: Operand) -> u8 {
        if matches!(operand, Register(_)) { 8 } else { 0 }
    }

    fn compute(&mut self, to: u8, how: u8, operand: Operand) {
        self.add(0x07 | how | Self::source(operand), to, 0, operand);
    }

    fn load(&mut self, to: u8, size: usize, from: u8, offset: usize) {
        self.add(
            0x61 | [0x10, 0x08, 0x00, 0x18][size.ilog2() as usize],
            to,
            offset,
            Register(from),
        );
    }

    fn load_map(&mut self, to: u8, map: &OwnedFd) {
        self.raw(0x18, [to, 1], 0, map.as_raw_fd());
        self.raw(0, [0, 0], 0, 0);
    }

    fn jump(&mut self, when: u8, register: u8, operand: Operand) -> Jump {
        self.add(0x05 | when | Self::source(operand), register, 0, operand);
        Jump(self.0.len() - 1)
    }

    /// Jumps unless the `size` bytes at `offset` from a register are `expected`. It uses register 1.
    fn unless(&mut self, (size, from, offset): (usize, u8, usize), expected: Operand) -> Jump {
        self.load(1, size, from, offset);
        self.jump(IF_UNEQUAL, 1, expected)
    }

    /// Jumps unless the packet has `len` bytes from its present header on.
    fn unless_it_has(&mut self, len: usize) -> Jump {
        self.compute(1, MOVE, Register(HEADER));
        self.compute(1, ADD, Number(len as i32));
        self.jump(IF_ABOVE, 1, Register(END))
    }

    fn land(&mut self, jumps: impl IntoIterator<Item = Jump>) {
        for Jump(from) in jumps {
            let distance = (self.0.len() - from - 1) as i16;
            self.0[from][2..4].copy_from_slice(&distance.to_le_bytes());
        }
    }

    fn call(&mut self, function: i32) {
        self.raw(0x85, [0, 0], 0, function);
    }

    fn exit(&mut self) {
        self.raw(0x95, [0, 0], 0, 0);
    }
}

/// The registers.
const HEADER: u8 = 2;
const END: u8 = 3;
const IP: [u8; 2] = [4, 5];
const SUM: u8 = 6;
const QUEUE: u8 = 7;
const CLAIMS: u8 = 8;
const TAG: u8 = 9;
const STACK: u8 = 10;
/// Where on the stack the context is kept.
const CONTEXT: i16 = -16;

fn pair(bytes: [u8; 2]) -> Operand {
    Number(u16::from_le_bytes(bytes).into())
}

/// In generic mode the program sees bursts that are yet to be cut into datagrams, and must leave those to the socket.
pub fn assemble(claims: &OwnedFd, sockets: &OwnedFd, is_generic: bool) -> Vec<u64> {
    let mut code = Code::default();
    code.compute(6, MOVE, Register(1));
    code.raw(0x7b, [STACK, 1], CONTEXT, 0);
    code.load(QUEUE, 4, 6, 16);
    code.raw(0x63, [STACK, QUEUE], -4, 0);
    code.load_map(1, claims);
    code.compute(2, MOVE, Register(STACK));
    code.compute(2, ADD, Number(-4));
    code.call(LOOK_UP);
    let mut pass = vec![code.jump(IF_EQUAL, 0, Number(0))];
    code.compute(CLAIMS, MOVE, Register(0));
    code.load(HEADER, 4, 6, 0);
    code.load(END, 4, 6, 4);
    find_udp(&mut code, &mut pass);
    code.load(0, 2, HEADER, 4);
    if is_generic {
        pass.push(if_checksum_is_unfinished(&mut code));
    }
    // To the host's byte order.
    code.raw(0xdc, [0, 0], 0, 16);
    code.load(1, 8, CLAIMS, std::mem::offset_of!(Claims, longest));
    pass.push(code.jump(IF_ABOVE, 0, Register(1)));
    code.compute(QUEUE, LEFT, Number(PORTS.ilog2() as i32));
    let matches = Vec::from_iter((0..PORTS).flat_map(|port| if_claimed(&mut code, port)));
    code.land(pass);
    code.compute(0, MOVE, Number(XDP_PASS));
    code.exit();
    code.land(matches);
    code.load_map(1, sockets);
    code.compute(2, MOVE, Register(QUEUE));
    // Also what happens once the socket is gone.
    code.compute(3, MOVE, Number(XDP_PASS));
    code.call(REDIRECT);
    stamp(&mut code);
    code.exit();
    code.0.into_iter().map(u64::from_le_bytes).collect()
}

/// Writes the time over the Ethernet addresses, if the queue wants that and the verdict in register 0 is to
/// redirect. Nothing reads those, and not every driver and kernel offers metadata.
fn stamp(code: &mut Code) {
    code.load(1, 8, CLAIMS, std::mem::offset_of!(Claims, timestamps));
    let unwanted = code.jump(IF_EQUAL, 1, Number(0));
    let passed = code.jump(IF_UNEQUAL, 0, Number(XDP_REDIRECT));
    code.call(GET_TIME);
    code.raw(0x79, [1, STACK], CONTEXT, 0);
    code.load(HEADER, 4, 1, 0);
    code.load(END, 4, 1, 4);
    let too_short = code.unless_it_has(8);
    code.raw(0x7b, [HEADER, 0], 0, 0);
    code.land([too_short]);
    code.compute(0, MOVE, Number(XDP_REDIRECT));
    code.land([unwanted, passed]);
}

const STEERING_BYTE: usize = std::mem::offset_of!(Header, connection) + ConnectionId::STEERING_BYTE;

/// Leaves the header at UDP's, with the VLAN's tag, the destination as IPv6, and the sum of both addresses.
fn find_udp(code: &mut Code, pass: &mut Vec<Jump>) {
    let sum_addresses = |code: &mut Code, addresses: std::ops::Range<usize>| {
        code.compute(SUM, MOVE, Number(0));
        for word in addresses.step_by(4) {
            code.load(1, 4, HEADER, ETHERNET + word);
            code.compute(SUM, ADD, Register(1));
        }
    };
    let least = UDP + STEERING_BYTE + 1;
    code.compute(TAG, MOVE, Number(0));
    pass.push(code.unless_it_has(ETHERNET + VLAN));
    let untagged = code.unless((2, HEADER, ETHERNET - 2), pair(VLAN_TYPE));
    code.load(TAG, 2, HEADER, ETHERNET);
    code.compute(TAG, AND, pair([0x0f, 0xff]));
    code.compute(HEADER, ADD, Number(VLAN as i32));
    code.land([untagged]);

    pass.push(code.unless_it_has(ETHERNET + IPV4 + least));
    let not_ipv4 = code.unless((2, HEADER, ETHERNET - 2), pair(IPV4_TYPE));
    pass.push(code.unless((1, HEADER, ETHERNET), Number(PLAIN_IPV4.into())));
    pass.push(code.unless((1, HEADER, ETHERNET + 9), Number(UDP_PROTOCOL.into())));
    // A fragment has an offset, or says that more follow.
    code.load(1, 2, HEADER, ETHERNET + 6);
    code.compute(1, AND, pair([0x3f, 0xff]));
    pass.push(code.jump(IF_UNEQUAL, 1, Number(0)));
    sum_addresses(code, 12..IPV4);
    code.compute(IP[0], MOVE, Number(0));
    code.load(IP[1], 4, HEADER, ETHERNET + 16);
    for (how, number) in [(LEFT, 16), (OR, 0xffff), (LEFT, 16)] {
        code.compute(IP[1], how, Number(number));
    }
    code.compute(HEADER, ADD, Number((ETHERNET + IPV4) as i32));
    let found = code.jump(ALWAYS, 0, Number(0));

    code.land([not_ipv4]);
    pass.push(code.unless_it_has(ETHERNET + IPV6 + least));
    pass.push(code.unless((2, HEADER, ETHERNET - 2), pair(IPV6_TYPE)));
    pass.push(code.unless((1, HEADER, ETHERNET + 6), Number(UDP_PROTOCOL.into())));
    sum_addresses(code, 8..IPV6);
    code.load(IP[0], 8, HEADER, ETHERNET + 24);
    code.load(IP[1], 8, HEADER, ETHERNET + 32);
    code.compute(HEADER, ADD, Number((ETHERNET + IPV6) as i32));
    code.land([found]);
}

/// A packet that has been on no wire has only the sum of its addresses, protocol and length there, which
/// is all that shows that it may be a burst. The length is in register 0.
fn if_checksum_is_unfinished(code: &mut Code) -> Jump {
    code.compute(SUM, ADD, Register(0));
    code.compute(SUM, ADD, pair([0, UDP_PROTOCOL]));
    for _ in 0..3 {
        code.compute(1, MOVE, Register(SUM));
        code.compute(1, RIGHT, Number(16));
        code.compute(SUM, AND, Number(0xffff));
        code.compute(SUM, ADD, Register(1));
    }
    code.load(1, 2, HEADER, 6);
    code.jump(IF_EQUAL, 1, Register(SUM))
}

/// Gives the jumps that are taken if the port's claim names the packet, and otherwise moves the index on.
fn if_claimed(code: &mut Code, port: usize) -> [Jump; 2] {
    use std::mem::offset_of;
    let claim = offset_of!(Claims, ports) + port * size_of::<Claim>();
    code.load(0, 2, HEADER, 2);
    let mut other = vec![code.unless((2, CLAIMS, claim + offset_of!(Claim, port)), Register(0))];
    other.extend([0, 1].map(|half| code.unless((8, CLAIMS, claim + 8 * half), Register(IP[half]))));
    // An adapter may have taken the tag off.
    let untagged = code.jump(IF_EQUAL, TAG, Number(0));
    other.push(code.unless((2, CLAIMS, claim + offset_of!(Claim, vlan)), Register(TAG)));
    code.land([untagged]);
    code.load(0, 1, CLAIMS, claim + offset_of!(Claim, steering));
    let whole_port = code.jump(IF_EQUAL, 0, Number(0));
    other.push(code.unless((1, HEADER, UDP + STEERING_BYTE), Register(0)));
    code.load(1, 1, HEADER, UDP);
    code.compute(1, RIGHT, Number(4));
    let steered = code.jump(IF_EQUAL, 1, Number(VERSION.into()));
    code.land(other);
    code.compute(QUEUE, ADD, Number(1));
    [whole_port, steered]
}

#![no_main]

use spinwire_dataplane::link::xdp::frame;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let found = frame::datagram(&mut bytes.to_vec()).map(|datagram| datagram.to_vec());
    let other = etherparse::LaxSlicedPacket::from_ethernet(bytes).ok().and_then(|packet| packet.transport);
    // Where both find one, another parser's datagram is ours, or ends sooner since it heeds IP's length too.
    if let (Some(found), Some(etherparse::TransportSlice::Udp(theirs))) = (found, other) {
        assert!(found.starts_with(theirs.payload()));
    }
});

//! What the verbs link does when an adapter or its port fails or changes, under
//! `tests/lab/with-soft-mlx5`.

#[allow(dead_code, reason = "each test target uses a part")]
mod end;
#[path = "../../tests/support/soft_mlx5.rs"]
mod soft_mlx5;

use std::sync::Arc;

use end::{End, datagram, wait_until};
use soft_mlx5::Card;
use spinwire_dataplane::base::Counters;
use spinwire_dataplane::link::Destination;
use spinwire_dataplane::link::verbs::{self, Adapter, Handle, Options, Path};

/// A worker's port on a device of its own.
struct Host {
    end: End,
    handle: Handle,
    adapter: Arc<Adapter>,
    card: Card,
}

impl Host {
    fn new(keys: &str, options: &Options) -> Self {
        let card = Card::add(keys);
        let ports = verbs::survey().unwrap();
        let port = ports.iter().find(|port| port.device == card.name).unwrap();
        let adapter = Adapter::open(port, options).unwrap();
        let (pool, counters) = (end::pool(), Counters::default());
        let (port, handle) = adapter.open_port(&pool, counters.clone()).unwrap();
        Self { end: End { port, pool, counters }, handle, adapter, card }
    }

    fn to(&self, other: &Self, path: Path) -> Destination {
        Destination::Verbs(self.adapter.resolve(&other.handle.endpoint(), path).unwrap())
    }
}

#[test]
#[ignore = "needs the software adapter"]
fn the_entry_has_the_address_of_the_other_port_on_each_kind_of_network() {
    let path = Path { service_level: 5, traffic_class: 106, ..Path::default() };
    for (near, far, fields) in [
        ("lid=1000 pkeys=0,0x8012", "lid=1004 pkeys=0x12", "slid 1000 dlid 1004 pkey 0x8012"),
        ("needs_grh=1", "gids=fe80::77", "dgid fe80::77 sgid_index 0 class 106"),
        (
            "link=roce gids=,,192.0.2.1/v1,192.0.2.1",
            "link=roce gids=192.0.2.2",
            "sgid_index 3 dgid ::ffff:192.0.2.2 class 106 hops 64 mac 02:00:c0:00:02:02",
        ),
    ] {
        let [mut near, mut far] = [near, far].map(|keys| Host::new(keys, &Options::default()));
        near.end.send(&near.to(&far, path), &datagram(1, 300));
        assert_eq!(far.end.collect(1), [datagram(1, 300)]);
        let traced = || near.card.trace().pop().filter(|it| it["payload"] == "300");
        wait_until("it is traced", || traced().is_some());
        let sent = traced().unwrap();
        for (name, value) in &soft_mlx5::parse_trace(&format!("sl 5 {fields}\n"))[0] {
            assert_eq!(&sent[name], value, "{name}");
        }
    }
}

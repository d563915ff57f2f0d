//! Two hosts on two cables.

use std::fs;
use std::io::Write;

use spinwire::{Cause, Event, Node, Peer, Settings};

use crate::host::{CONTROL_PORT, Host};
use crate::process::KEY;
use crate::support::{PATIENCE, TIMEOUT, command, until, with};
use crate::talker::{Talker, bytes, says};

const DEVICES: [&str; 2] = ["eth0", "eth1"];
const LISTENER: &str = "10.9.0.2:7100";

#[derive(Clone, Copy)]
enum Cut {
    /// The interface is taken down at this host.
    Down(usize),
    /// Both hosts drop what arrives on it, and nothing says so.
    Silent,
}

struct Hosts([Host; 2]);

impl Hosts {
    fn new() -> Self {
        let hosts = Host::pair();
        hosts[0].cable(&hosts[1], "eth1", ["10.9.1.1/24", "10.9.1.2/24"]);
        Self(hosts)
    }

    fn start(&self, values: &[(&str, &str)]) -> [Talker; 2] {
        let values = [&[("device", "eth0,eth1"), ("peer_timeout", "1m")], values].concat();
        self.0.each_ref().map(|host| host.start(&values))
    }

    fn set(&self, rail: usize, cut: Cut, is_up: bool) {
        let device = DEVICES[rail];
        match cut {
            Cut::Down(end) => {
                let state = if is_up { "up" } else { "down" };
                self.0[end].run(&format!("ip link set {device} {state}"));
            }
            Cut::Silent => {
                let rule = if is_up { String::new() } else { format!("iifname {device} drop") };
                self.0.iter().for_each(|host| host.filter(&rule));
            }
        }
    }

    /// The bytes that the second host receives on each rail during `work`.
    fn carried(&self, work: impl FnOnce()) -> [usize; 2] {
        let read = || {
            let table =
                self.0[1].enter(|| fs::read_to_string("/proc/thread-self/net/dev").unwrap());
            DEVICES.map(|device| {
                let (_, row) = table.split_once(&format!("{device}:")).unwrap();
                row.split_whitespace().next().unwrap().parse::<usize>().unwrap()
            })
        };
        let before = read();
        work();
        let after = read();
        [0, 1].map(|rail| after[rail] - before[rail])
    }

    /// Sends large messages until one has gone in good part over each rail.
    fn see_striping(&self, near: &mut Talker, far: &mut Talker, to_far: Peer) {
        const LARGE: usize = 2 << 20;
        // On a busy machine a late answer takes a rail out of use for a moment.
        let is_striped = (0..20).any(|number| {
            let shares = self.carried(|| {
                near.post_send(to_far, 1, bytes(number, LARGE).to_vec()).unwrap();
                let receive = far.post_receive(1, vec![0; LARGE]).unwrap();
                until(|| {
                    near.turn();
                    far.turn();
                    let done = far.completion_of(receive);
                    done.inspect(|done| assert!(done.data() == bytes(number, LARGE))).is_some()
                });
            });
            shares.iter().all(|share| (LARGE / 4..LARGE * 3 / 4).contains(share))
        });
        assert!(is_striped);
    }
}

/// Keeps up a conversation until both ends have `rail`, and no other, in the given state.
fn converse_until(near: &mut Talker, far: &mut Talker, rail: usize, is_up: bool) {
    let begun = std::time::Instant::now();
    loop {
        let (to_far, to_near) = near.converse(far, 11);
        let states = |talker: &mut Talker, peer| {
            Vec::from_iter(talker.rails(peer).iter().map(|rail| rail.is_up))
        };
        let wanted = [0, 1].map(|index| index != rail || is_up);
        if states(near, to_far) == wanted && states(far, to_near) == wanted {
            return;
        }
        assert!(begun.elapsed() < PATIENCE, "{:?} and {:?}", near.events, far.events);
        std::thread::sleep(TIMEOUT / 200);
    }
}

fn rail_news(talker: &Talker) -> Vec<(usize, bool)> {
    let news = |event: &Event| match *event {
        Event::RailDown { rail, .. } => Some((rail, false)),
        Event::RailUp { rail, .. } => Some((rail, true)),
        _ => None,
    };
    talker.events.iter().filter_map(news).collect()
}

#[test]
#[ignore = "needs root"]
fn large_messages_are_striped_and_small_ones_take_the_first_rail() {
    let hosts = Hosts::new();
    let [mut near, mut far] = hosts.start(&[]);
    let (to_far, _) = near.converse(&mut far, 0);
    let devices = near.rails(to_far).into_iter().map(|rail| rail.device.unwrap());
    assert_eq!(Vec::from_iter(devices), DEVICES);
    hosts.see_striping(&mut near, &mut far, to_far);

    let mut send_small = |number| {
        near.send_tagged(to_far, 2, bytes(number, 1000)).unwrap();
        let receive = far.post_receive(2, vec![0; 1000]).unwrap();
        until(|| {
            near.poll();
            far.poll();
            far.completion_of(receive).is_some()
        });
    };
    // As with striping, a late answer moves a few.
    let mut rounds = (0..20).map(|_| hosts.carried(|| (0..100).for_each(&mut send_small)));
    assert!(rounds.any(|[first, second]| first > 100_000 && second < first / 10));
}

#[test]
#[ignore = "needs root"]
fn a_cut_rails_traffic_moves_and_returns_and_both_ends_are_told() {
    for (rail, cut) in [(0, Cut::Down(0)), (1, Cut::Down(1)), (0, Cut::Silent), (1, Cut::Silent)] {
        let hosts = Hosts::new();
        let [mut near, mut far] = hosts.start(&[]);
        let (to_far, to_near) = near.converse(&mut far, 22);
        // Cut while messages of every size are on their way.
        near.offer(to_far, 66);
        far.offer(to_near, 66);
        hosts.set(rail, cut, false);
        converse_until(&mut near, &mut far, rail, false);
        assert_eq!([near.count("rails_down"), far.count("rails_down")], [1, 1]);
        near.has_one_notice(&[DEVICES[rail], "is down"]);

        hosts.set(rail, cut, true);
        converse_until(&mut near, &mut far, rail, true);
        hosts.see_striping(&mut near, &mut far, to_far);
        for talker in [&mut near, &mut far] {
            assert_eq!(rail_news(talker), [(rail, false), (rail, true)]);
            assert_eq!(talker.count("rails_down"), 0);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_rail_that_is_down_from_the_start_is_taken_up_later() {
    for (rail, cut) in [(0, Cut::Down(0)), (1, Cut::Down(1)), (0, Cut::Silent)] {
        let hosts = Hosts::new();
        hosts.set(rail, cut, false);
        let [mut near, mut far] = hosts.start(&[]);
        converse_until(&mut near, &mut far, rail, false);
        hosts.set(rail, cut, true);
        converse_until(&mut near, &mut far, rail, true);
        let (to_far, _) = near.converse(&mut far, 0);
        hosts.see_striping(&mut near, &mut far, to_far);
    }
}

/// Both ends stay idle for twice the timeout, and neither gives the other up.
fn stay_idle(near: &mut Talker, far: &mut Talker, (to_far, to_near): (Peer, Peer)) {
    near.set_peer_timeout(to_far, TIMEOUT).unwrap();
    far.set_peer_timeout(to_near, TIMEOUT).unwrap();
    // The other end is left to rescue.
    near.turn_for(2 * TIMEOUT);
    far.turn();
    assert_eq!([near.failures(to_far), far.failures(to_near)], [[], []]);
}

#[test]
#[ignore = "needs root"]
fn an_idle_connection_outlives_the_rail_that_was_dialled_and_closes_in_good_order() {
    let hosts = Hosts::new();
    let settings = with(Settings::default().key(KEY), &[("link", "udp"), ("device", "eth0,eth1")]);
    let mut far =
        hosts.0[1].enter(|| Talker::on(Node::listen(settings.clone(), LISTENER).unwrap()));
    let mut near = hosts.0[0].enter(|| Talker::start(&settings));
    let to_far = near.dial(LISTENER).unwrap();
    let Ok(Event::Up { peer: to_near, .. }) = far.wait_event(PATIENCE) else { panic!() };

    hosts.set(0, Cut::Silent, false);
    stay_idle(&mut near, &mut far, (to_far, to_near));
    near.until(|near| rail_news(near) == [(0, false)]);
    near.close(to_far, PATIENCE).unwrap();
    assert_eq!(far.down(to_near).cause(), Cause::Closed);
}

#[test]
#[ignore = "needs root"]
fn any_rail_shows_that_a_peer_lives_when_no_heartbeat_passes() {
    let hosts = Hosts::new();
    let [mut near, mut far] = hosts.start(&[]);
    let peers = near.converse(&mut far, 11);
    let rules = format!("iifname eth0 drop; udp dport {CONTROL_PORT} drop");
    hosts.0.iter().for_each(|host| host.filter(&rules));
    stay_idle(&mut near, &mut far, peers);

    hosts.0[0].run("ip link set eth1 down");
    assert_eq!(near.down(peers.0).cause(), Cause::Dead);
    assert_eq!(near.count("rails_down"), 0);
}

#[test]
#[ignore = "needs root"]
fn a_mirrored_message_needs_no_repair_when_one_copy_is_lost() {
    for device in DEVICES {
        let hosts = Hosts::new();
        let [mut near, mut far] = hosts.start(&[("mirror", "true")]);
        let (to_far, _) = near.converse(&mut far, 110);
        far.until(|it| it.count("dropped_duplicate") > 50);
        hosts.0[1].filter(&format!("iifname {device} drop"));
        let mirrored = near.count("packets_mirrored");
        near.send(to_far, 1, b"once").unwrap();
        let mut repaired = Vec::new();
        until(|| {
            far.poll_with(|_, message| repaired.push(message.was_resent()));
            !repaired.is_empty()
        });
        assert_eq!((repaired, near.count("packets_mirrored")), (vec![false], mirrored + 1));
    }
}

#[test]
#[ignore = "needs root"]
fn a_mirror_with_one_rail_gets_a_notice() {
    let hosts = Host::pair();
    let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[("mirror", "true")]));
    near.converse(&mut far, 11);
    near.has_one_notice(&["mirror", "one rail"]);
}

#[test]
#[ignore = "needs root"]
fn pipe_streams_over_every_rail_and_says_when_one_is_down_or_back() {
    const PART: usize = 4 << 20;
    let hosts = Hosts::new();
    let start = |end: usize, role: &str| {
        let words =
            format!("pipe {role} {LISTENER} --device eth0 --device eth1 --peer-timeout 60s");
        hosts.0[end].enter(|| command::start(command::spinwire(&words).env_remove("SPINWIRE_BIND")))
    };
    let (listener, mut connector) = (start(1, "--listen"), start(0, "--connect"));
    let listener = std::thread::spawn(|| listener.end());
    let mut input = connector.child.stdin.take().unwrap();
    let mut parts = 0;
    let mut write = || {
        input.write_all(bytes(parts, PART)).unwrap();
        parts += 1;
    };

    // As in `see_striping`, a late answer takes a rail out of use for a moment.
    assert!((0..20).any(|_| hosts.carried(&mut write).iter().all(|&share| share > PART / 8)));
    hosts.set(0, Cut::Down(1), false);
    write();
    says(connector.next_error_line(), &["rail 0 on eth0 is down"]);
    hosts.set(0, Cut::Down(1), true);
    write();
    says(connector.next_error_line(), &["rail 0 on eth0 is back"]);
    drop(input);

    connector.end().bytes();
    let output = listener.join().unwrap().bytes();
    assert!(output.chunks(PART).eq((0..parts).map(|part| bytes(part, PART))));
}

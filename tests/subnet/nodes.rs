//! Whole nodes on the subnet, on the software adapter, whose trace shows the path in each entry.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;

use itertools::Itertools;
use spinwire::{Address, Node, Peer, Settings, Worker};

use crate::process::{Process, Stage};
use crate::soft_mlx5::{Card, parse_trace};
use crate::subnet::{Host, Subnet, TORUS, eventually, recorded_levels, table_of};
use crate::support::command::{program, run};
use crate::support::{self, PATIENCE, with};

/// The simulator's name for a host's own adapter.
const OWN: &str = "ibsim0";
/// As a work queue entry has it: libmlx5 rounds it up to 120 Gbit/s.
const RATE_100_GBITS: u16 = 15;

pub fn settings() -> Settings {
    let small = [("send_buffers", "1024"), ("receive_depth", "64"), ("huge_pages", "false")];
    with(support::settings("verbs").peer_timeout(PATIENCE).stat(false), &small)
}

pub struct Lab {
    pub subnet: Subnet,
    /// Each host's own adapter.
    pub cards: Vec<Card>,
    /// How much of the adapters' trace has been taken.
    taken: Cell<usize>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sent {
    pub from: u16,
    pub to: u16,
    pub level: u16,
    pub rate: u16,
    pub is_global: bool,
}

impl Lab {
    pub fn start(fabric: &str) -> Self {
        Self::on(Subnet::start(fabric))
    }

    pub fn on(subnet: Subnet) -> Self {
        let mut lab = Self { subnet, cards: Vec::new(), taken: Cell::new(0) };
        lab.cards = lab.subnet.hosts.iter().map(|host| lab.add(&host.id, OWN, host)).collect();
        lab
    }

    /// Gives the processes of `machine` an adapter with the addresses of `host`.
    fn add(&self, machine: &str, name: &str, host: &Host) -> Card {
        let keys = format!("lid={} guid={}", host.lid, host.guid);
        Card::add_to(&self.subnet.folder.path().join(machine), name, &keys)
    }

    /// The variables that put a program on `machine`.
    fn variables(&self, machine: &str, trace: &str) -> [String; 2] {
        let folder = self.subnet.folder.path().display();
        [format!("SYSFS_PATH={folder}/{machine}"), format!("SOFT_MLX5_TRACE={folder}/{trace}")]
    }

    /// A process on one host, with its own adapter.
    pub fn spawn(&self, host: usize, settings: Settings, role: fn(Stage)) -> Process {
        let host = &self.subnet.hosts[host];
        let wrapper = [self.subnet.on(host), self.variables(&host.id, "sent").into()].concat();
        Process::spawn_under(&wrapper.iter().map(String::as_str).collect_vec(), &settings, role)
    }

    /// One process with a node for every host, since the simulator takes only nine. They ask nothing,
    /// and their packets are not among those that are tested.
    fn spawn_everyone(&self) -> ((Process, Vec<Card>), Vec<Vec<u8>>) {
        let hosts = &self.subnet.hosts;
        let add = |host: &Host| self.add("everyone", &format!("lid{}", host.lid), host);
        let cards = hosts.iter().map(add).collect_vec();
        let wrapper = self.variables("everyone", "answers");
        let wrapper = wrapper.each_ref().map(String::as_str);
        let everyone = Process::spawn_under(&wrapper, &settings().service_level(0), |stage| {
            let ports = String::from_utf8(stage.line.hear()).unwrap();
            let on = |port: &str| stage.settings.clone().device([port]);
            let mut workers = ports.split(' ').map(on).map(support::worker).collect_vec();
            workers.iter().for_each(|worker| stage.line.say(worker.address().to_bytes()));
            loop {
                if workers.iter_mut().map(|worker| worker.poll_with(|_, _| {})).sum::<usize>() == 0
                {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
            }
        });
        everyone.line.say(cards.iter().map(|card| &card.name).join(" "));
        let addresses = hosts.iter().map(|_| everyone.line.hear()).collect();
        ((everyone, cards), addresses)
    }

    /// The paths that packets have taken to other hosts since the last call.
    pub fn take_sent(&self) -> BTreeSet<Sent> {
        let log = fs::read_to_string(self.subnet.folder.path().join("sent")).unwrap_or_default();
        let end = log.rfind('\n').map_or(0, |last| last + 1);
        let lines = &log[self.taken.replace(end)..end];
        let sent = |entry: crate::soft_mlx5::Traced| {
            let [from, to, level, rate] =
                ["slid", "dlid", "sl", "rate"].map(|name| entry[name].parse().unwrap());
            Sent { from, to, level, rate, is_global: entry.contains_key("dgid") }
        };
        parse_trace(lines).into_iter().map(sent).filter(|sent| sent.from != sent.to).collect()
    }

    /// Gives a host the event with which a new subnet manager announces itself.
    pub fn announce_manager(&self, host: usize) {
        self.cards[host].set("event=reregister");
    }
}

/// Takes an address as a new peer, and answers `send`, `notices` or the name of a counter.
fn rank(stage: Stage) {
    fn send(worker: &mut Worker, peers: &[Peer]) -> Result<(), Box<dyn std::error::Error>> {
        peers.iter().try_for_each(|&peer| worker.send(peer, 0, b"hello").map(drop))?;
        Ok(peers.iter().try_for_each(|&peer| worker.flush(peer, PATIENCE))?)
    }
    let node = Node::start(stage.settings).unwrap();
    let (mut worker, mut peers) = (node.worker().unwrap(), Vec::new());
    loop {
        let order = stage.line.hear();
        match (Address::from_bytes(&order), &*String::from_utf8_lossy(&order)) {
            (Ok(address), _) => peers.push(worker.peer(&address).unwrap()),
            (_, "end") => return,
            (_, "send") => stage
                .line
                .say(format!("{:?}", send(&mut worker, &peers).map_err(|it| it.to_string()))),
            (_, counter) => stage.line.say(support::counter(&mut worker, counter).to_string()),
        }
    }
}

fn ask(rank: &Process, order: &str) -> String {
    rank.line.say(order);
    String::from_utf8(rank.line.hear()).unwrap()
}

fn count(rank: &Process, counter: &str) -> usize {
    ask(rank, counter).parse().unwrap()
}

#[track_caller]
fn send(rank: &Process, new_peers: &[Vec<u8>]) {
    new_peers.iter().for_each(|address| rank.line.say(address));
    assert_eq!(ask(rank, "send"), "Ok(())");
}

fn end(rank: Process) {
    rank.line.say("end");
    rank.finish();
}

/// The paths that packets from one host to the others must take.
fn expected(fabric: &str, from: &Host, added: u16, rate: u16) -> BTreeSet<Sent> {
    let levels = recorded_levels(fabric).into_iter().filter(|((source, _), _)| *source == from.lid);
    let sent =
        |((from, to), level)| Sent { from, to, level: level + added, rate, is_global: false };
    levels.map(sent).filter(|sent| sent.from != sent.to).collect()
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils and libumad2sim0"]
fn every_host_sends_to_every_other_on_the_recorded_service_level() {
    let lab = Lab::start(TORUS);
    let (_everyone, addresses) = lab.spawn_everyone();
    for (index, host) in lab.subnet.hosts.iter().enumerate() {
        let rank = lab.spawn(index, settings(), rank);
        send(&rank, &addresses);
        end(rank);
        assert_eq!(lab.take_sent(), expected(TORUS, host, 0, RATE_100_GBITS));
    }

    let host = &lab.subnet.hosts[3];
    let all_on_6 = expected(TORUS, host, 0, 0).into_iter().map(|sent| Sent { level: 6, ..sent });
    for (settings, expected) in [
        (settings().service_id(1), expected(TORUS, host, 8, RATE_100_GBITS)),
        (settings().path_table(table_of(TORUS)), expected(TORUS, host, 0, 0)),
        (settings().service_level(6), all_on_6.collect()),
    ] {
        let rank = lab.spawn(3, settings, rank);
        send(&rank, &addresses);
        end(rank);
        assert_eq!(lab.take_sent(), expected);
    }
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils and libumad2sim0"]
fn ranks_share_paths_and_a_crashed_one_holds_up_nobody() {
    let mut lab = Lab::start("ring-3");
    let (_everyone, addresses) = lab.spawn_everyone();
    let [first, second, mut doomed] = [(); 3].map(|()| lab.spawn(1, settings(), rank));
    send(&first, &addresses[..5]);
    lab.subnet.kill_manager();
    send(&second, &addresses[..5]);
    eventually(|| count(&second, "subnet_answers_shared") == 5);
    assert_eq!(count(&second, "subnet_queries"), 0);

    doomed.line.say(&addresses[5]);
    doomed.line.say("send");
    let board = format!("{:x}-", lab.subnet.hosts[1].gid().to_bits());
    let files = || fs::read_dir("/dev/shm").unwrap().map(Result::unwrap);
    let board = files().find(|file| file.file_name().to_string_lossy().contains(&board)).unwrap();
    let before = fs::read(board.path()).unwrap();
    eventually(|| fs::read(board.path()).unwrap() != before);
    doomed.kill();
    lab.subnet.start_manager(0, &[]);
    send(&second, &addresses[5..]);
    [first, second].into_iter().for_each(end);
    assert!(!board.path().exists());
    assert_eq!(lab.take_sent(), expected("ring-3", &lab.subnet.hosts[1], 0, RATE_100_GBITS));
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils and libumad2sim0"]
fn traffic_flows_while_the_manager_is_away_and_then_takes_its_new_paths() {
    let mut lab = Lab::start("ring-3");
    let ((_everyone, cards), addresses) = lab.spawn_everyone();
    let rank = lab.spawn(1, settings(), rank);
    send(&rank, &addresses);
    let before = lab.take_sent();

    lab.subnet.kill_manager();
    lab.announce_manager(1);
    eventually(|| {
        send(&rank, &[]);
        count(&rank, "subnet_retries") >= addresses.len()
    });
    assert_eq!(lab.take_sent(), before);

    // This one deals the LIDs anew, its own included, and only silence tells of it.
    lab.subnet.start_manager(8, &["--reassign_lids"]);
    assert_ne!(lab.subnet.lid_of(&lab.subnet.hosts[0]), lab.subnet.hosts[0].lid);
    for (card, host) in cards.iter().zip(&lab.subnet.hosts) {
        card.set(&format!("lid={}", lab.subnet.lid_of(host)));
    }
    lab.subnet.show_manager_to(rank.pid());
    let from = &lab.subnet.hosts[1];
    let levels = recorded_levels("ring-3");
    let sent = |to: &Host| Sent {
        from: from.lid,
        to: lab.subnet.lid_of(to),
        level: levels[&(from.lid, to.lid)] + 8,
        rate: RATE_100_GBITS,
        is_global: false,
    };
    let now: BTreeSet<_> =
        lab.subnet.hosts.iter().map(sent).filter(|it| it.from != it.to).collect();
    eventually(|| {
        send(&rank, &[]);
        lab.take_sent() == now
    });
    assert_eq!((count(&rank, "peers_connected"), count(&rank, "peers_failed")), (6, 0));
    end(rank);
}

#[test]
#[ignore = "needs the software adapter, opensm, ibsim-utils and libumad2sim0"]
fn without_a_path_nothing_is_sent_and_the_cause_is_named() {
    let lab = Lab::start("ring-3");
    let (host, unlisted) = (&lab.subnet.hosts[1], lab.subnet.hosts[2].lid);
    let mut outside = program("env");
    lab.add("outside", "absent0", host);
    outside.args(lab.variables("outside", "sent")).arg(env!("CARGO_BIN_EXE_spinwire"));
    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    outside.args(["pipe", "--peer-timeout", "10ms", "--connect"]);
    outside.arg(silent.local_addr().unwrap().to_string());
    run(&mut outside).assert_fails(1, "absent0:1 has no source of paths");

    let table = lab.subnet.folder.path().join("short.tsv");
    fs::write(&table, format!("{0} {0} 0\n", host.lid)).unwrap();
    let (_everyone, addresses) = lab.spawn_everyone();
    let rank = lab.spawn(1, settings().path_table(table), rank);
    rank.line.say(&addresses[2]);
    let failure = ask(&rank, "send");
    assert!(failure.contains(&format!("path to LID {unlisted}: ")), "{failure}");
    assert!(failure.contains("short.tsv has no row"), "{failure}");
    assert_eq!(lab.take_sent(), BTreeSet::new());
    end(rank);
}

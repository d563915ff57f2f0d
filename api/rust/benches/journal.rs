//! What a journal costs: `cargo bench -p spinwire --bench journal -- [latency|recording|replay|opening] [GiB]`.
//!
//! Its files go to `TMPDIR`. Each round takes the journal and its floor in turn, and the medians are printed.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::Path;
use std::time::{Duration, Instant};

use spinwire::{
    Delivery, Group, JournalReader, Node, Publisher, PublisherOptions, SendError, Settings, Start,
    Subscriber, SubscriberOptions, Worker,
};
use tempfile::tempdir;

const MESSAGE: [u8; 200] = [7; 200];
const GIB: u64 = 1 << 30;
const ROUNDS: usize = 5;
const PATIENCE: Duration = Duration::from_secs(600);

fn worker(link: &str, idle: &str) -> Worker {
    let mut settings = Settings::default().bind(Ipv4Addr::LOCALHOST).multicast_ttl(0);
    [("link", link), ("idle", idle)].iter().for_each(|it| settings.set(it.0, it.1).unwrap());
    Node::start(settings.key("the key of the benchmark of journals")).unwrap().worker().unwrap()
}

fn group(number: u8) -> Group {
    SocketAddrV4::new(Ipv4Addr::new(239, 194, 0, number), 7500).try_into().unwrap()
}

/// The median of each figure.
fn medians<const N: usize>(round: impl FnMut() -> [f64; N]) -> [f64; N] {
    let mut rounds = Vec::from_iter(std::iter::repeat_with(round).take(ROUNDS));
    std::array::from_fn(|which| {
        rounds.select_nth_unstable_by(ROUNDS / 2, |a, b| a[which].total_cmp(&b[which])).1[which]
    })
}

/// Says whether there was a message, and not the end.
fn receive(worker: &mut Worker, subscriber: &mut Subscriber) -> bool {
    loop {
        match worker.next_delivery(subscriber) {
            Some(Delivery::Message { .. }) => return true,
            Some(Delivery::Joined { .. }) => {}
            Some(Delivery::Ended { .. }) => return false,
            Some(other) => panic!("{other:?}"),
            None => {
                let work = worker.poll();
                worker.idle(work);
            }
        }
    }
}

/// The median and the 99th percentile of half a round trip, in nanoseconds, at 50,000 messages a second.
/// Both directions have a journal, or neither.
fn ping_pong(link: &str, folder: Option<&Path>) -> [f64; 2] {
    let open = |own: u8| {
        let (mut worker, options) = (worker(link, "spin"), PublisherOptions::new(group(own)));
        let options =
            folder.iter().fold(options, |it, folder| it.journal(folder.join(own.to_string())));
        let (subscriber, publisher) =
            (worker.subscribe(group(3 - own)).unwrap(), worker.publisher(options).unwrap());
        worker.wait_for_subscribers(publisher, 1, PATIENCE).unwrap();
        (worker, publisher, subscriber)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut worker, publisher, mut subscriber) = open(2);
            while receive(&mut worker, &mut subscriber) {
                worker.publish(publisher, &MESSAGE).unwrap();
            }
        });
        let (mut worker, publisher, mut subscriber) = open(1);
        let trip = |_| {
            let start = Instant::now();
            worker.publish(publisher, &MESSAGE).unwrap();
            receive(&mut worker, &mut subscriber);
            let time = start.elapsed();
            while start.elapsed() < Duration::from_micros(20) {
                worker.poll();
            }
            time
        };
        let mut times = Vec::from_iter((0..25_000).map(trip)).split_off(5000);
        times.sort();
        [50, 99].map(|percent| times[times.len() * percent / 100].as_nanos() as f64 / 2.0)
    })
}

fn latency() {
    for link in ["shm", "udp"] {
        let [plain, plain_99, kept, kept_99, ratio] = medians(|| {
            let ([plain, plain_99], [kept, kept_99]) =
                (ping_pong(link, None), ping_pong(link, Some(tempdir().unwrap().path())));
            [plain, plain_99, kept, kept_99, kept / plain]
        });
        println!(
            "latency on {link}: {kept:.0} ns with a journal, {plain:.0} without: {ratio:.2}x; p99 {kept_99:.0} and {plain_99:.0}"
        );
    }
}

/// Publishes so many bytes of messages, and waits until they are on disk.
fn fill(worker: &mut Worker, publisher: Publisher, bytes: u64) {
    for _ in 0..bytes / MESSAGE.len() as u64 {
        while let Err(error) = worker.publish(publisher, &MESSAGE) {
            assert_eq!(error, SendError::Busy);
            std::thread::sleep(Duration::from_micros(100));
        }
    }
    worker.sync_publisher(publisher, PATIENCE).unwrap();
}

fn journalled(folder: &Path, link: &str) -> (Worker, Publisher) {
    let mut worker = worker(link, "park");
    let publisher = worker.publisher(PublisherOptions::new(group(1)).journal(folder)).unwrap();
    (worker, publisher)
}

fn recording(bytes: u64) {
    let rate = |work: &mut dyn FnMut()| {
        let start = Instant::now();
        work();
        bytes as f64 / 1e6 / start.elapsed().as_secs_f64()
    };
    let [ours, bare, ratio] = medians(|| {
        let (folder, chunk) = (tempdir().unwrap(), vec![7; 1 << 20]);
        let mut file = std::fs::File::create(folder.path().join("bare")).unwrap();
        let bare = rate(&mut || {
            (0..bytes >> 20).for_each(|_| file.write_all(&chunk).unwrap());
            file.sync_data().unwrap();
        });
        let (mut worker, publisher) = journalled(folder.path(), "shm");
        let ours = rate(&mut || fill(&mut worker, publisher, bytes));
        [ours, bare, ours / bare]
    });
    println!(
        "recording: {ours:.0} MB/s of messages, {bare:.0} MB/s by a bare write and sync: {ratio:.2}x"
    );
}

fn replay(bytes: u64) {
    for (link, bytes) in [("shm", bytes), ("udp", bytes / 8)] {
        let (folder, count) = (tempdir().unwrap(), bytes / MESSAGE.len() as u64);
        let (mut feed, publisher) = journalled(folder.path(), link);
        fill(&mut feed, publisher, bytes);
        let [rate] = medians(|| {
            let reader = std::thread::spawn(move || {
                let mut worker = worker(link, "spin");
                let mut subscriber = worker
                    .subscribe(SubscriberOptions::new(group(1)).start(Start::Oldest))
                    .unwrap();
                receive(&mut worker, &mut subscriber);
                let start = Instant::now();
                (1..count).for_each(|_| assert!(receive(&mut worker, &mut subscriber)));
                [count as f64 / 1e6 / start.elapsed().as_secs_f64()]
            });
            while !reader.is_finished() {
                let work = feed.poll();
                feed.idle(work);
            }
            reader.join().unwrap()
        });
        println!("replay on {link}: {rate:.1} M messages/s");
    }
}

fn opening(bytes: u64) {
    let peak = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap().trim().to_string()
    };
    let folder = tempdir().unwrap();
    let (mut worker, mut publisher) = journalled(folder.path(), "shm");
    let mut size = 0;
    for total in [bytes / 100, bytes] {
        fill(&mut worker, publisher, total - std::mem::replace(&mut size, total));
        worker.abort_publisher(publisher);
        for file in folder.path().read_dir().unwrap() {
            let file = std::fs::File::open(file.unwrap().path()).unwrap();
            rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
        let start = Instant::now();
        publisher = worker.publisher(PublisherOptions::new(group(1)).journal(&folder)).unwrap();
        let (opened, middle) = (start.elapsed(), total / MESSAGE.len() as u64 / 3);
        assert_eq!(
            JournalReader::open(&folder, middle).unwrap().read().unwrap().unwrap().sequence,
            middle
        );
        let (found, gib) = (start.elapsed() - opened, total as f64 / GIB as f64);
        println!(
            "{gib:.2} GiB, not cached: opens in {opened:.1?}, finds a message in {found:.1?}; peak memory {}",
            peak()
        );
    }
}

fn main() {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"));
    let size =
        |usual| words.get(1).map_or(usual, |gib| gib.parse().expect("a number of GiB")) * GIB;
    let is_wanted = |name| words.first().is_none_or(|it| it == name);
    // First, since the peak is the process's.
    is_wanted("opening").then(|| opening(size(10)));
    is_wanted("latency").then(latency);
    is_wanted("recording").then(|| recording(size(1)));
    is_wanted("replay").then(|| replay(size(1)));
}

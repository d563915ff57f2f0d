//! Writers append to a log in another worker's memory. A fetch-and-add reserves a place, and a put
//! that notifies fills it. The owner copies nothing and takes no lock.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use spinwire::{Address, Atomic, Error, Idle, Node, Notification, RegionKey, Rights, Settings};

const WRITERS: usize = 3;
const LINES: usize = 200;
const TIMEOUT: Duration = Duration::from_secs(60);
/// The region starts with the count of bytes that are reserved, and the text follows it.
const RESERVED: u64 = 0;
const TEXT: u64 = 8;
const APPENDED: u8 = 0;

fn write(settings: Settings, owner: &Address, key: RegionKey, name: usize) -> Result<(), Error> {
    let mut worker = Node::start(settings)?.worker()?;
    let peer = worker.connect(owner)?;
    for number in 0..LINES {
        let line = format!("writer {name} says {number}\n");
        let reserve = Atomic::add(line.len() as u64);
        let place = worker.fetch_atomic(peer, key.at(RESERVED), reserve, TIMEOUT)?;
        worker.put(peer, key.at(TEXT + place).notify(APPENDED, name as u64), line.as_bytes())?;
        worker.flush_remote(peer, TIMEOUT)?;
    }
    worker.finish()
}

fn main() -> Result<(), Error> {
    // There may be more threads than cores.
    let settings = Settings::load()?.bind(Ipv4Addr::LOCALHOST).idle(Idle::Yield);
    let mut owner = Node::start(settings.clone())?.worker()?;
    let mut log = owner.allocate(1 << 20)?;
    let key = owner.grant(&mut log, Rights::WRITE | Rights::ATOMIC)?;
    let writers = Vec::from_iter((0..WRITERS).map(|name| {
        let (settings, address) = (settings.clone(), owner.address());
        thread::spawn(move || write(settings, &address, key, name))
    }));

    let mut next = [0; WRITERS];
    while next != [LINES; WRITERS] {
        let work = owner.poll_with(|_, message| {
            let news = Notification::of(message.data()).expect("a notification");
            let (name, mut line) = (news.immediate as usize, vec![0; news.len as usize]);
            log.read(news.offset as usize, &mut line);
            assert_eq!(line, format!("writer {name} says {}\n", next[name]).as_bytes());
            next[name] += 1;
        });
        owner.idle(work);
    }
    writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))?;
    println!("the log has {} whole lines", WRITERS * LINES);
    owner.deregister(log).map(drop)
}

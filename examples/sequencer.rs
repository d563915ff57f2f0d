//! A sequencer whose primary is killed. Its standby takes over, and every reader ends with the same state.
//!
//! The primary numbers orders by publishing them. The standby and the readers each apply them to a book.

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use spinwire::{Cause, Delivery, Group, Node, Publisher, PublisherOptions, SendError, Settings};
use spinwire::{Start, SubscriberOptions, Worker};

const ORDERS: u64 = 20_000;
const PATIENCE: Duration = Duration::from_secs(60);

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// A state that depends on every order and on their order.
#[derive(Debug, Default, PartialEq)]
struct Book {
    orders: u64,
    digest: u64,
}

impl Book {
    fn apply(&mut self, order: &[u8]) {
        self.digest =
            order.iter().fold(self.digest, |it, &byte| it.wrapping_mul(31) ^ u64::from(byte));
        self.orders += 1;
    }
}

fn worker(job: u32) -> Outcome<(Worker, Group)> {
    let settings = Settings::load()?.key(&format!("the key of the sequencer in process {job}"));
    let settings = settings.multicast_ttl(0).peer_timeout(Duration::from_secs(2));
    let [a, b, ..] = job.to_le_bytes();
    Ok((Node::start(settings)?.worker()?, format!("239.77.{a}.{b}:7500").parse()?))
}

/// Publishes orders until the book has `total`.
fn sequence(
    worker: &mut Worker,
    feed: Publisher,
    book: &mut Book,
    who: &str,
    total: u64,
) -> Outcome<()> {
    while book.orders < total {
        let order = format!("order {} taken by the {who}", book.orders + 1);
        match worker.publish(feed, order.as_bytes()) {
            Ok(_) => book.apply(order.as_bytes()),
            Err(SendError::Busy) => {}
            Err(error) => return Err(error.into()),
        }
        worker.poll();
    }
    Ok(())
}

fn primary(job: u32, folder: &Path) -> Outcome<()> {
    let (mut worker, group) = worker(job)?;
    let feed = worker.publisher(PublisherOptions::new(group).name("sequencer").journal(folder))?;
    worker.wait_for_subscribers(feed, 3, PATIENCE)?;
    let mut book = Book::default();
    for total in (100..ORDERS).step_by(100) {
        sequence(&mut worker, feed, &mut book, "primary", total)?;
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(worker.wait_for_subscribers(feed, usize::MAX, PATIENCE)?)
}

/// Records the feed until the primary fails, and then carries it on. `kill` stands for the fault.
fn standby(job: u32, folder: &Path, mut kill: impl FnMut()) -> Outcome<(Worker, Publisher, Book)> {
    let ((mut worker, group), mut book) = (worker(job)?, Book::default());
    let mut orders =
        worker.subscribe(SubscriberOptions::new(group).start(Start::Oldest).journal(folder))?;
    loop {
        match worker.wait_delivery(&mut orders, PATIENCE)? {
            Delivery::Message { data, .. } => book.apply(data),
            // With several standbys, an election would come here.
            Delivery::Failed { failure, .. } if failure.cause() == Cause::Dead => break,
            Delivery::Joined { .. } => {}
            other => return Err(format!("the standby got {other:?}").into()),
        }
        if book.orders == ORDERS / 4 {
            kill();
        }
    }
    drop(orders);
    let feed = worker.publisher(PublisherOptions::new(group).journal(folder))?;
    let info = worker.publisher_info(feed)?;
    println!(
        "the standby takes over as {} at order {}, in term {}",
        info.name, info.next, info.term
    );
    sequence(&mut worker, feed, &mut book, "standby", ORDERS)?;
    Ok((worker, feed, book))
}

fn reader(job: u32) -> Outcome<Book> {
    let (mut worker, group) = worker(job)?;
    loop {
        let mut orders = worker.subscribe(SubscriberOptions::new(group).start(Start::Oldest))?;
        let mut book = Book::default();
        loop {
            match worker.wait_delivery(&mut orders, PATIENCE)? {
                Delivery::Message { data, .. } => book.apply(data),
                // It has had orders that the standby never got, so it starts afresh.
                Delivery::Failed { failure, .. } if failure.cause() == Cause::Diverged => break,
                Delivery::Gap { missed, .. } => return Err(format!("{missed:?} are lost").into()),
                _ => {}
            }
            if book.orders == ORDERS {
                return Ok(book);
            }
        }
    }
}

fn main() -> Outcome<()> {
    if let [_, job, folder] = &Vec::from_iter(std::env::args())[..] {
        return primary(job.parse()?, folder.as_ref());
    }
    let (job, folders) = (std::process::id(), tempfile::tempdir()?);
    let mut primary = Command::new(std::env::current_exe()?)
        .arg(job.to_string())
        .arg(folders.path().join("primary"))
        .spawn()?;
    let early = [(); 2].map(|()| std::thread::spawn(move || reader(job)));
    let taken_over = standby(job, &folders.path().join("standby"), || _ = primary.kill());
    primary.kill().and(primary.wait())?;
    let (mut worker, feed, book) = taken_over?;
    // This one comes when all is over, and gets it from the standby's journal.
    assert_eq!(reader(job)?, book);
    for reader in early {
        assert_eq!(reader.join().expect("no panic")?, book);
    }
    worker.close_publisher(feed, PATIENCE)?;
    println!("3 readers agree with the standby after {} orders", book.orders);
    Ok(())
}

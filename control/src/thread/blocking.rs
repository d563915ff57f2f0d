//! Threads for work that would hold up heartbeats. They exist only while there is some, and a moment longer.

use crate::sync::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const MOST_THREADS: usize = 8;
/// So that a stream of short tasks does not start a thread for each.
const LINGER: Duration = Duration::from_millis(100);

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct BlockingPool {
    queue: Arc<(Mutex<Queue>, Condvar)>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    running: usize,
    idle: usize,
    is_closed: bool,
}

impl BlockingPool {
    /// A new thread takes the calling thread's cores and blocked signals.
    pub fn run(&mut self, task: impl FnOnce() + Send + 'static) {
        let mut queue = lock(&self.queue.0);
        queue.tasks.push_back(Box::new(task));
        if queue.tasks.len() <= queue.idle || queue.running == MOST_THREADS {
            drop(queue);
            return self.queue.1.notify_one();
        }
        queue.running += 1;
        drop(queue);
        self.threads.retain(|thread| !thread.is_finished());
        let queue = self.queue.clone();
        match thread::Builder::new()
            .name("spinwire-helper".into())
            .spawn(move || work(&queue, LINGER))
        {
            Ok(thread) => self.threads.push(thread),
            // Late heartbeats are better than a connection that is never made.
            Err(_) => work(&self.queue, Duration::ZERO),
        }
    }
}

fn work((queue, arrival): &(Mutex<Queue>, Condvar), linger: Duration) {
    loop {
        let mut queue = lock(queue);
        queue.idle += 1;
        let waited =
            arrival.wait_timeout_while(queue, linger, |it| it.tasks.is_empty() && !it.is_closed);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        queue.idle -= 1;
        let Some(task) = queue.tasks.pop_front() else {
            queue.running -= 1;
            return;
        };
        drop(queue);
        task();
    }
}

impl Drop for BlockingPool {
    /// No thread may outlive the node: the library may be unloaded next.
    fn drop(&mut self) {
        let mut queue = lock(&self.queue.0);
        queue.tasks.clear();
        queue.is_closed = true;
        drop(queue);
        self.queue.1.notify_all();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

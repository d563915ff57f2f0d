//! Threads for work that would hold up heartbeats. They exist only while there is some.

use crate::sync::lock;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

const MOST_THREADS: usize = 8;

type Task = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct BlockingPool {
    queue: Arc<Mutex<Queue>>,
    threads: Vec<JoinHandle<()>>,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Task>,
    running: usize,
}

impl BlockingPool {
    /// A new thread takes the calling thread's cores and blocked signals.
    pub fn run(&mut self, task: impl FnOnce() + Send + 'static) {
        let mut queue = lock(&self.queue);
        queue.tasks.push_back(Box::new(task));
        if queue.running == MOST_THREADS {
            return;
        }
        queue.running += 1;
        drop(queue);
        self.threads.retain(|thread| !thread.is_finished());
        let queue = self.queue.clone();
        match thread::Builder::new().name("spinwire-helper".into()).spawn(move || work(&queue)) {
            Ok(thread) => self.threads.push(thread),
            // Late heartbeats are better than a connection that is never made.
            Err(_) => work(&self.queue),
        }
    }
}

fn work(queue: &Mutex<Queue>) {
    loop {
        let mut queue = lock(queue);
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
        lock(&self.queue).tasks.clear();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

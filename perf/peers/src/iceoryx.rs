//! iceoryx2's publish and subscribe, set up as its own benchmark is: the service type without locks,
//! one port of each kind, no history, and the next sample loaned while the last one travels.

use std::mem::MaybeUninit;
use std::os::unix::process::parent_id;

use anyhow::Result;
use iceoryx2::port::publisher::Publisher;
use iceoryx2::port::subscriber::Subscriber;
use iceoryx2::prelude::*;
use iceoryx2::sample_mut_uninit::SampleMutUninit;

use crate::rounds::{Transport, Work};

/// Samples under way in a stream.
const WINDOW: usize = 1024;

/// A sample has its number in its first word and in its last.
pub struct Ports<const WORDS: usize> {
    loan: Option<SampleMutUninit<ipc::Service, MaybeUninit<[u64; WORDS]>, ()>>,
    publisher: Publisher<ipc::Service, [u64; WORDS], ()>,
    subscriber: Subscriber<ipc::Service, [u64; WORDS], ()>,
    _node: Node<ipc::Service>,
}

impl<const WORDS: usize> Ports<WORDS> {
    pub fn open(leads: bool, work: Work) -> Result<Self> {
        set_log_level(LogLevel::Error);
        let node = NodeBuilder::new().create::<ipc::Service>()?;
        let run = if leads { std::process::id() } else { parent_id() };
        let service = |from_leader: bool| -> Result<_> {
            let name = format!("spinwire-peers/{run}/{}/{from_leader}", work.name());
            let service = node
                .service_builder(&name.as_str().try_into()?)
                .publish_subscribe::<[u64; WORDS]>()
                .max_publishers(1)
                .max_subscribers(1)
                .history_size(0)
                .subscriber_max_buffer_size(if work == Work::Rate { WINDOW } else { 1 })
                // A stream must lose nothing.
                .enable_safe_overflow(work != Work::Rate);
            Ok(service.open_or_create()?)
        };
        // Rather than block, which sleeps: a refused sample is sent again at once.
        let publisher = service(leads)?
            .publisher_builder()
            .backpressure_strategy(BackpressureStrategy::DiscardData)
            .create()?;
        let subscriber = service(!leads)?.subscriber_builder().create()?;
        Ok(Self { loan: None, publisher, subscriber, _node: node })
    }
}

impl<const WORDS: usize> Transport for Ports<WORDS> {
    #[inline(always)]
    fn try_send(&mut self, number: u64) -> Result<bool> {
        let mut loan = self.loan.take().map_or_else(|| self.publisher.loan_uninit(), Ok)?;
        let words = loan.payload_mut().as_mut_ptr().cast::<u64>();
        // SAFETY: both words are inside the sample, and the rest is shared memory, which has some bytes.
        let sample = unsafe {
            words.write(number);
            words.add(WORDS - 1).write(number);
            loan.assume_init()
        };
        let recipients = sample.send()?;
        self.loan = Some(self.publisher.loan_uninit()?);
        Ok(recipients != 0)
    }

    #[inline(always)]
    fn poll(&mut self, mut take: impl FnMut(u64)) -> Result<bool> {
        let number =
            |words: &[u64; WORDS]| if words[0] == words[WORDS - 1] { words[0] } else { u64::MAX };
        Ok(self.subscriber.receive()?.inspect(|sample| take(number(sample))).is_some())
    }
}

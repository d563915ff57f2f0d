//! Reliable multicast: publishers and subscribers of a group.

use std::time::Duration;

use spinwire_control::{Opener, interface_advice};
use spinwire_dataplane::multicast::{JournalStatus, Publication, Taken};
use spinwire_dataplane::worker::{Recipient, publisher_closed};

use super::Worker;
use crate::{
    Delivery, Error, Publisher, PublisherInfo, PublisherOptions, SendError, Slot, Subscriber,
    SubscriberOptions, TimeSource,
};

impl Worker {
    /// Starts publishing to a [`Group`](crate::Group), with or without [`PublisherOptions`]. Only
    /// subscribers with the same key hear it. They come and go as [`Event`](crate::Event)s.
    ///
    /// ```
    /// use std::time::Duration;
    /// use spinwire::{Delivery, Group, Node, Settings};
    ///
    /// # fn main() -> Result<(), spinwire::Error> {
    /// # let settings = Settings::default().bind(std::net::Ipv4Addr::LOCALHOST).multicast_ttl(0);
    /// # let settings = settings.key(&format!("the key of this example, in process {}", std::process::id()));
    /// let (node, patience) = (Node::start(settings)?, Duration::from_secs(60));
    /// let (mut near, mut far) = (node.worker()?, node.worker()?);
    /// let group: Group = "239.1.2.3:7500".parse()?;
    /// let mut prices = far.subscribe(group)?;
    ///
    /// let feed = near.publisher(group)?;
    /// near.publish(feed, b"99.5")?;
    ///
    /// assert!(matches!(far.wait_delivery(&mut prices, patience)?, Delivery::Joined { .. }));
    /// let delivery = far.wait_delivery(&mut prices, patience)?;
    /// assert!(matches!(delivery, Delivery::Message { sequence: 1, data: b"99.5", .. }));
    /// near.close_publisher(feed, patience)?;
    /// # Ok(()) }
    /// ```
    pub fn publisher(&mut self, options: impl Into<PublisherOptions>) -> Result<Publisher, Error> {
        let publication = self.opener()?.publication(&options.into())?;
        let added = self.driver.core(|it| it.change_groups().add_publication(publication));
        Ok(added.ok_or(SendError::Unusable)?)
    }

    /// Publishes a copy of `data`, and returns its sequence number. The first is 1, unless it
    /// carries on from a journal.
    ///
    /// [`SendError::Busy`] means that the history is full of messages that a subscriber has yet to
    /// take, or a journal to store: poll and try again. Inside [`batch`](Self::batch), messages share packets.
    #[inline(always)]
    pub fn publish(&mut self, publisher: Publisher, data: &[u8]) -> Result<u64, SendError> {
        self.driver.send(
            #[inline(always)]
            move |sender| sender.publish(publisher, data),
        )
    }

    /// As [`publish`](Self::publish), of `len` bytes that `fill` writes straight into the history.
    /// It must write them all: the room may start out with the bytes of earlier messages.
    #[inline(always)]
    pub fn publish_in_place(
        &mut self,
        publisher: Publisher,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<u64, SendError> {
        self.driver.send(
            #[inline(always)]
            move |sender| sender.publish_in_place(publisher, len, fill),
        )
    }

    /// As [`publish`](Self::publish), and [`Subscriber::timing`] says when it was published, arrived and was
    /// handed over, on `clock`. The time counts as 8 more bytes of the message.
    pub fn publish_timed(
        &mut self,
        publisher: Publisher,
        data: &[u8],
        clock: TimeSource,
    ) -> Result<u64, SendError> {
        self.driver.send(|sender| sender.publish_timed(publisher, data, clock))
    }

    /// Claims room in the history for a message of up to `len` bytes. Write it, and then commit or abort.
    #[inline]
    pub fn claim_publisher_slot(
        &mut self,
        publisher: Publisher,
        len: usize,
    ) -> Result<Slot<'_>, SendError> {
        self.driver.claim_slot(Recipient::Group(publisher), len)
    }

    /// The publisher's name and epoch, what it holds, and how far each subscriber lags.
    pub fn publisher_info(&mut self, publisher: Publisher) -> Result<PublisherInfo, Error> {
        self.on_publisher(publisher, Publication::info)
    }

    fn on_publisher<T>(
        &mut self,
        publisher: Publisher,
        work: impl FnOnce(&mut Publication) -> T,
    ) -> Result<T, Error> {
        let done = self.driver.core(|it| it.change_groups().publication(publisher).map(work));
        Ok(done.ok_or(SendError::Unusable)?.ok_or_else(publisher_closed)?)
    }

    /// Polls until the publisher has `count` subscribers. They get all that is published afterwards.
    pub fn wait_for_subscribers(
        &mut self,
        publisher: Publisher,
        count: usize,
        timeout: Duration,
    ) -> Result<(), Error> {
        if self.wait_on_publisher(publisher, timeout, |it| it.subscribers() >= count)? {
            return Ok(());
        }
        let info = self.publisher_info(publisher)?;
        Err(Error::TimedOut(format!(
            "after {timeout:?}, {} of {count} subscribers are there; check that they run, with \
             the same group, key and link, and that the network carries multicast{}",
            info.subscribers.len(),
            interface_advice(&info.interfaces)
        )))
    }

    /// Stops serving the subscriber with this [`id`](crate::SubscriberInfo::id), which gets
    /// [`Delivery::Failed`]. Says whether there was one.
    pub fn evict(&mut self, publisher: Publisher, subscriber: u64) -> Result<bool, Error> {
        self.on_publisher(publisher, |it| it.evict(subscriber))
    }

    /// The number of the last message that the publisher's journal has on disk, if it keeps one.
    pub fn synced(&mut self, publisher: Publisher) -> Result<Option<u64>, Error> {
        self.on_publisher(publisher, |it| it.journal().map(JournalStatus::last_synced))
    }

    /// Has the publisher's journal synced at once, and polls until every message is on disk. Without a
    /// journal there is nothing to wait for.
    pub fn sync_publisher(&mut self, publisher: Publisher, timeout: Duration) -> Result<(), Error> {
        let is_synced =
            |it: &mut Publication| it.journal().is_none_or(|journal| journal.is_synced(it.next()));
        if self.wait_on_publisher(publisher, timeout, is_synced)? {
            Ok(())
        } else {
            Err(unsynced(timeout))
        }
    }

    /// The same for the journal of a subscriber, and every message that it has delivered.
    pub fn sync_subscriber(
        &mut self,
        subscriber: &Subscriber,
        timeout: Duration,
    ) -> Result<(), Error> {
        let synced = self.wait_for(timeout, |core| {
            let recorder = core.groups.subscription(subscriber).and_then(|it| it.recorder.as_ref());
            let Some(recorder) = recorder.filter(|it| !it.is_synced()) else { return Some(Ok(())) };
            recorder.status.failure.get().cloned().map(Err)
        })?;
        Ok(synced.ok_or_else(|| unsynced(timeout))??)
    }

    /// Polls until every message is in the journal, if there is one, and has been taken by the program of
    /// every subscriber but the observers. One that leaves or dies is no longer waited for, and an
    /// [`Event::Unsubscribed`](crate::Event::Unsubscribed) tells its lag.
    pub fn flush_publisher(
        &mut self,
        publisher: Publisher,
        timeout: Duration,
    ) -> Result<(), Error> {
        if self.wait_on_publisher(publisher, timeout, Publication::is_delivered)? {
            return Ok(());
        }
        let PublisherInfo { subscribers, next, .. } = self.publisher_info(publisher)?;
        if self.synced(publisher)?.is_some_and(|synced| synced + 1 < next) {
            return Err(unsynced(timeout));
        }
        let state = match subscribers
            .iter()
            .filter(|it| !it.is_observer)
            .max_by_key(|subscriber| subscriber.lag)
        {
            Some(slowest) if slowest.lag > 0 => {
                format!("subscriber {} has yet to take {} messages", slowest.name, slowest.lag)
            }
            _ => "some subscriber may have yet to be heard from".into(),
        };
        Err(Error::TimedOut(format!(
            "after {timeout:?}, {state}; check that it runs, or wait longer"
        )))
    }

    /// Tells subscribers that the publisher has ended, flushes it and closes it. It is closed even
    /// if the time runs out: those who then lack a message get a gap.
    pub fn close_publisher(
        &mut self,
        publisher: Publisher,
        timeout: Duration,
    ) -> Result<(), Error> {
        self.driver.core(|it| it.groups.publication(publisher).map(Publication::end));
        let flushed = self.flush_publisher(publisher, timeout);
        self.abort_publisher(publisher);
        flushed
    }

    /// Closes the publisher at once, without ending it. Subscribers get what has reached them, a
    /// gap for the rest unless it has a journal, and [`Delivery::Failed`]. The journal is synced first.
    pub fn abort_publisher(&mut self, publisher: Publisher) {
        // Out here, since unmapping and leaving the group may block.
        drop(self.driver.core(|core| {
            // For the events of its last moments.
            core.serve_groups(false);
            core.groups.close(publisher)
        }));
    }

    /// Says whether `is_done` came true in time.
    fn wait_on_publisher(
        &mut self,
        publisher: Publisher,
        timeout: Duration,
        is_done: impl Fn(&mut Publication) -> bool,
    ) -> Result<bool, Error> {
        let outcome = self.wait_for(timeout, |core| match core.groups.publication(publisher) {
            Some(it) => it.failure().map(Err).or_else(|| is_done(it).then_some(Ok(()))),
            None => Some(Err(publisher_closed())),
        })?;
        Ok(outcome.transpose()?.is_some())
    }

    /// Subscribes to a [`Group`](crate::Group), with or without [`SubscriberOptions`]. It does not
    /// wait: each publisher with the same key appears as a [`Delivery::Joined`].
    pub fn subscribe(
        &mut self,
        options: impl Into<SubscriberOptions>,
    ) -> Result<Subscriber, Error> {
        let subscription = self.opener()?.subscription(&options.into())?;
        let added = self.driver.core(|it| it.change_groups().add_subscription(subscription));
        Ok(added.ok_or(SendError::Unusable)?)
    }

    /// The subscriber's next message or piece of news, if there is one. It never blocks, and it is
    /// [`poll`](Self::poll) that reads the network.
    ///
    /// The delivery borrows only the subscriber, so the worker is free to send while it is held.
    #[inline(always)]
    pub fn next_delivery<'a>(&mut self, subscriber: &'a mut Subscriber) -> Option<Delivery<'a>> {
        let taken = self.driver.core(
            #[inline(always)]
            |core| core.groups.take(subscriber),
        );
        taken.unwrap_or_else(|| Taken::disowning(subscriber)).delivery(subscriber)
    }

    /// Tells the publishers that the program is done with the subscriber's deliveries so far.
    ///
    /// From the first call on, a message counts as taken only once it is acknowledged. So a program
    /// that stores messages calls this after subscribing, and then after each write.
    pub fn acknowledge(&mut self, subscriber: &Subscriber) {
        self.driver.core(|core| core.groups.acknowledge(subscriber));
    }

    /// Polls until the subscriber has a delivery.
    pub fn wait_delivery<'a>(
        &mut self,
        subscriber: &'a mut Subscriber,
        timeout: Duration,
    ) -> Result<Delivery<'a>, Error> {
        let taken = self.wait_for(timeout, |core| {
            Some(core.groups.take(subscriber)).filter(|&taken| taken != Taken::Nothing)
        })?;
        let interfaces =
            if taken.is_none() { self.subscriber_interfaces(subscriber) } else { Vec::new() };
        taken.unwrap_or(Taken::Nothing).delivery(subscriber).ok_or_else(|| {
            Error::TimedOut(format!(
                "nothing came within {timeout:?}; check that a publisher runs, with the same \
                 group, key and link{}",
                interface_advice(&interfaces)
            ))
        })
    }

    /// The network interfaces or RDMA ports on which the subscriber has joined its group.
    pub fn subscriber_interfaces(&mut self, subscriber: &Subscriber) -> Vec<String> {
        let found =
            self.driver.core(|it| Some(it.groups.subscription(subscriber)?.interfaces().into()));
        found.flatten().unwrap_or_default()
    }

    fn opener(&mut self) -> Result<Opener<'_>, Error> {
        Ok(self.link.opener(self.driver.counters().ok_or(SendError::Unusable)?)?)
    }
}

fn unsynced(timeout: Duration) -> Error {
    Error::TimedOut(format!(
        "after {timeout:?}, the journal does not have every message on disk; check that its disk has \
         room, or wait longer"
    ))
}

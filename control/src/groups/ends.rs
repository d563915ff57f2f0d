//! Putting a publisher or a subscriber together, with its journal.

use spinwire_dataplane::base::{NEVER, Nanos, TimeSource};
use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::multicast::{
    History, JournalGuard, Publication, PublisherConfig, SubscriberConfig, Subscription,
    first_wanted,
};
use spinwire_dataplane::wire::journal::Term;

use super::{Opener, PublisherOptions, SubscriberOptions};
use crate::Error;
use crate::discovery::{
    Handler, JoinRequest, PublisherInfo, ShmAcceptor, ShmDiscovery, SubscriberInfo,
};
use crate::journal::{Journal, JournalOptions, Tasks};

impl Opener<'_> {
    pub fn publication(&self, options: &PublisherOptions) -> Result<Publication, Error> {
        options.check()?;
        let (keys, values) = (self.secrets(&options.feeds, Role::Publisher)?, self.values);
        let journal = self.journal(options.journal.as_ref())?;
        let kept_name =
            journal.as_ref().map(|it| it.name(options.name.as_deref())).transpose()?.flatten();
        let (mut resources, registration, listening) =
            self.resources(&options.feeds, Role::Publisher, &keys)?;
        let (size, lock_memory) = (options.history, values.lock_memory);
        let made = match resources.shared {
            Some(_) if journal.is_none() => {
                History::private(size, lock_memory).map(|history| (history, None))
            }
            _ => History::create(size, lock_memory).map(|(history, files)| (history, Some(files))),
        };
        let (mut history, files) = made.map_err(Error::memory)?;
        let name = || options.name.clone().unwrap_or_else(|| self.default_name()).into();
        resources.name = kept_name.unwrap_or_else(name);
        let staging = options.releases_synced.then(|| History::create(size, lock_memory));
        let (staging, staging_files) = staging.transpose().map_err(Error::memory)?.unzip();
        let journal =
            journal.zip(staging_files.as_ref().or(files.as_ref())).map(|(journal, files)| {
                let (who, waker) =
                    ((&*resources.name, resources.id, options.term), resources.inbox.waker.clone());
                journal
                    .publish(who, (&mut history, files), staging, waker, |tasks| self.spawn(tasks))
            });
        let journal = journal.transpose()?;
        if resources.place != 0 {
            let publisher = PublisherInfo {
                group: resources.group,
                has_network: !resources.feeds.is_empty(),
                keys,
                epoch: resources.id,
                term: journal.as_ref().map_or(Term::NONE, |journal| journal.term),
                first: history.next(),
                journal: journal.as_ref().map(|journal| journal.status.clone()),
                name: resources.name.to_string(),
                timeout: resources.timeout,
                since: TimeSource::Monotonic.now_ns(),
                history: size,
                lock_memory,
                inbox: resources.inbox.clone(),
                requests: Box::new(self.requests()),
                key_source: self.keys.source().into(),
            };
            let acceptor = ShmAcceptor::new(publisher, files, registration.clone());
            self.set_handler(
                &registration,
                Handler::ShmAcceptor(acceptor.map_err(Error::memory)?),
            )?;
        }
        self.follow_keys(&registration, &options.feeds, Role::Publisher, &resources)?;
        let PublisherOptions { policy, repair_percent, repair_rate, max_rate, .. } = *options;
        let max_wait = Nanos::try_from(options.max_wait.as_nanos()).unwrap_or(NEVER);
        let (awaited, usual) = (
            options.awaited.clone(),
            PublisherConfig::new(policy, repair_percent, repair_rate, max_rate),
        );
        Ok(Publication::new(
            resources,
            history,
            PublisherConfig { listening, awaited, max_wait, journal, ..usual },
        ))
    }

    pub fn subscription(&self, options: &SubscriberOptions) -> Result<Subscription, Error> {
        options.feeds.check()?;
        let keys = self.secrets(&options.feeds, Role::Subscriber)?;
        let journal = self.journal(options.journal.as_ref())?;
        let start = journal.as_ref().and_then(Journal::start).unwrap_or(options.start);
        let (resources, registration, _) =
            self.resources(&options.feeds, Role::Subscriber, &keys)?;
        let recorder =
            journal.map(|it| it.record(resources.inbox.waker.clone(), |tasks| self.spawn(tasks)));
        let (recorder, is_observer) = (recorder.transpose()?, options.is_observer);
        if resources.place != 0 {
            let subscriber = SubscriberInfo {
                group: resources.group,
                has_network: !resources.feeds.is_empty(),
                keys,
                request: JoinRequest {
                    id: resources.id,
                    name: resources.name.to_string(),
                    timeout: resources.timeout,
                    wanted: first_wanted(start),
                    is_observer,
                    since: TimeSource::Monotonic.now_ns(),
                },
                doorbell: self.doorbell_file.clone(),
                lock_memory: self.values.lock_memory,
                inbox: resources.inbox.clone(),
                requests: Box::new(self.requests()),
                notices: self.notices.clone(),
                key_source: self.keys.source().into(),
            };
            self.set_handler(
                &registration,
                Handler::ShmDiscovery(ShmDiscovery::new(subscriber, registration.clone())),
            )?;
        }
        self.follow_keys(&registration, &options.feeds, Role::Subscriber, &resources)?;
        Ok(Subscription::new(resources, SubscriberConfig { start, is_observer, recorder }))
    }

    fn journal(&self, options: Option<&JournalOptions>) -> Result<Option<Journal>, Error> {
        let mut journal = options.map(Journal::open).transpose()?;
        journal.iter_mut().for_each(|journal| journal.notices = self.notices.clone());
        Ok(journal)
    }

    /// From the control thread, which keeps off the polling cores and takes no signals.
    fn spawn(&self, tasks: Tasks) -> Result<JournalGuard, Error> {
        self.inbox.call(|_| tasks.spawn())?.map_err(Error::system("start a journal's threads"))
    }
}

//! The rows of a worker's publishers and subscribers.

use spinwire_dataplane::link::group::Role;
use spinwire_dataplane::multicast::{FeedState, SubscriberInfo};
use spinwire_dataplane::worker::Survey;

use super::content::{Feed, Subscriber};

pub fn rows(survey: &Survey) -> Vec<Feed> {
    let feed = |(place, state): (usize, &FeedState)| Feed {
        group: state.group.to_string(),
        role: if state.role == Role::Publisher { "publisher" } else { "subscriber" }.into(),
        encrypted: state.is_encrypted,
        name: state.name.as_deref().map(Into::into),
        term: state.term,
        next: state.next,
        lag: state.lag,
        repairs: state.repairs,
        replayed: state.replayed,
        blocked_ns: state.blocked,
        synced: state.synced,
        subscribers: survey
            .subscribers
            .iter()
            .filter(|it| it.0 == place)
            .map(|it| subscriber(&it.1))
            .collect(),
    };
    survey.feeds.iter().enumerate().map(feed).collect()
}

fn subscriber(info: &SubscriberInfo) -> Subscriber {
    Subscriber {
        id: format!("{:016x}", info.id),
        name: info.name.to_string(),
        link: info.link.to_string(),
        observer: info.is_observer,
        replaying: info.is_replaying,
        next: info.next,
        lag: info.lag,
        missed: info.missed,
        repairs: info.repairs,
        replayed: info.replayed,
        held_ns: info.held.as_nanos() as u64,
    }
}

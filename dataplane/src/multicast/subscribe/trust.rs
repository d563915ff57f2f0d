//! The key by which a subscriber speaks with a publisher on the network, and whether it believes it.

use std::sync::Arc;

use zerocopy::little_endian::U32;

use super::context::Context;
use crate::multicast::keys::SealingKey;
use crate::multicast::rejections::Rejection;
use crate::wire::Key;
use crate::wire::group::{Admission, Beacon, Certificate, Signature, name_from};
use crate::wire::journal::{Incarnation, Term};

pub struct Trust {
    /// The epoch key of our reports.
    pub key: SealingKey,
    /// The ids of the keys that it accepts.
    accepted: Vec<U32>,
    /// Set for good once none of those is ours.
    pub is_refused: bool,
    /// From its certificate. We ask for one while there is none.
    pub name: Option<Arc<str>>,
    pub incarnation: Incarnation,
    /// Whether the stream key came in a beacon after we last dropped a key.
    pub has_sound_stream_key: bool,
    /// An answer to a report up to this one is a recording, or from an earlier attempt.
    began_after: u64,
}

impl Trust {
    pub fn new(key: SealingKey, cx: &Context) -> Self {
        let (accepted, is_refused, name, incarnation) = Default::default();
        Self {
            key,
            accepted,
            is_refused,
            name,
            incarnation,
            has_sound_stream_key: true,
            began_after: cx.count,
        }
    }

    pub fn is_certified(&self) -> bool {
        self.name.is_some()
    }

    pub fn log_keys(&self, cx: &Context, latest: &Beacon) {
        if self.is_certified() {
            cx.control.log_key(self.incarnation.epoch, self.key.key);
            cx.control.log_key(self.incarnation.epoch, Key(latest.key));
        }
    }

    pub fn set_accepted(&mut self, ids: &[U32]) {
        ids.clone_into(&mut self.accepted);
    }

    /// Moves to another key if either end has dropped this one. Says whether it had to.
    pub fn choose_key(&mut self, cx: &Context, epoch: u64) -> bool {
        let mut common = cx.keys.iter().filter(|key| self.accepted.contains(&key.id().into()));
        if self.is_refused || common.clone().any(|key| key.id() == self.key.id) {
            return false;
        }
        match common.next() {
            Some(key) => self.key = SealingKey::of_epoch(&**key, epoch),
            None => self.is_refused = true,
        }
        true
    }

    /// We have dropped a key, whose holder may have made all that we know of the publisher.
    pub fn doubt(&mut self, cx: &Context) {
        (self.name, self.has_sound_stream_key, self.began_after) = (None, false, cx.count);
    }

    /// The one that answers a report of ours.
    pub fn ours<'a>(&self, cx: &Context, admissions: &'a [Admission]) -> Option<&'a Admission> {
        let counts = self.began_after + 1..=cx.count;
        admissions
            .iter()
            .find(|it| it.subscriber.get() == cx.id && counts.contains(&it.count.get()))
    }

    /// `body` came under [`Self::key`]. Most are for others, and not worth the check of their signature.
    pub fn on_certificate(
        &mut self,
        cx: &Context,
        epoch: u64,
        body: &[u8],
    ) -> Result<(), Rejection> {
        let parts = body.split_at_checked(size_of::<Signature>());
        let (signature, signed) = parts.ok_or(Rejection::Malformed)?;
        let (certificate, admissions) = Certificate::parse(signed).ok_or(Rejection::Malformed)?;
        if self.ours(cx, admissions).is_some() {
            let is_signed = cx.key(self.key.id).is_some_and(|key| key.is_signed(signed, signature));
            if !is_signed || certificate.epoch.get() != epoch {
                return Err(Rejection::BadSignature);
            }
            self.name = Some(name_from(&certificate.name));
            let (term, first) = (Term(certificate.term.get()), certificate.first.get());
            self.incarnation = Incarnation { term, epoch, first };
        }
        Ok(())
    }
}

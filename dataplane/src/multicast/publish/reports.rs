//! What a publisher makes of the datagrams at its port. Each may be anything at all.

use zerocopy::FromBytes;

use super::History;
use super::members::{MOST_MEMBERS, Members};
use super::repairs::Moment;
use super::replays::Replays;
use super::sender::{Requester, Sender};
use crate::base::{Control, MILLISECOND, Nanos, Request};
use crate::link::Destination;
use crate::multicast::rejections::Rejection;
use crate::wire::group::{CALL_LEN, Header, Keepalive, Kind, Report, key_list, open};
use crate::wire::journal::{Fetch, Term};

/// Holes of one report that are looked at.
const MOST_HOLES: usize = 64;
/// Callers with no key of ours get one answer in this time, between them.
const STRANGER_PAUSE: Nanos = 10 * MILLISECOND;

#[derive(Default)]
pub struct ReportReader {
    /// The publisher's age when the feeds were last found empty.
    pub drained_at: Nanos,
    answer_strangers_at: Nanos,
}

impl ReportReader {
    /// `from` is the address that a datagram by unicast came from.
    pub fn read(
        &mut self,
        (history, members, sender): (&History, &mut Members, &mut Sender),
        replays: Option<&mut Replays>,
        (feed, datagram, from): (usize, &mut [u8], Option<Destination>),
        control: &dyn Control,
    ) -> Result<(), Rejection> {
        let from = from.map(|it| (feed, it));
        let len = datagram.len();
        let (&header, body) = Header::parse(datagram).ok_or(Rejection::of_header(datagram))?;
        let is_call = header.kind() == Kind::CALL && len >= CALL_LEN;
        if !is_call && !matches!(header.kind(), Kind::REPORT | Kind::KEEPALIVE | Kind::FETCH) {
            return Err(Rejection::Malformed);
        }
        let (id, is_ours) = (header.key.get(), header.epoch() == sender.epoch);
        let answer = |sender: &mut Sender| {
            from.iter().for_each(|(feed, to)| sender.send_beacon_to(history, id, *feed, to));
        };
        let Some(entry) = sender.keys.find(id) else {
            let (theirs, _) = key_list(body).filter(|_| is_call).ok_or(Rejection::Forged)?;
            // It calls under each of its keys.
            if theirs.iter().any(|id| sender.keys.accepts(id.get())) {
                return Ok(());
            } else if sender.now >= self.answer_strangers_at {
                self.answer_strangers_at = sender.now + STRANGER_PAUSE;
                answer(sender);
            }
            return Err(Rejection::OtherKey);
        };
        let is_accepted = entry.is_accepted();
        let key =
            if is_ours { entry.epoch_key.key } else { entry.group_key.epoch_key(header.epoch()) };
        let body = open(&key, datagram).ok_or(Rejection::Forged)?;
        if header.kind() == Kind::KEEPALIVE {
            let keepalive = Keepalive::read_from_bytes(body).map_err(|_| Rejection::Malformed)?;
            (is_ours && is_accepted).then(|| members.on_keepalive(keepalive));
            return Ok(());
        } else if is_call || !is_ours {
            answer(sender);
            return Ok(());
        } else if header.kind() == Kind::FETCH {
            let parts = Fetch::parse(body).ok_or(Rejection::Malformed)?;
            let age = sender.age().saturating_sub(parts.0.beacon_age.get());
            let is_sound = is_accepted && age < members.liveness.patience();
            if let Some(replays) = replays.filter(|_| is_sound)
                && members.get(parts.0.subscriber.get()).is_some()
            {
                replays.on_fetch(sender, (feed, from.map(|it| it.1)), &header, parts, control);
            }
            return Ok(());
        }

        let (report, name, holes) = Report::parse(body).ok_or(Rejection::Malformed)?;
        // That stays true, however old the report is.
        if is_accepted && report.successor != 0 {
            members.successor = members.successor.max(Term(report.successor.get()));
        } else if !members.is_fresh(report, sender.age()) {
            answer(sender);
        } else if !is_accepted {
            members.on_dropped_key(report, history);
        } else if !members.add_remote(report, name, sender.feeds.link) {
            let text = format!("a publisher turns away subscribers beyond {MOST_MEMBERS}");
            control.request(Request::Notice(text));
        } else {
            if report.has(Report::WANTS_ENCRYPTION) && std::mem::take(&mut sender.is_clear) {
                let text = "a publisher encrypts from now on, as a subscriber wants that; \
                            `encryption = false` needs all the ends of a group";
                control.request(Request::Notice(text.into()));
            }
            let by = Requester {
                received: header.position.get(),
                unicast: from.as_ref().map(|_| report.subscriber.get()),
                asked_at: Moment { position: report.seen.get(), age: report.beacon_age.get() },
            };
            // The report may have waited ever since the feeds were last empty.
            let is_early = report.age.get() > self.drained_at;
            if report.has(Report::UNREACHABLE) {
                answer(sender);
            }
            if members.on_report(history, (&header, report), from, sender, is_early) {
                members
                    .get(report.subscriber.get())
                    .into_iter()
                    .for_each(|it| it.repairs += holes.len() as u64);
                let holes = holes.iter().take(MOST_HOLES);
                holes.for_each(|hole| sender.on_hole(history, members, hole, by));
            }
            if report.probe != 0 {
                sender.send_probes(members, report.probe.into(), by.unicast);
            }
        }
        Ok(())
    }
}

use std::time::Duration;

use spinwire::{
    Buffer, Cause, Completion, Envelope, Error, Event, Operation, Outcome, Selector, Status,
};

use crate::every_path;
use crate::support::{PATIENCE, Pair, accepted, counter, pattern, settings, until, with, worker};

impl Pair {
    /// The completion of one of `far`'s operations.
    fn far_end_of(&mut self, operation: Operation) -> Completion {
        let mut completion = None;
        self.until(|pair| {
            completion = pair.far.completion_of(operation);
            completion.is_some()
        });
        completion.unwrap()
    }

    fn receive(&mut self, selector: impl Into<Selector>, room: usize) -> Completion {
        let operation = self.far.post_receive(selector, vec![0; room]).unwrap();
        self.far_end_of(operation)
    }

    fn send(&mut self, envelope: impl Into<Envelope> + Copy, data: &[u8]) {
        self.until(|pair| accepted(pair.near.send_tagged(pair.to_far, envelope, data)));
    }

    /// Polls until all that was sent waits at the far end.
    fn settle(&mut self) {
        self.until(|pair| {
            let progress = pair.near.progress(pair.to_far);
            progress.handled == progress.sent
        });
    }
}

fn status(completion: &Completion) -> Status {
    match completion.outcome {
        Outcome::Received(status) => status,
        ref other => panic!("{other:?}"),
    }
}

#[test]
fn eager_and_rendezvous_messages_never_overtake_each_other() {
    let sizes = [300_000, 0, 8, 40_000, 24, 25, 2 << 20, 32_768, 1, 70_000];
    for (settings, expected) in
        every_path().into_iter().flat_map(|path| [(path.clone(), true), (path, false)])
    {
        let mut pair = Pair::new(settings);
        let post =
            |pair: &mut Pair| sizes.map(|_| pair.far.post_receive(5, vec![0; 2 << 20]).unwrap());
        let posted = expected.then(|| post(&mut pair));
        for (index, len) in sizes.into_iter().enumerate() {
            pair.send(Envelope::new(5).immediate(u64::MAX - index as u64), &pattern(index, len));
        }
        pair.settle();
        for (index, operation) in posted.unwrap_or_else(|| post(&mut pair)).into_iter().enumerate()
        {
            let completion = pair.far_end_of(operation);
            let Status { source, tag, immediate, .. } = status(&completion);
            assert_eq!((source, tag, immediate), (pair.to_near, 5, u64::MAX - index as u64));
            assert!(completion.data() == pattern(index, sizes[index]));
        }
    }
}

#[test]
fn try_receive_takes_only_what_is_here_and_fits() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        let sizes = [0, 24, 25, 5000, 300_000];
        sizes.into_iter().for_each(|len| pair.send(len as u64, &pattern(1, len)));
        pair.settle();
        for len in sizes.into_iter().rev() {
            let (tag, mut room) = (len as u64, vec![0; len + 1]);
            if len > 0 {
                assert_eq!(pair.far.try_receive(tag, &mut room[..len - 1]), None);
            }
            match pair.far.try_receive(tag, &mut room) {
                Some(status) => assert!(status.tag == tag && room[..status.len] == pattern(1, len)),
                None => assert_eq!(status(&pair.receive(tag, len)).len, 300_000),
            }
            assert_eq!(pair.far.probe(tag), None);
        }
        assert_eq!(counter(&mut pair.far, "unexpected_bytes"), 0);
    }
}

#[test]
fn coalesced_sends_share_packets_and_leave_though_no_poll_comes() {
    let mut pair = Pair::new(settings("udp"));
    pair.near.coalesce_sends().unwrap();
    let window = |pair: &mut Pair, polls: bool| {
        let before = counter(&mut pair.near, "packets_sent");
        for tag in 0..64 {
            while !accepted(pair.near.send_tagged(pair.to_far, tag, &[])) {
                pair.near.poll();
                pair.far.poll();
            }
        }
        if polls {
            pair.settle();
        }
        for tag in 0..64 {
            let received = pair.far.receive(Selector::any(), Vec::new(), PATIENCE).unwrap();
            assert_eq!(status(&received).tag, tag);
        }
        counter(&mut pair.near, "packets_sent") - before
    };
    // Counted and not timed, since a busy host spoils many of them.
    let mut tries = 0..2000;
    while counter(&mut pair.near, "coalescing_timeouts") < 3 {
        while !(0..10).all(|_| window(&mut pair, true) <= 8) {
            assert!(tries.next().is_some(), "windows do not share packets");
        }
        window(&mut pair, false);
        assert!(tries.next().is_some(), "the alarm does not send what is held");
    }
}

#[test]
fn large_messages_take_the_path_that_is_allowed() {
    for (settings, direct) in every_path().into_iter().zip([1, 0, 0]) {
        let mut pair = Pair::new(settings);
        pair.send(0, &pattern(0, 1 << 20));
        assert!(pair.receive(0, 1 << 20).data() == pattern(0, 1 << 20));
        assert_eq!(counter(&mut pair.far, "transfers_direct"), direct);
        assert_eq!(counter(&mut pair.far, "transfers_pipelined"), 1 - direct);
    }
}

#[test]
fn a_direct_copy_starts_at_its_threshold() {
    let mut pair = Pair::new(settings("shm"));
    for (len, counts) in [((192 << 10) - 1, [0, 1, 0]), (192 << 10, [1, 1, 0])] {
        pair.send(0, &pattern(0, len));
        assert!(pair.receive(0, len).data() == pattern(0, len));
        let names = ["transfers_direct", "transfers_pipelined", "direct_copy_refused"];
        assert_eq!(names.map(|name| counter(&mut pair.far, name)), counts);
    }
}

#[test]
fn context_source_and_mask_select() {
    let mut pair = Pair::new(settings("shm"));
    let own = pair.far.address();
    let itself = pair.far.peer(&own).unwrap();
    pair.send(Envelope::new(0xAB).context(1), b"other context");
    pair.send(0xAB, b"from near");
    pair.send(0xAC, b"masked");
    pair.settle();
    pair.far.send_tagged(itself, 0xAB, &pattern(0, 100_000)).unwrap();
    assert!(
        pair.receive(Selector::new(0xAB).source(itself), 100_000).data() == pattern(0, 100_000)
    );
    assert_eq!(pair.receive(Selector::new(0xA0).ignore(0xC), 64).data(), b"masked");
    assert_eq!(pair.receive(Selector::any(), 64).data(), b"from near");
    assert_eq!(pair.receive(Selector::any().context(1), 64).data(), b"other context");
}

#[test]
fn truncation_gives_the_true_length_and_harms_no_later_message() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        for (len, room) in [(100, 10), (500_000, 100_000), (500_000, 0)] {
            pair.send(1, &pattern(1, len));
            pair.send(1, b"next");
            let completion = pair.receive(1, room);
            assert!(matches!(completion.outcome, Outcome::Truncated(status) if status.len == len));
            assert!(completion.data() == pattern(1, room));
            assert_eq!(pair.receive(1, 4).data(), b"next");
        }
    }
}

#[test]
fn a_synchronous_send_waits_for_its_match() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        let send =
            pair.near.post_send(pair.to_far, Envelope::new(1).synchronous(), Vec::new()).unwrap();
        pair.settle();
        assert!(pair.near.completion_of(send).is_none());
        assert_eq!(status(&pair.receive(1, 8)).len, 0);
        assert_eq!(pair.near.wait(send, PATIENCE).unwrap().outcome, Outcome::Sent);
        assert!(matches!(pair.near.wait(send, PATIENCE), Err(Error::UnknownOperation)));
    }
}

#[test]
fn probe_leaves_a_message_and_claim_takes_it() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        assert_eq!(pair.far.probe(1), None);
        pair.send(1, &pattern(0, 90_000));
        pair.send(1, b"second");
        pair.settle();
        assert_eq!(pair.far.probe(1).unwrap().len, 90_000);
        let claim = pair.far.claim(1).unwrap();
        assert_eq!(pair.receive(1, 64).data(), b"second");
        let room = vec![0; claim.status().len];
        let operation = pair.far.post_claimed(claim, room).unwrap();
        assert!(pair.far_end_of(operation).data() == pattern(0, 90_000));
    }
}

#[test]
fn a_dropped_claim_discards_its_message_and_frees_its_sender() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        pair.send(1, b"inline");
        pair.send(1, &pattern(0, 1000));
        let large = pair.near.post_send(pair.to_far, 1, pattern(0, 90_000)).unwrap();
        pair.send(1, b"kept");
        pair.settle();
        drop([(); 3].map(|()| pair.far.claim(1).unwrap()));
        pair.until(|pair| {
            let ended = pair.near.completion_of(large);
            ended.inspect(|ended| assert_eq!(ended.outcome, Outcome::Sent)).is_some()
        });
        assert_eq!(counter(&mut pair.far, "unexpected_bytes"), 0);
        assert_eq!(pair.receive(1, 64).data(), b"kept");
        assert!(pair.far.next_completion().is_none());
    }
}

#[test]
fn a_cancel_wins_or_loses_against_a_match_with_one_completion() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        let cancelled = pair.far.post_receive(1, vec![7; 4]).unwrap();
        let matched = pair.far.post_receive(1, vec![0; 4 << 20]).unwrap();
        assert!(pair.far.cancel(cancelled) && !pair.far.cancel(cancelled));
        pair.send(1, &pattern(0, 4 << 20));
        pair.settle();
        assert!(!pair.far.cancel(matched));
        assert!(pair.far_end_of(matched).data() == pattern(0, 4 << 20));
        let completion = pair.far.next_completion().unwrap();
        assert_eq!((completion.outcome, completion.buffer), (Outcome::Cancelled, vec![7; 4]));
        assert!(pair.far.next_completion().is_none());
    }
}

#[test]
#[expect(unsafe_code, reason = "the borrowed forms are what is tested")]
fn gathered_buffers_count_as_one() {
    for (settings, len) in
        every_path().into_iter().flat_map(|path| [(path.clone(), 900), (path, 300_000)])
    {
        let mut pair = Pair::new(settings);
        let (mut from, mut to) = (pattern(0, len), vec![0; len]);
        let backwards = |bytes: &mut [u8], each| {
            // SAFETY: both vectors outlive the completions, and are left alone until then.
            unsafe {
                Buffer::gathered(
                    bytes.rchunks_mut(each).map(|piece| (piece.as_mut_ptr(), piece.len())),
                )
            }
        };
        let send = pair.near.post_send(pair.to_far, 0, backwards(&mut from, len / 3)).unwrap();
        let receive = pair.far.post_receive(0, backwards(&mut to, len / 50)).unwrap();
        assert_eq!(status(&pair.far_end_of(receive)).len, len);
        pair.near.wait(send, PATIENCE).unwrap();
        assert!(to.rchunks(len / 50).flatten().eq(from.rchunks(len / 3).flatten()));
    }
}

#[test]
fn past_the_cap_on_bytes_only_headers_wait_and_the_program_still_finishes() {
    const COUNT: u64 = 8000;
    for settings in every_path() {
        let mut pair = Pair::new(with(settings, &[("unexpected_bytes", "2MiB")]));
        (0..COUNT).for_each(|tag| pair.send(tag, &pattern(tag as usize, 1024)));
        pair.settle();
        assert_eq!(counter(&mut pair.far, "unexpected_messages"), COUNT);
        assert!((1 << 20..=2 << 20).contains(&counter(&mut pair.far, "unexpected_bytes")));
        for tag in (0..COUNT).rev() {
            assert!(pair.receive(tag, 1024).data() == pattern(tag as usize, 1024));
        }
        assert_eq!(counter(&mut pair.far, "unexpected_bytes"), 0);
    }
}

#[test]
fn at_the_cap_on_headers_the_heaviest_sender_is_named_and_others_go_on() {
    for settings in every_path() {
        let mut pair = Pair::new(with(settings.clone(), &[("unexpected_messages", "1024")]));
        let mut sent = 0;
        pair.until(|pair| {
            while accepted(pair.near.send_tagged(pair.to_far, sent, b"flood")) {
                sent += 1;
            }
            matches!(pair.far.next_event(), Some(Event::UnexpectedFull { heaviest, setting: "unexpected_messages", .. }) if heaviest == pair.to_near)
        });
        // A sixteenth is kept for other senders.
        assert_eq!(counter(&mut pair.far, "unexpected_messages"), 960);
        assert_eq!(counter(&mut pair.far, "unexpected_heaviest_peer"), pair.to_near.index() as u64);

        let mut other = worker(settings);
        let to_far = other.connect(&pair.far.address()).unwrap();
        let operation = pair.far.post_receive(u64::MAX, vec![0; 8]).unwrap();
        other.send_tagged(to_far, u64::MAX, b"other").unwrap();
        assert_eq!(pair.far_end_of(operation).data(), b"other");
        (0..sent).for_each(|tag| assert_eq!(status(&pair.receive(Selector::any(), 8)).tag, tag));
    }
}

/// Sends each when the one before has completed, as `MPI_Send` does, and says how many did before `ends`.
fn send_in_turn(pair: &mut Pair, count: u64, len: usize, ends: fn(&mut Pair) -> bool) -> u64 {
    let (mut done, mut pending) = (0, None);
    pair.until(|pair| {
        pending = pending
            .or_else(|| pair.near.post_send(pair.to_far, done, pattern(done as usize, len)).ok());
        done += u64::from(pending.take_if(|it| pair.near.completion_of(*it).is_some()).is_some());
        done == count || ends(pair)
    });
    done
}

#[test]
fn with_overflow_a_receive_reaches_the_message_behind_either_cap() {
    let caps = [(("unexpected_messages", "1024"), 8), (("unexpected_bytes", "2MiB"), 1024)];
    for (settings, (cap, len)) in
        every_path().into_iter().flat_map(|it| caps.map(|cap| (it.clone(), cap)))
    {
        let mut pair = Pair::new(with(settings, &[cap, ("unexpected_overflow", "16MiB")]));
        send_in_turn(&mut pair, 5000, len, |_| false);
        for tag in (0..5000).rev() {
            assert!(pair.receive(tag, len).data() == pattern(tag as usize, len));
        }
        assert!(
            !std::iter::from_fn(|| pair.far.next_event())
                .any(|it| matches!(it, Event::UnexpectedFull { .. }))
        );
    }
}

#[test]
fn overflow_releases_a_small_send_that_large_and_synchronous_ones_follow() {
    for settings in every_path() {
        let limits = [("unexpected_bytes", "1MiB"), ("unexpected_overflow", "16MiB")];
        let mut pair = Pair::new(with(settings, &limits));
        let followers = [(Envelope::new(1), 40_000), (Envelope::new(1).synchronous(), 0)];
        for number in 0..400 {
            let [small, _] =
                [(Envelope::new(0), 4000), followers[number % 2]].map(|(envelope, len)| {
                    let mut posted = None;
                    pair.until(|pair| {
                        posted =
                            pair.near.post_send(pair.to_far, envelope, pattern(number, len)).ok();
                        posted.is_some()
                    });
                    posted.unwrap()
                });
            pair.until(|pair| pair.near.completion_of(small).is_some());
        }
        for number in 0..400 {
            for (tag, len) in [(0, 4000), (1, followers[number % 2].1)] {
                assert!(pair.receive(tag, len).data() == pattern(number, len));
            }
        }
    }
}

#[test]
fn overflow_ends_at_its_limit_and_names_it() {
    for settings in every_path() {
        let limits = [("unexpected_bytes", "2MiB"), ("unexpected_overflow", "4MiB")];
        let mut pair = Pair::new(with(settings, &limits));
        let sent = send_in_turn(&mut pair, u64::MAX, 1024, |pair| {
            matches!(
                pair.far.next_event(),
                Some(Event::UnexpectedFull { setting: "unexpected_overflow", .. })
            )
        });
        assert!((3 << 20..=6 << 20).contains(&counter(&mut pair.far, "unexpected_bytes")));
        (0..=sent)
            .for_each(|tag| assert_eq!(status(&pair.receive(Selector::any(), 1024)).tag, tag));
    }
}

#[test]
fn a_program_that_is_not_polling_gets_no_overflow() {
    let limits = [("unexpected_messages", "1024"), ("unexpected_overflow", "16MiB")];
    let mut pair = Pair::new(with(settings("shm"), &limits));
    (0..2000).for_each(|tag| _ = pair.near.send_tagged(pair.to_far, tag, b"flood").unwrap());
    let rescues = counter(&mut pair.far, "rescues");
    until(|| pair.near.poll() == 0 && pair.near.progress(pair.to_far).handled >= 960);
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(pair.near.progress(pair.to_far).handled, 960);
    assert!(counter(&mut pair.far, "rescues") > rescues);
    assert_eq!(pair.receive(1999, 8).data(), b"flood");
}

#[test]
fn an_abort_ends_each_operation_once_at_both_ends() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        let send = pair.near.post_send(pair.to_far, 1, vec![1; 100_000]).unwrap();
        let directed =
            pair.far.post_receive(Selector::new(2).source(pair.to_near), vec![2; 8]).unwrap();
        let open = pair.far.post_receive(3, vec![3; 8]).unwrap();
        pair.settle();
        pair.near.abort(pair.to_far);

        let failed = |completion: Completion| match completion.outcome {
            Outcome::Failed(failure) => (failure.cause(), completion.buffer.len()),
            other => panic!("{other:?}"),
        };
        assert_eq!(failed(pair.near.completion_of(send).unwrap()), (Cause::Aborted, 100_000));
        assert_eq!(failed(pair.far_end_of(directed)), (Cause::Dropped, 8));
        assert_eq!(pair.far.probe(1), None);
        assert!(pair.far.next_completion().is_none() && pair.far.cancel(open));
    }
}

#[test]
fn blocking_calls_finish_or_time_out() {
    for settings in every_path() {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings);
        assert!(matches!(
            far.receive(1, vec![0; 8], Duration::from_millis(5)),
            Err(Error::TimedOut(_))
        ));
        let sender = std::thread::spawn(move || {
            let buffer = near.send_blocking(to_far, 1, pattern(0, 5 << 20), PATIENCE).unwrap();
            near.close(to_far, PATIENCE).unwrap();
            buffer
        });
        let received = far.receive(1, vec![0; 5 << 20], PATIENCE).unwrap();
        assert!(received.buffer == sender.join().unwrap());
    }
}

#[test]
fn a_large_message_that_is_lost_with_its_sender_is_not_passed_over() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        pair.send(7, &pattern(0, 100_000));
        pair.send(7, b"second");
        pair.settle();
        let Pair { mut near, mut far, to_far, .. } = pair;
        near.abort(to_far);
        crate::support::until(|| {
            let event = far.wait_event(PATIENCE).unwrap();
            matches!(event, Event::Down { failure, .. } if failure.cause() == Cause::Dropped)
        });
        assert!(matches!(far.receive(7, vec![0; 8], PATIENCE), Err(Error::Failed(_))));
        assert_eq!(far.receive(7, vec![0; 8], PATIENCE).unwrap().data(), b"second");
    }
}

#[test]
fn a_blocking_send_that_times_out_says_whether_it_is_under_way() {
    let mut pair = Pair::new(settings("shm"));
    let unmatched = pair.near.send_blocking(pair.to_far, 1, vec![1; 100_000], Duration::ZERO);
    let Err(Error::Unfinished(operation)) = unmatched else { panic!("not under way") };
    pair.receive(1, 100_000);
    assert_eq!(pair.near.wait(operation, PATIENCE).unwrap().outcome, Outcome::Sent);

    while accepted(pair.near.send(pair.to_far, 0, b"")) {}
    let refused = pair.near.send_blocking(pair.to_far, 1, vec![2; 1000], Duration::ZERO);
    assert!(matches!(refused, Err(Error::NotSent(rejected)) if rejected.buffer == [2; 1000]));
}

#[test]
fn a_caller_that_polls_learns_what_is_handled_and_what_is_in_doubt() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        let taken = pair.near.send_tagged(pair.to_far, 1, b"waits for a match").unwrap();
        pair.until(|pair| pair.near.is_handled(pair.to_far, taken).unwrap());

        let stuck = pair.near.send(pair.to_far, 9, b"has no handler").unwrap();
        pair.until(|pair| matches!(pair.far.next_event(), Some(Event::Unhandled { .. })));
        assert_eq!(pair.near.is_handled(pair.to_far, stuck), Ok(false));

        pair.near.abort(pair.to_far);
        assert_eq!(pair.near.is_handled(pair.to_far, taken), Ok(true));
        assert_eq!(pair.near.is_handled(pair.to_far, stuck).unwrap_err().cause(), Cause::Aborted);
    }
}

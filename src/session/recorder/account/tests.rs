//! Accounts of made-up threads, with looks 10 ms apart.

use super::*;
use crate::model::MILLISECOND;
use crate::unwind::End;

const SPACING: Spacing = Spacing {
    looks: 10 * MILLISECOND,
    running: 10 * MILLISECOND,
    misses_brief_threads: false,
};
const NAP: SleepSite = SleepSite {
    stack: StackId(7),
    state: State::QUEUED,
};

fn look(
    account: &mut Account,
    at_ms: u64,
    [running_ms, queued_ms, runs]: [u64; 3],
    look: Look,
    switched: Option<Switched>,
) {
    let schedule = Schedule {
        running_ns: running_ms * MILLISECOND,
        queued_ns: queued_ms * MILLISECOND,
        runs,
    };
    let reading = Reading {
        at: at_ms * MILLISECOND,
        schedule: Some(schedule),
        in_kernel: None,
        switched,
    };
    let last_tick = reading.at.saturating_sub(SPACING.looks);
    account.look(&reading, look, SPACING, last_tick);
}

/// Running, waiting for a CPU, and blocked.
fn pooled_ms(account: &Account) -> [u64; 3] {
    let pools = &account.pools;
    let queued = pools.queued.time() + pools.woken.time() + pools.after_sleep.time();
    [pools.running.time(), queued, pools.blocked.time()].map(|time| time / MILLISECOND)
}

#[test]
fn a_wait_for_a_cpu_shows_before_it_is_booked_and_is_never_called_blocked() {
    let mut account = Account::new(Origin::Old, 0);
    for tick in 0..=30 {
        look(&mut account, 10 * tick, [500, 500, 9], Look::Runnable, None);
    }
    assert_eq!(pooled_ms(&account), [0, 290, 0]);

    // The wait had begun 100 ms before the run.
    look(&mut account, 310, [504, 906, 10], Look::Runnable, None);
    assert_eq!(pooled_ms(&account), [4, 306, 0]);
}

#[test]
fn sleeps_that_no_look_finds_are_still_measured() {
    let mut account = Account::new(Origin::Old, 0);
    for tick in 0..=100 {
        let totals = [6 * tick, tick, 1 + 50 * tick];
        look(&mut account, 10 * tick, totals, Look::Runnable, None);
    }
    account.close(1000 * MILLISECOND);

    let [running, queued, blocked] = pooled_ms(&account);
    assert!(running.abs_diff(600) < 20 && queued.abs_diff(100) < 20 && blocked.abs_diff(300) < 20);
    assert!((998..=1000).contains(&(running + queued + blocked)));
}

#[test]
fn a_long_sleep_keeps_its_start_and_ends_where_the_wait_for_a_cpu_begins() {
    let ms = |time: u64| time * MILLISECOND;
    let mut account = Account::new(Origin::Born(0), 0);
    let asleep = Switched {
        activity: Activity::Asleep,
        since: ms(3),
        ..Switched::default()
    };

    let fell_asleep = Some(Switched {
        running: ms(3),
        asleep: ms(7),
        ..asleep
    });
    look(&mut account, 10, [3, 0, 1], Look::Blocked(NAP), fell_asleep);
    let slept_on = Some(Switched {
        asleep: ms(10),
        ..asleep
    });
    look(&mut account, 20, [3, 0, 1], Look::Unchanged, slept_on);
    assert_eq!(account.episode().map(|episode| episode.since), Some(ms(3)));

    let woken = Switched {
        asleep: ms(228),
        running: ms(2),
        wakes: 1,
        woke: Some(ms(248)),
        since: ms(248),
        ..Switched::default()
    };
    look(&mut account, 250, [3, 45, 2], Look::Runnable, Some(woken));
    let [EndedEpisode { episode, until }] = account.ended_episodes[..] else {
        panic!("not one episode: {:?}", account.ended_episodes);
    };
    assert_eq!((episode.since, until), (ms(3), ms(203)));
    assert_eq!(
        (pooled_ms(&account), account.pools.after_sleep.time()),
        ([3, 45, 0], ms(45))
    );
}

#[test]
fn time_without_a_sample_has_no_stack() {
    let mut account = Account::new(Origin::Old, 0);
    for tick in 0..=20 {
        let totals = [10 * tick, 0, 1];
        look(&mut account, 10 * tick, totals, Look::Runnable, None);
    }
    account.add_sample(StackId(3), 5 * MILLISECOND, 1, Purpose::Running);

    let per_sample = Pools::usual_time_per_sample(SPACING);
    let pools = &mut account.pools;
    let placed = pools.settle(SPACING, per_sample, 200 * MILLISECOND, Settlement::Final);
    let lengths: Vec<_> = placed
        .iter()
        .map(|time| (time.stack, time.length / MILLISECOND))
        .collect();
    assert_eq!(lengths, [(Ok(StackId(3)), 60), (Err(End::NotSampled), 140)]);
}

/// The milliseconds that each stack gets in one state, once all is settled.
fn placed_ms(account: &mut Account, state: State) -> Vec<(Result<StackId, End>, u64)> {
    let per_sample = Pools::usual_time_per_sample(SPACING);
    let mut placed = account
        .pools
        .settle(SPACING, per_sample, 0, Settlement::Final);
    placed.retain(|time| time.state == Some(state));
    placed.sort_by_key(|time| time.length);

    let in_ms = |time: &PlacedTime| (time.stack, time.length / MILLISECOND);
    placed.iter().map(in_ms).collect()
}

#[test]
fn a_wait_for_a_cpu_while_we_were_away_gets_no_stack() {
    let mut account = Account::new(Origin::Old, 0);
    look(&mut account, 0, [1, 0, 1], Look::Runnable, None);
    look(&mut account, 10, [7, 4, 2], Look::Runnable, None);
    account.add_sample(StackId(1), 0, 1, Purpose::Runnable);

    let mut absence = Absence::default();
    absence.add_tick(10 * MILLISECOND..320 * MILLISECOND, SPACING);
    account.note_absence(&absence, &Reading::default());
    look(&mut account, 320, [17, 304, 3], Look::Runnable, None);

    assert_eq!(
        placed_ms(&mut account, State::QUEUED),
        [(Ok(StackId(1)), 4), (Err(End::NotSampled), 300)]
    );
}

#[test]
fn cpu_time_that_no_switch_shows_goes_to_the_call_that_slept() {
    let mut account = Account::new(Origin::Born(0), 0);
    account.add_sample(StackId(1), 0, 1, Purpose::Running);
    account.pools.blocked.add_sample(NAP, 0, 1);

    let switched = Switched {
        running: 14 * MILLISECOND,
        asleep: 6 * MILLISECOND,
        wakes: 200,
        ..Switched::default()
    };
    look(
        &mut account,
        20,
        [20, 0, 200],
        Look::Runnable,
        Some(switched),
    );

    // Of the 6 ms, 1 is the work of the wakers.
    assert_eq!(
        placed_ms(&mut account, State::RUNNING),
        [(Ok(NAP.stack), 5), (Ok(StackId(1)), 15)]
    );
}

#[test]
fn the_time_before_the_first_look_is_divided_like_the_time_after_it() {
    // Each waits for a CPU throughout. One has never run, and the other has never had to wait.
    for totals in [[0, 0, 0], [60_000, 0, 9]] {
        for last_tick in [6, 30] {
            let mut account = Account::new(Origin::Old, 0);
            for tick in 3..=last_tick {
                look(&mut account, 10 * tick, totals, Look::Runnable, None);
            }
            account.close(10 * last_tick * MILLISECOND);
            assert_eq!(pooled_ms(&account), [0, 10 * last_tick, 0]);
        }
    }
}

/// Every look finds the thread able to run, and the scheduler books 6 ms in 10.
#[test]
fn time_that_is_not_booked_counts_as_stolen_as_far_as_the_machine_says_so() {
    for (ratio, expected_ms) in [(0.0, 0), (0.25, 150), (5.0, 400)] {
        let mut account = Account::new(Origin::Old, 0);
        for tick in 0..=100 {
            let totals = [6 * tick, 0, 1];
            look(&mut account, 10 * tick, totals, Look::Runnable, None);
            account.note_steal(ratio);
        }

        let stolen_ms = account.pools.stolen.time() / MILLISECOND;
        assert!(
            stolen_ms.abs_diff(expected_ms) <= 20,
            "{ratio}: {stolen_ms}"
        );
    }
}

#[test]
fn the_wait_for_a_cpu_after_a_stop_is_where_the_thread_was_stopped() {
    let mut account = Account::new(Origin::Old, 0);
    look(&mut account, 0, [0, 0, 1], Look::Runnable, None);
    account.add_stop(StackId(3), 0, MILLISECOND, 0);
    look(&mut account, 10, [6, 3, 2], Look::Runnable, None);

    assert_eq!(account.pools.held.time(), 4 * MILLISECOND);
    assert_eq!(account.pools.queued.time(), 0);
}

#[test]
fn a_wait_after_a_stop_that_outlasts_a_look_is_placed_by_its_length() {
    let mut account = Account::new(Origin::Old, 0);
    look(&mut account, 0, [0, 0, 1], Look::Runnable, None);
    account.add_stop(StackId(3), 0, MILLISECOND, 0);
    look(&mut account, 3, [0, 0, 1], Look::Unchanged, None);
    look(&mut account, 10, [6, 3, 2], Look::Runnable, None);

    assert_eq!(account.pools.held.time(), 4 * MILLISECOND);
    assert!(!account.pools.queued.has_samples());
}

#[test]
fn a_stop_after_which_the_thread_ran_at_once_gets_none_of_its_later_waits() {
    let mut account = Account::new(Origin::Old, 0);
    look(&mut account, 0, [0, 0, 1], Look::Runnable, None);
    account.add_stop(StackId(3), 0, MILLISECOND, 0);
    account.note_wait_after_stop(Some(0));
    look(&mut account, 10, [5, 4, 3], Look::Runnable, None);

    assert_eq!(account.pools.held.time(), MILLISECOND);
    assert_eq!(account.pools.queued.time(), 4 * MILLISECOND);
}

#[test]
fn a_stop_gets_the_wait_of_a_thread_whose_cpu_our_tick_has_taken() {
    let mut account = Account::new(Origin::Old, 0);
    look(&mut account, 0, [0, 0, 1], Look::Runnable, None);
    account.add_stop(StackId(3), 0, MILLISECOND, 6 * MILLISECOND);
    look(&mut account, 20, [10, 9, 4], Look::Runnable, None);

    assert_eq!(account.pools.held.time(), 10 * MILLISECOND);
    assert_eq!(account.pools.queued.time(), 0);
}

#[test]
fn stolen_time_is_where_stops_were_slow() {
    let mut account = Account::new(Origin::Old, 0);
    look(&mut account, 0, [0, 0, 1], Look::Runnable, None);
    account.add_stop(StackId(1), 0, MILLISECOND / 20, 0);
    account.add_stop(StackId(2), 0, 2 * MILLISECOND, 0);

    let samples = account.pools.stolen.places();
    assert!(samples[1].weight > 100 * samples[0].weight, "{samples:?}");
}

//! Each kind of cause, and each thing that only looks like one.

mod fleet;
mod rates;

use super::source::State;
use super::{By, Status, words};
use crate::spans::Spans;
use fleet::{Fleet, MILLISECOND, seconds};

const SOLVER: [(&str, f64); 4] = [
    ("main;step;relax", 3000.0),
    ("main;step;residual;libm.so.6:sqrt", 1500.0),
    ("main;step;exchange;libc.so.6:memcpy", 1000.0),
    ("main;log", 500.0),
];
const IN_MPI: &str = "main;step;libmpi.so.40:PMPI_Allreduce;mca_btl_vader.so:mca_btl_vader.so+0x51";

/// The findings must be the same with every seed.
#[track_caller]
fn check(size: usize, change: impl Fn(&mut Fleet), expected: &[&str]) {
    check_fleet(Fleet::new(size, &SOLVER), change, expected);
}

#[track_caller]
fn check_fleet(mut fleet: Fleet, change: impl Fn(&mut Fleet), expected: &[&str]) {
    change(&mut fleet);
    for seed in 0..10 {
        fleet.seed = seed;
        let mut found = fleet.findings();
        found.sort();
        assert_eq!(found, expected, "seed {seed}");
    }
}

fn others_wait(fleet: &mut Fleet, late: usize, samples: f64) {
    (0..fleet.members.len()).filter(|it| *it != late).for_each(|it| fleet.add(it, IN_MPI, samples));
}

fn verdict(fleet: &Fleet) -> (Status, String) {
    words::verdict(&fleet.judge(), &[], By::Node, 0)
}

#[test]
fn an_extra_function_is_one_finding_however_it_is_built() {
    let extra = |stacks: &'static [&str]| {
        move |fleet: &mut Fleet| {
            stacks.iter().for_each(|stack| fleet.add(1, stack, 2000.0 / stacks.len() as f64));
            others_wait(fleet, 1, 2000.0);
        }
    };
    for size in [2, 3, 4, 40] {
        check(size, extra(&["main;step;check;verify"]), &["1 Extra verify"]);
    }
    check(4, extra(&["main;save;compress", "main;save;encode"]), &["1 Extra save"]);
    check(4, extra(&["main;save;libc.so.6:write;[kernel]:copy_page"]), &["1 Extra save"]);
    // It is not the fault of a helper that everyone calls.
    check(4, extra(&["main;redo;relax"]), &["1 Extra redo"]);
}

#[test]
fn the_same_function_doing_more_is_named_at_its_depth() {
    check(4, |fleet| fleet.scale(2, "relax", 1.5), &["2 More relax"]);
    check(4, |fleet| fleet.scale(2, "exchange", 3.0), &["2 More exchange"]);
    let nested = [("main;a;a1", 1500.0), ("main;a;a2", 1500.0), ("main;b", 3000.0)];
    check_fleet(Fleet::new(4, &nested), |fleet| fleet.scale(0, ";a;", 2.0), &["0 More a"]);
    for alone in [&[("main;a", 5000.0)][..], &[("main;a", 4400.0), ("main;b", 600.0)]] {
        check_fleet(Fleet::new(4, alone), |fleet| fleet.scale(0, ";a", 1.5), &["0 More a"]);
    }
}

#[test]
fn two_causes_are_two_findings() {
    let both = |fleet: &mut Fleet| {
        fleet.add(3, "main;save", 1500.0);
        fleet.scale(3, "residual", 2.0);
    };
    check(8, both, &["3 Extra save", "3 More residual"]);
    let on_a_slow_node = |fleet: &mut Fleet| {
        fleet.scale(3, "", 1.5);
        fleet.add(3, "main;save", 1500.0);
    };
    check(8, on_a_slow_node, &["3 Extra save", "3 Slower step"]);
}

#[test]
fn a_member_that_is_slower_in_everything_gets_one_finding() {
    for (size, factor) in [(2, 1.5), (4, 1.25), (4, 3.0), (100, 1.25)] {
        check(size, |fleet| fleet.scale(1, "", factor), &["1 Slower step"]);
    }
    let shared = [("main;a;burn", 2500.0), ("main;b;burn", 2500.0)];
    check_fleet(Fleet::new(4, &shared), |fleet| fleet.scale(1, "", 1.5), &["1 Slower burn"]);
    let diffuse = Vec::from_iter((0..100).map(|it| (format!("main;f{it}"), 50.0)));
    check_fleet(Fleet::new(4, &diffuse), |fleet| fleet.scale(1, "", 1.5), &["1 Slower main"]);
    check_fleet(
        Fleet::new(4, &diffuse),
        |fleet| fleet.add(1, "main;save", 2000.0),
        &["1 Extra save"],
    );
}

#[test]
fn half_of_a_fleet_can_be_slow() {
    let slow = |fleet: &mut Fleet| [2, 3].into_iter().for_each(|it| fleet.scale(it, "", 1.5));
    check(4, slow, &["2 Slower step", "3 Slower step"]);
}

#[test]
fn a_member_that_sleeps_is_known_by_the_others_waiting() {
    check(4, |fleet| others_wait(fleet, 2, 3000.0), &["2 Blocked -"]);
    let measured = |fleet: &mut Fleet| {
        others_wait(fleet, 2, 3000.0);
        (0..4).for_each(|it| {
            fleet.add_during(it, State::Blocked, "libpmix.so.2:progress", 10_000.0, 0..10)
        });
        fleet.add_during(
            2,
            State::Blocked,
            "main;load;libc.so.6:read;[kernel]:schedule",
            3000.0,
            0..10,
        );
    };
    check(4, measured, &["2 Blocked load"]);
    // Without privileges a wait has no stack, and each rank has two idle helper threads.
    // Other work on the node adds the same time in the run queue to every rank.
    for crowding in [0.0, 5500.0] {
        let others_yield = |fleet: &mut Fleet| {
            (0..4).for_each(|it| fleet.add(it, IN_MPI, 25.0));
            for (member, queued) in [4000.0, 4000.0, 1000.0, 4000.0].into_iter().enumerate() {
                let mut add =
                    |state, ms| fleet.add_during(member, state, "[unknown]:[unknown]", ms, 0..10);
                add(State::Queued, queued + crowding);
                add(State::Blocked, 24_000.0 - queued);
            }
        };
        check(4, others_yield, &["2 Blocked -"]);
    }
    // Threads that wait for each other say nothing about another node.
    let in_openmp = |fleet: &mut Fleet| {
        (1..4).for_each(|it| fleet.add(it, "libgomp.so.1:gomp_barrier_wait", 3000.0))
    };
    check(4, in_openmp, &[]);
}

#[test]
fn the_peer_of_a_slow_member_is_not_blamed_for_what_follows_from_it() {
    let blocks = |fleet: &mut Fleet| {
        fleet.add(0, "main;save", 3000.0);
        fleet.add_during(1, State::Blocked, "main;receive;libc.so.6:read", 3000.0, 0..10);
    };
    check(2, blocks, &["0 Extra save"]);
    let displaces = |fleet: &mut Fleet| {
        fleet.scale(0, "", 0.5);
        fleet.add(0, "main;save", 3000.0);
    };
    check(2, displaces, &["0 Extra save"]);
}

#[test]
fn only_time_that_both_sides_covered_is_compared() {
    let phases = |fleet: &mut Fleet| {
        (0..4).for_each(|it| fleet.add_during(it, State::Running, "main;output", 3000.0, 7..10));
        fleet.members[3].covered = Spans::from_iter([seconds(6..10)]);
    };
    check(4, phases, &[]);
    let and_both_are_slow = |fleet: &mut Fleet| {
        phases(fleet);
        fleet.add_during(0, State::Running, "main;early", 800.0, 0..2);
        fleet.scale(3, "output", 2.0);
    };
    check(4, and_both_are_slow, &["0 Extra early", "3 More output"]);
}

#[test]
fn a_late_rank_is_not_slow_for_what_the_others_did_before_it_came() {
    let mut fleet = Fleet::new(4, &[] as &[(&str, f64)]);
    (0..3).for_each(|it| fleet.add_during(it, State::Running, "main;work", 4000.0, 0..4));
    fleet.add_during(3, State::Running, "main;work", 4000.0, 2..6);
    fleet.members[3].covered = Spans::from_iter([seconds(2..10)]);
    check_fleet(fleet.clone(), |_| (), &["3 More work"]);
    check_fleet(fleet, |fleet| fleet.members[3].began_with_window = true, &[]);
}

#[test]
fn stacks_that_others_lost_do_not_make_main_an_outlier() {
    let cut = |fleet: &mut Fleet| {
        for member in 1..4 {
            fleet.scale(member, "relax", 0.0);
            fleet.add(member, "relax", 3000.0);
            fleet.members[member].has_cut_stacks = true;
        }
    };
    check(4, cut, &[]);
}

#[test]
fn work_that_another_thread_does_elsewhere_is_no_excess() {
    let split =
        [("main;solve._omp_fn.0;relax", 3000.0), ("libc.so.6:clone;solve._omp_fn.0;relax", 3000.0)];
    let shifted = |fleet: &mut Fleet| {
        fleet.scale(1, "main", 1.8);
        fleet.scale(1, "clone", 0.2);
    };
    check_fleet(Fleet::new(4, &split), shifted, &[]);
}

#[test]
fn a_stripped_copy_is_compared_by_its_total() {
    let strip = |members: &'static [usize], samples| {
        move |fleet: &mut Fleet| {
            for member in members {
                fleet.scale(*member, "", 0.0);
                fleet.add(*member, "libc.so.6:__libc_start_main;bare:bare+0x10b0", samples);
            }
        }
    };
    check(4, strip(&[1], 6000.0), &[]);
    check(4, strip(&[1, 2, 3], 6000.0), &[]);
    check(4, strip(&[1], 9000.0), &["1 Slower -"]);
    // An unnamed program beside the usual one is still an extra.
    check(4, |fleet| fleet.add(1, "gzip:gzip+0x40", 9000.0), &["1 Extra gzip+0x40"]);
}

#[test]
fn a_short_run_needs_a_larger_change() {
    let fine = |work: f64, factor| {
        let mut fleet = Fleet::new(40, &[("main;relax", work)]);
        fleet.scale(1, "", factor);
        fleet
    };
    check_fleet(fine(1000.0, 1.2), |_| (), &[]);
    check_fleet(fine(1000.0, 1.5), |_| (), &["1 More relax"]);
    let brief = || Fleet::new(40, &[("main;relax", 400.0), ("main;residual", 600.0)]);
    check_fleet(brief(), |fleet| fleet.scale(1, "relax", 1.4), &[]);
    check_fleet(brief(), |fleet| fleet.scale(1, "relax", 2.5), &["1 More relax"]);
    check_fleet(fine(9000.0, 1.2), |_| (), &["1 More relax"]);
}

#[test]
fn members_are_compared_within_their_group() {
    let roles = |fleet: &mut Fleet| {
        (0..3).for_each(|it| fleet.add(it, "main;serve", 3000.0));
        fleet.scale(1, "serve", 2.0);
        fleet.members.iter_mut().take(3).for_each(|it| it.who.group = Some("server".into()));
    };
    check(8, roles, &["1 More serve"]);
}

#[test]
fn a_small_excess_does_not_matter_however_certain() {
    let long = SOLVER.map(|(stack, samples)| (stack, samples * 1000.0));
    let slightly = |fleet: &mut Fleet| {
        fleet.scale(1, "relax", 1.1);
        fleet.add(2, "main;save", 60_000.0);
    };
    check_fleet(Fleet::new(40, &long), slightly, &[]);
}

#[test]
fn a_finding_has_its_time_its_callers_and_its_interval() {
    let mut fleet = Fleet::new(4, &SOLVER);
    fleet.add_during(2, State::Running, "main;step;save;libc.so.6:memset", 1500.0, 3..5);
    let [found] = &fleet.judge().outliers[..] else { panic!() };
    assert!(!found.throughout && found.leaf.as_deref() == Some("memset"));
    assert_eq!(found.callers, ["step", "main"].map(Into::into));
    assert!((found.start_ns - 3000 * MILLISECOND).abs() <= 100 * MILLISECOND, "{found:?}");
    assert!((found.end_ns - 5000 * MILLISECOND).abs() <= 100 * MILLISECOND, "{found:?}");
    assert!((found.ci_low_ns..found.ci_high_ns).contains(&(1500 * MILLISECOND)), "{found:?}");
    fleet.scale(2, "save", 0.0);
    fleet.scale(0, "relax", 1.5);
    assert!(fleet.judge().outliers[0].throughout);
}

#[test]
fn balanced_is_said_only_when_it_is_so() {
    let mut fleet = Fleet::new(4, &SOLVER);
    assert_eq!(verdict(&fleet).0, Status::Balanced);
    let (_, mostly_idle) = verdict(&Fleet::new(4, &[("main", 1000.0)]));
    assert!(mostly_idle.contains("balanced in CPU time") && !verdict(&fleet).1.contains("CPU"));
    fleet.scale(3, "", 0.2);
    let (status, sentence) = verdict(&fleet);
    assert!(status == Status::Uneven && sentence.contains("but 3 works for only 1."), "{sentence}");
    let mut of_three = Fleet::new(3, &SOLVER);
    of_three.scale(1, "", 0.0);
    assert_eq!(verdict(&of_three).0, Status::Uneven);
    let only_waits = Fleet::new(4, &[(IN_MPI, 5000.0)]);
    for fleet in [Fleet::new(4, &[("main", 10.0)]), Fleet::new(1, &SOLVER), only_waits] {
        assert_eq!(verdict(&fleet).0, Status::Inconclusive);
    }
    // A slope has no odd one out, but its top still holds the rest up.
    let slope = |fleet: &mut Fleet| (1..4).for_each(|it| fleet.scale(it, "", 1.0 + it as f64));
    check(4, slope, &["3 Slower step"]);
}

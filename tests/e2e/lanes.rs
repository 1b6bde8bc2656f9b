//! Shares the tests out among several clusters, each in a process of its own.
//!
//! A test that runs alone spends most of its time waiting for one of refgate's own periods to pass. One after another,
//! those tests would take more than half an hour.

use crate::{Test, Tier};
use anyhow::Result;
use std::{
    env,
    process::{Command, ExitCode},
    thread,
};

const VARIABLE: &str = "REFGATE_E2E_LANE";
/// The lanes of one row run one after the other, and the rows side by side.
const ROWS: [&[&str]; 3] = [&["shared", "balanced", "alone-3"], &["alone-1"], &["alone-2"]];

/// `None` in the first process.
pub fn current() -> Option<String> {
    env::var(VARIABLE).ok()
}

/// `position` is the test's among all.
pub fn of(test: &Test, position: usize) -> &'static str {
    match test.tier {
        Tier::Nodes | Tier::Api => "shared",
        Tier::Balanced => "balanced",
        Tier::Alone => ["alone-1", "alone-2", "alone-1", "alone-2", "alone-3"][position % 5],
    }
}

/// Runs this program again for each of the lanes, with the same arguments.
pub fn run(wanted: &[&str]) -> Result<ExitCode> {
    let program = env::current_exe()?;
    let passes = |lane: &str| {
        Command::new(&program)
            .args(env::args_os().skip(1))
            .env(VARIABLE, lane)
            .status()
            .is_ok_and(|status| status.success())
    };
    let failed: Vec<_> = thread::scope(|scope| {
        let rows = ROWS.map(|row| {
            scope.spawn(|| Vec::from_iter(row.iter().copied().filter(|lane| wanted.contains(lane) && !passes(lane))))
        });
        rows.into_iter().flat_map(|row| row.join().unwrap_or(vec!["unknown"])).collect()
    });
    if failed.is_empty() {
        return Ok(ExitCode::SUCCESS);
    }
    println!("Tests have failed in: {}", failed.join(", "));
    Ok(ExitCode::FAILURE)
}

//! Shares the tests out among several clusters, each in a process of its own.
//!
//! A test that runs alone spends most of its time waiting for one of refgate's own periods to pass. One after another,
//! those tests would take more than half an hour.

use crate::{Test, Tier};
use anyhow::Result;
use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    thread,
};

const VARIABLE: &str = "REFGATE_E2E_LANE";
const FAILURES: &str = "failures.txt";
/// The lanes of one row run one after the other, and the rows side by side.
const ROWS: [&[&str]; 3] = [&["shared", "balanced", "alone-3"], &["alone-1"], &["alone-2"]];

/// `None` in the first process.
pub fn current() -> Option<String> {
    env::var(VARIABLE).ok()
}

/// The modules whose tests run alone, shared out so that the rows take about as long as each other. `scopes`
/// counts traffic, so it must not follow a test that removes an API server, for which the replicas then search.
const ALONE: [(&str, &str); 2] = [
    ("alone-1", "faults servers outage races rollouts clocks soak certificates security"),
    ("alone-3", "upgrade incidents settling platforms scopes"),
];

pub fn of(test: &Test) -> &'static str {
    let module = test.name.split("::").next().unwrap_or_default();
    let named = ALONE.iter().find(|(_, modules)| modules.split(' ').any(|name| name == module));
    match test.tier {
        Tier::Nodes | Tier::Api => "shared",
        Tier::Balanced => "balanced",
        Tier::Alone => named.map_or("alone-2", |(lane, _)| lane),
    }
}

pub fn logs(lane: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("e2e").join(lane)
}

/// Keeps an error for the end of the run. The lane's own summary is soon buried under the other lanes' output.
pub fn note_failure(error: &str) {
    let Some(path) = current().map(|lane| logs(&lane).join(FAILURES)) else { return };
    // This also runs during a panic, and the error has been printed already, so a failed write is let go.
    let _ = fs::File::options().create(true).append(true).open(path).and_then(|mut file| writeln!(file, "{error}"));
}

/// Runs this program again for each of the lanes, with the same arguments.
pub fn run(wanted: &[&str]) -> Result<ExitCode> {
    let program = env::current_exe()?;
    let passes = |lane: &str| {
        // A lane that cannot start must not show an earlier run's errors.
        let _ = fs::remove_file(logs(lane).join(FAILURES));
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
    for lane in failed {
        let errors = fs::read_to_string(logs(lane).join(FAILURES)).unwrap_or_default();
        println!("Tests have failed in the lane {lane}:\n{errors}");
    }
    Ok(ExitCode::FAILURE)
}

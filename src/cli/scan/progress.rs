//! One line on a terminal that says how far the scan has got. A pipe or a file gets nothing.

use std::{
    cell::Cell,
    fmt::Arguments,
    io::{IsTerminal, Write, stderr},
    time::{Duration, Instant},
};

const PERIOD: Duration = Duration::from_millis(100);
/// Spaces wipe the line on any terminal, also one that knows no escape sequences.
const WIDTH: usize = 60;

pub struct ProgressLine {
    /// When the line may next be drawn. `None` where there is no terminal.
    due: Cell<Option<Instant>>,
}

impl ProgressLine {
    pub fn start() -> Self {
        Self { due: Cell::new(stderr().is_terminal().then(Instant::now)) }
    }

    pub fn show(&self, text: Arguments<'_>) {
        if self.due.get().is_some_and(|due| due <= Instant::now()) {
            self.due.set(Some(Instant::now() + PERIOD));
            let _ = write!(stderr(), "\r{:WIDTH$}", text.to_string());
        }
    }
}

impl Drop for ProgressLine {
    fn drop(&mut self) {
        if self.due.get().is_some() {
            let _ = write!(stderr(), "\r{:WIDTH$}\r", "");
        }
    }
}

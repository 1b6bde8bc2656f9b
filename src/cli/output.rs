//! Writes to the terminal as kubectl does.

use crate::model::text;
use anstyle::{AnsiColor, Style};
use serde::Serialize;
use std::{
    io::{self, Write},
    time::Duration,
};

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const CAUTION: Style = AnsiColor::Yellow.on_default();
pub const BOLD: Style = Style::new().bold();
pub const PLAIN: Style = Style::new();

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Wide,
    Json,
    Yaml,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// Output format
    #[arg(short, long = "output", value_name = "FORMAT")]
    pub output: Option<Format>,
}

impl Output {
    /// `for_people` is told whether to be wide.
    pub fn render(self, data: &impl Serialize, for_people: impl FnOnce(bool) -> String) -> anyhow::Result<String> {
        Ok(match self.output {
            Some(Format::Json) => serde_json::to_string_pretty(data)? + "\n",
            Some(Format::Yaml) => serde_saphyr::to_string(&serde_json::to_value(data)?)?,
            format => for_people(format.is_some()),
        })
    }

    pub fn is_for_people(self) -> bool {
        matches!(self.output, None | Some(Format::Wide))
    }
}

/// Returns false once the reader has gone, which is no error. Colour is dropped unless this is a terminal.
pub fn print(text: &str) -> io::Result<bool> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true),
    }
}

/// Progress, which stays out of what a script reads.
pub fn note(message: &str) {
    let _ = writeln!(anstream::stderr(), "{}", text::printable(message));
}

pub fn complain(level: &str, message: &str) {
    let style = if level == "error" { BAD } else { CAUTION };
    let _ = writeln!(anstream::stderr(), "{style}{level}:{style:#} {message}");
}

/// Anyone who can write a Pod's status can put escape sequences in it, so all text goes through here or [`table`].
pub fn paint(style: Style, plain: &str) -> String {
    format!("{style}{}{style:#}", text::printable(plain))
}

pub fn table(rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| text::printable(cell)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let mut table = String::new();
    for row in &rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(&widths) {
            // `format!` panics at a width over 65,535.
            line += cell;
            line += &" ".repeat(width - cell.chars().count() + 3);
        }
        table += line.trim_end();
        table += "\n";
    }
    table
}

/// In kubectl's style: `45s`, `3m20s`, `5h`, `2d`.
pub fn age(age: Duration) -> String {
    match age.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        ..600 => text::duration(age),
        seconds @ ..10_800 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_can_hold_the_names_of_thousands_of_pods() {
        let names = "pod/web,".repeat(10_000);
        let text = table(&[vec!["é".into(), "COUNT".into()], vec![names.clone(), "10000".into()]]);
        assert!(text == format!("é{}COUNT\n{names}   10000\n", " ".repeat(names.len() + 2)));
    }
}

//! The result of `refgate check`, as data and for people. Its fields are public.

use crate::cli::output::{BAD, BOLD, CAUTION, GOOD, PLAIN, count, paint};
use serde::Serialize;

const MOST_NOTES: usize = 5;

#[derive(Default, Serialize)]
pub struct CheckReport {
    pub workloads: Vec<CheckedWorkload>,
    /// Those that are not about a workload that was checked.
    pub warnings: Vec<Warning>,
    /// What stands for workloads that could not be checked.
    pub notes: Vec<Warning>,
}

#[derive(Serialize)]
pub struct CheckedWorkload {
    pub file: String,
    pub line: usize,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    pub held: bool,
    pub waits: Vec<String>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Warning {
    pub file: Option<String>,
    pub line: Option<usize>,
    pub message: String,
}

impl CheckReport {
    fn held(&self) -> usize {
        self.workloads.iter().filter(|workload| workload.held).count()
    }

    fn warning_count(&self) -> usize {
        self.warnings.len() + self.workloads.iter().map(|workload| workload.warnings.len()).sum::<usize>()
    }

    pub fn passes(&self, strict: bool) -> bool {
        self.held() == 0 && !(strict && self.warning_count() > 0)
    }

    pub fn render(&self, wide: bool, strict: bool) -> String {
        let mut text = String::new();
        let labelled = |style, label, message: &str| format!("{} {}\n", paint(style, label), paint(PLAIN, message));
        let is_shown = |it: &&CheckedWorkload| wide || it.held || !it.notes.is_empty() || !it.warnings.is_empty();
        for CheckedWorkload { file, line, kind, namespace, name, waits, notes, warnings, .. } in
            self.workloads.iter().filter(is_shown)
        {
            let namespace = namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
            text += &format!(
                "{}{}\n",
                paint(BOLD, &format!("{}/{name}", kind.to_lowercase())),
                paint(PLAIN, &format!("{namespace} ({file}:{line})"))
            );
            text.extend(waits.iter().map(|wait| labelled(BAD, "  held:", wait)));
            text.extend(warnings.iter().map(|warning| labelled(CAUTION, "  warning:", warning)));
            text.extend(notes.iter().map(|note| labelled(PLAIN, "  note:", note)));
        }
        text.extend(self.warnings.iter().map(|warning| labelled(CAUTION, "warning:", &warning.to_string())));
        let most = if wide { usize::MAX } else { MOST_NOTES };
        text.extend(self.notes.iter().take(most).map(|note| labelled(PLAIN, "note:", &note.to_string())));
        if self.notes.len() > most {
            text +=
                &labelled(PLAIN, "note:", &format!("{} more were not checked; see -o wide", self.notes.len() - most));
        }
        let all = count(self.workloads.len(), "workload");
        let mut summary = match self.held() {
            0 if self.warning_count() > 0 => format!("Nothing would be held ({all} checked)."),
            0 => paint(GOOD, &format!("Nothing would be held ({all} checked).")),
            held => paint(BAD, &format!("{held} of {all} would be held.")),
        };
        match (self.warning_count(), strict) {
            (0, _) => {}
            (warnings, true) => summary += &paint(BAD, &format!(" --strict fails on {}.", count(warnings, "warning"))),
            (warnings, false) => summary += &paint(CAUTION, &format!(" {}.", count(warnings, "warning"))),
        }
        format!("{text}{}{summary}\n", if text.is_empty() { "" } else { "\n" })
    }
}

impl std::fmt::Display for Warning {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}: {}", self.message),
            (Some(file), None) => write!(f, "{file}: {}", self.message),
            (None, _) => f.write_str(&self.message),
        }
    }
}

//! The report, for people.

use super::{Affected, Found, Report, Type, Unreadable};
use crate::{
    cli::output::{BAD, BOLD, CAUTION, GOOD, PLAIN, count, paint},
    model::{running::Confidence, text},
};
use std::collections::BTreeMap;

/// `namespace` is `None` for a scan of all of them.
pub fn render(report: &Report, namespace: Option<&str>, wide: bool) -> String {
    let workloads: String = report.workloads.iter().map(|affected| workload(affected, wide)).collect();
    let place = namespace.map_or("all namespaces".into(), |name| format!("namespace {name}"));
    let with = |wanted: fn(&Found) -> bool| {
        report.workloads.iter().filter(|workload| workload.findings.iter().any(wanted)).count()
    };
    let result = match (report.workloads.is_empty(), report.unreadable.is_empty()) {
        (true, true) => paint(GOOD, "Found nothing."),
        (true, false) => paint(CAUTION, "Found nothing in what could be read."),
        (false, _) => {
            let old = count(with(|found| found.r#type != Type::WouldBeHeld), "workload");
            let (races, held) = (with(|found| found.likely_race), with(|found| found.r#type == Type::WouldBeHeld));
            paint(
                BAD,
                &format!(
                    "{old} may run with an old value ({races} from a likely lost race), and {held} would be held."
                ),
            )
        }
    };
    let notes: String = report.unfollowed.iter().map(|it| format!("{}\n\n", paint(CAUTION, &it.to_string()))).collect();
    format!("{workloads}{notes}Scanned {} in {place}. {result}\n", count(report.scanned_pods, "Pod"))
}

fn workload(affected: &Affected, wide: bool) -> String {
    let most = if wide { usize::MAX } else { 2 };
    let mut lines = format!("{} in {}\n", paint(BOLD, &affected.id.to_string()), paint(PLAIN, &affected.namespace));
    for found in &affected.findings {
        let title = match found.r#type {
            Type::OldValue => "old value",
            Type::Unconfirmed => "unconfirmed",
            Type::WouldBeHeld => "would be held",
        };
        let style = if found.confidence == Confidence::Possible { CAUTION } else { BAD };
        let title = paint(style, &format!("{title} ({}):", found.confidence));
        lines += &format!("  {title} {}\n", paint(PLAIN, &found.message));
        for (label, items, separator) in [("used by", &found.places, "; "), ("Pods", &found.pods, ", ")] {
            if !items.is_empty() {
                lines += &format!("    {label}: {}\n", paint(PLAIN, &text::some_of(items, most, separator)));
            }
        }
    }
    lines.extend(affected.next.iter().map(|step| format!("  next: {}\n", paint(PLAIN, step))));
    lines + "\n"
}

/// One for each resource and error, in however many namespaces.
pub fn warnings(unreadable: &[Unreadable]) -> Vec<String> {
    let mut grouped = BTreeMap::<_, Vec<_>>::new();
    for Unreadable { resource, namespace, error } in unreadable {
        grouped.entry((resource, error)).or_default().extend(namespace);
    }
    let warning = |((resource, error), namespaces): ((_, _), Vec<_>)| {
        let place =
            if namespaces.is_empty() { String::new() } else { format!(" in {}", text::some_of(namespaces, 5, ", ")) };
        text::printable(&format!("the scan is incomplete, because it cannot read {resource}{place}: {error}"))
    };
    grouped.into_iter().map(warning).collect()
}

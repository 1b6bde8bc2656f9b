//! Prints the results as a Markdown table, and draws the ratios.

use std::{fmt::Write, time::Duration};

#[derive(Default)]
pub struct Samples(pub Vec<Duration>);

impl Samples {
    pub fn quantile(&self, share: f64) -> Duration {
        let mut sorted = self.0.clone();
        sorted.sort();
        sorted[((sorted.len() as f64 * share).ceil() as usize).clamp(1, sorted.len()) - 1]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5).as_secs_f64()
    }
}

impl std::fmt::Display for Samples {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let time = |share| match self.quantile(share).as_secs_f64() {
            seconds @ 1.0.. => format!("{seconds:.2} s"),
            seconds => format!("{:.1} ms", seconds * 1000.0),
        };
        match self.0.len() {
            1 => write!(f, "{}", time(0.5)),
            ..100 => write!(f, "{} (most {})", time(0.5), time(1.0)),
            _ => write!(f, "{} (p99 {})", time(0.5), time(0.99)),
        }
    }
}

pub struct Report {
    /// The work, its cost as a multiple of the baseline's, and the most that this should be.
    ratios: Vec<(String, f64, Option<f64>)>,
}

impl Report {
    pub fn start() -> Self {
        println!("| Work | refgate | Baseline | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |");
        Self { ratios: Vec::new() }
    }

    pub fn row(&self, work: &str, ours: impl ToString, baseline: &str, target: &str, met: Option<bool>) {
        print_row(work, &ours.to_string(), baseline, "", target, met);
    }

    pub fn times(&mut self, work: &str, ours: &Samples, (name, baseline): (&str, &Samples), most: Option<f64>) {
        self.ratio(work, &ours.to_string(), &format!("{name}: {baseline}"), ours.median() / baseline.median(), most);
    }

    pub fn ratio(&mut self, work: &str, ours: &str, baseline: &str, ratio: f64, most: Option<f64>) {
        let target = most.map(|most| format!("{most} or less")).unwrap_or_default();
        print_row(work, ours, baseline, &format!("{ratio:.2}"), &target, most.map(|most| ratio <= most));
        self.ratios.push((work.into(), ratio, most));
    }

    pub fn chart(&self) -> String {
        let rows: Vec<_> = self.ratios.iter().filter(|(.., most)| most.is_some()).collect();
        let scale = 380.0 / rows.iter().map(|(_, ratio, _)| *ratio).fold(1.0, f64::max);
        let (x, height) = (|ratio: f64| 390.0 + ratio * scale, 70 + 28 * rows.len());
        let mut svg = format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 840 {height}" font-family="sans-serif" font-size="13">
<rect width="840" height="{height}" fill="white"/>
<text x="10" y="22" font-weight="bold">Time with refgate, as a multiple of the baseline. Shorter is better.</text>
<path d="M{one:.0} 36V{bottom}" stroke="#999" stroke-dasharray="3"/>
<text x="{one:.0}" y="{label}" text-anchor="middle" fill="#666">baseline</text>
"##,
            one = x(1.0),
            bottom = height - 26,
            label = height - 10,
        );
        for (index, (work, ratio, _)) in rows.into_iter().enumerate() {
            let y = 42 + 28 * index;
            let _ = writeln!(svg, r#"<text x="380" y="{}" text-anchor="end">{work}</text>"#, y + 14);
            let _ =
                writeln!(svg, r##"<rect x="390" y="{y}" width="{:.0}" height="18" fill="#3b7dd8"/>"##, ratio * scale);
            let _ = writeln!(svg, r#"<text x="830" y="{}" text-anchor="end">{ratio:.2}</text>"#, y + 14);
        }
        svg + "</svg>\n"
    }
}

fn print_row(work: &str, ours: &str, baseline: &str, ratio: &str, target: &str, met: Option<bool>) {
    println!(
        "| {work} | {ours} | {baseline} | {ratio} | {target} | {} |",
        met.map_or("", |met| if met { "yes" } else { "**no**" })
    );
}

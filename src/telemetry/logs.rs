use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Only refgate's own lines are written, at any level: kube logs a whole response that it cannot parse.
pub fn init(format: LogFormat, level: Level) {
    let layer = fmt::layer().with_target(false).with_writer(std::io::stderr);
    let layer = match format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level)).init();
}

//! Tests of the repository's files. They need Helm and promtool, and no cluster.

mod alerts;
mod chart;
mod manual;
mod packages;
mod source;
mod support;

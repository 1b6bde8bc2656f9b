//! `refgate check --offline`, as a user runs it. These tests need no cluster.

mod files;
mod references;
mod refusals;
mod support;
mod workloads;

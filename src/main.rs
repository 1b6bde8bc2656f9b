//! refgate holds new Pods and Jobs until their Secrets and ConfigMaps are confirmed readable.
//!
//! Each layer imports only those above it:
//!
//! | Layer | Job |
//! | --- | --- |
//! | `model` | the rules, as pure functions |
//! | `telemetry` | logs, metrics, readiness |
//! | `cluster` | the only code that calls the API |
//! | `confirm` | gathers facts through `cluster`, and asks `model` for a verdict |
//! | `webhook`, `controller`, `certificates` | none imports another |
//! | `listen`, `serve`, `cli` | wiring |

mod certificates;
mod cli;
mod cluster;
mod confirm;
mod controller;
mod listen;
mod model;
mod serve;
mod telemetry;
mod webhook;

/// A review makes many small allocations, at which glibc's allocator is measurably slower.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // kube builds its TLS configuration from the default provider. This fails only if there is one already.
    let _ = certificates::pem::provider().install_default();
    cli::main()
}

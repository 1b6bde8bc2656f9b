//! refgate holds new Pods and Jobs until their Secrets and ConfigMaps are confirmed readable.
//!
//! # One Pod, from admission to release
//!
//! 1. The API server sends the new Pod to `webhook::admit`, which finds its `model::needs`.
//! 2. `gather` gathers what `model::verdict::decide` asks for. If the verdict is a release, the Pod gets its record,
//!    and that is all. Otherwise it gets the gate, from `model::hold::patch`.
//! 3. `controller::watches` sees the gated Pod, and `controller::schedule` hands it to `controller::release`, which
//!    runs the same check.
//! 4. While the verdict is a hold, `controller::report` writes the reasons into the condition, and the schedule waits
//!    for one of the things that the verdict says would wake it.
//! 5. Once it is a release, one guarded patch removes the gate, and `controller::report` closes the condition.
//!
//! # Layers
//!
//! Each layer imports only those above it.
//!
//! | Layer | Job |
//! | --- | --- |
//! | `model` | The rules, as pure functions. |
//! | `telemetry` | Logs, metrics and readiness. |
//! | `cluster` | The only code that calls the API. |
//! | `gather` | Gathers evidence through `cluster`, until `model` has a verdict. |
//! | `webhook`, `controller`, `certificates` | The three parts of `serve`. None imports another. |
//! | `settings`, `listen`, `serve`, `cli` | Wiring, and the commands. |

mod certificates;
mod cli;
mod cluster;
mod controller;
mod gather;
mod listen;
mod model;
mod serve;
mod settings;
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

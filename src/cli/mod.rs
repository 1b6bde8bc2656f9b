//! The command line. The same binary works as `refgate` and, linked as `kubectl-refgate`, as `kubectl refgate`.
//!
//! Each command has a file or a directory. They share [`connection`], [`target`] and [`output`], and may use every other
//! layer. A command gets its verdict from the same check as the controller.

mod audit;
mod check;
mod connection;
mod doctor;
mod explain;
mod hook;
mod installation;
pub mod leave;
mod output;
mod release;
mod scan;
mod self_test;
mod status;
mod suggest;
mod target;
mod unconfirmed;
mod unfollowed;
mod wait;

use crate::{
    model::{rollout::declared::Declared, text},
    serve,
};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use connection::{Connection, Session};
use std::process::ExitCode;

const EXAMPLES: &str = "Examples:
  refgate status -A                    what is held, and for what
  refgate explain pod/web-0            why this Pod waits, and what to do
  refgate wait deployment/web          the verdict on a release, for a pipeline
  helm template . | refgate check --offline -f -
  refgate doctor                       whether gating really works";

/// Holds Kubernetes Pods and Jobs until their Secrets and ConfigMaps are confirmed readable
#[derive(Parser)]
#[command(name = "refgate", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Find containers that run with an old value, and workloads that would be held; needs nothing installed
    Scan(scan::Options),
    /// Show what is held, for how long and for what, and what runs unconfirmed
    Status(status::Options),
    /// Show each reference of a Pod or workload, its state, and what to do next
    Explain(explain::Options),
    /// Wait until a release has got past the gate, and fail as soon as it cannot
    Wait(wait::Options),
    /// Show what would be held if these manifests were applied
    Check(check::Options),
    /// Show what audit mode would have held, and where it is safe to enforce
    Audit(audit::Options),
    /// Let held Pods and Jobs go, unchecked; works while refgate is not running
    Release(release::Options),
    /// Find out whether gating really works
    Doctor(doctor::Options),
    /// Have a real Pod held and released in an opted-in namespace; helm test runs this
    #[command(after_help = "Examples:\n  refgate self-test -n shop")]
    SelfTest,
    /// What the chart's hooks run
    #[command(hide = true)]
    Hook(hook::Options),
    /// What the chart runs before an install, so that a bad declaration fails it
    #[command(hide = true)]
    CheckProducers { declarations: String },
    /// Print a completion script for a shell
    #[command(after_help = "Examples:\n  source <(refgate completion bash)")]
    Completion {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
    /// Run the webhook and the controller; the chart does this
    #[command(after_help = "Examples:\n  refgate serve -n refgate-system --log-format json")]
    Serve(Box<serve::Options>),
}

pub fn main() -> ExitCode {
    let program = std::env::args_os().next().unwrap_or_default();
    let is_plugin = std::path::Path::new(&program).file_stem().is_some_and(|stem| stem == "kubectl-refgate");
    let matches = Cli::command().bin_name(if is_plugin { "kubectl refgate" } else { "refgate" }).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // The work is waiting on the API. With more threads, waking one another costs more than they save.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(cli))) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            output::complain("error", &text::printable(&format!("{error:#}")));
            ExitCode::from(2)
        }
    }
}

/// False where the command worked, and found something wrong.
async fn run(Cli { command, connection }: Cli) -> anyhow::Result<bool> {
    let session = Session::open(&connection);
    match command {
        Command::Check(options) => return check::run(options, &connection).await,
        Command::Doctor(options) => return doctor::run(options, session.await?, connection.namespace.as_deref()).await,
        Command::Scan(options) => return scan::run(options, session.await?).await,
        Command::Wait(options) => return wait::run(options, session.await?).await,
        Command::SelfTest => return self_test::run(session.await?).await,
        Command::Audit(options) => audit::run(options, session.await?, connection.namespace.as_deref()).await?,
        Command::Hook(options) => hook::run(options, session.await?).await?,
        Command::CheckProducers { declarations } => {
            // clap's error would begin with every declaration, and bury the one that is wrong.
            let declarations: Declared = declarations.parse().map_err(anyhow::Error::msg)?;
            output::print(&format!("{} are declared.\n", output::count(declarations.iter().count(), "producer")))?;
        }
        Command::Status(options) => status::run(options, session.await?).await?,
        Command::Explain(options) => explain::run(options, session.await?).await?,
        Command::Release(options) => release::run(options, session.await?, connection.namespace.as_deref()).await?,
        Command::Serve(options) => serve::run(*options, connection.config().await?).await?,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "refgate", &mut script);
            output::print(&String::from_utf8_lossy(&script))?;
        }
    }
    Ok(true)
}

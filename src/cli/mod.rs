//! The command line. The same binary works as `refgate` and, linked as `kubectl-refgate`, as `kubectl refgate`.

mod connection;

use crate::serve;
use clap::{Parser, Subcommand};
use connection::Connection;
use std::process::ExitCode;

/// Holds Kubernetes Pods and Jobs until their Secrets and ConfigMaps are confirmed readable
#[derive(Parser)]
#[command(name = "refgate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Run the webhook and the controller; the chart does this
    Serve(serve::Options),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    // The work is waiting on the API. More threads would only add memory on a node with many cores.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(cli))) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

async fn run(Cli { command, connection }: Cli) -> anyhow::Result<ExitCode> {
    match command {
        Command::Serve(options) => serve::run(options, connection.config().await?).await.map(|()| ExitCode::SUCCESS),
    }
}

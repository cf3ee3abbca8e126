//! Commands for people, on the same engine as the resources.

mod credentials;
mod doctor;
mod drain;
mod install;
mod logs;
mod progress;
mod snapshot;
mod space;
mod state;
mod status;
mod supervise;
mod verify;
mod watch;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A Terraform and OpenTofu provider for etcd on plain hosts. Terraform starts it by itself; these commands are for you.
#[derive(Parser)]
#[command(name = "terraform-provider-flexkube", version, arg_required_else_help = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Copy this program into your local provider mirror
    Install,
    /// Show the members of every cluster, and why any is not healthy; exit 1 unless all are
    Status(status::Options),
    /// Measure every cluster, and say what is wrong, why, and what to do; exit 1 if anything is
    Doctor(doctor::Options),
    /// Stop a host's members if the quorum can spare them, and keep them stopped; exit 1 if it cannot
    Drain(drain::DrainOptions),
    /// Start the members of a drained host, and wait until they serve
    Resume(drain::HostOptions),
    /// Drop the history of old revisions
    Compact(space::CompactOptions),
    /// Give free space back, one member at a time, and clear a space alarm if that makes room
    Defragment(state::Source),
    /// Print a member's log
    Logs(logs::Options),
    /// Write a client certificate for the user root, and print the variables for etcdctl
    Credentials(credentials::Options),
    /// Take one verified snapshot
    Snapshot(snapshot::Options),
    /// Check a snapshot or an archive, and print what it can restore; exit 1 if anything is damaged or missing
    Verify(verify::Options),
    /// Print puts and deletes as JSON lines
    Watch(watch::Options),
    /// Watch, repair and back up every cluster in a state
    Supervise(supervise::Options),
}

pub async fn run() -> Result<ExitCode> {
    let command = Arguments::parse().command;
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move { signals.recv().await.inspect(|()| stop.cancel()) });
    }
    match command {
        Command::Install => install::run()?,
        Command::Status(options) => {
            return stop.run_until_cancelled(status::run(options)).await.unwrap_or(Ok(ExitCode::FAILURE));
        }
        Command::Doctor(options) => {
            return stop.run_until_cancelled(doctor::run(options)).await.unwrap_or(Ok(ExitCode::FAILURE));
        }
        Command::Drain(options) => drain::drain(options, &stop).await?,
        Command::Resume(options) => drain::resume(options, &stop).await?,
        Command::Compact(options) => {
            stop.run_until_cancelled(space::compact(options)).await.context("interrupted")??
        }
        Command::Defragment(source) => space::defragment(source, &stop).await?,
        Command::Logs(options) => stop.run_until_cancelled(logs::run(options)).await.unwrap_or(Ok(()))?,
        Command::Credentials(options) => credentials::run(options).await?,
        Command::Snapshot(options) => snapshot::run(options, &stop).await?,
        Command::Verify(options) => {
            return stop.run_until_cancelled(verify::run(options)).await.context("interrupted")?;
        }
        Command::Watch(options) => stop.run_until_cancelled(watch::run(options)).await.unwrap_or(Ok(()))?,
        Command::Supervise(options) => supervise::run(options, &stop).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Unlike `println!`, this does not panic when the reader of a pipe has gone.
fn print(text: &str) -> std::io::Result<()> {
    use std::io::Write;
    writeln!(std::io::stdout(), "{text}")
}

//! The provider's code, which is not an API: `docs/architecture.md` has the map.

mod backup;
mod cli;
mod cluster;
mod compat;
mod env;
mod etcd;
mod import;
#[cfg(test)]
mod manual;
mod pki;
mod plugin;
mod resources;
mod runtime;
#[cfg(test)]
mod simulation;
mod ssh;
#[cfg(test)]
mod stored_formats;
mod support;

use std::process::ExitCode;

#[doc(hidden)]
pub fn run() -> ExitCode {
    // The S3 client takes its cryptography from this default.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let work = async {
        match plugin::started_by_terraform() {
            true => plugin::serve(resources::Flexkube::default()).await.map(|()| ExitCode::SUCCESS),
            false => cli::run().await,
        }
    };
    let outcome = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .thread_stack_size(16 << 20)
        .build()
        .map_err(Into::into)
        .and_then(|runtime| {
            let outcome = runtime.block_on(work);
            runtime.shutdown_background();
            outcome
        });
    outcome.unwrap_or_else(|error| {
        eprintln!("Error: {error:#}");
        ExitCode::FAILURE
    })
}

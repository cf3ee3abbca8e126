//! Shows the steps of a long command on standard error. A terminal also gets a spinner, with the time so far.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::io::Write;
use std::time::Duration;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// The spinner goes away when this is dropped.
pub struct Progress(ProgressBar);

struct StepLines(ProgressBar);

impl Progress {
    /// From now on, whatever this crate logs at the level INFO or above is printed.
    pub fn start(task: &'static str) -> Result<Self> {
        let style = ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}")?;
        let spinner =
            ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear).with_message(task);
        spinner.enable_steady_tick(Duration::from_millis(120));
        let this_crate = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::INFO);
        let subscriber = tracing_subscriber::registry().with(StepLines(spinner.clone())).with(this_crate);
        tracing::subscriber::set_global_default(subscriber)?;
        Ok(Self(spinner))
    }

    /// Prints a result on standard output.
    pub fn print(&self, text: &str) -> std::io::Result<()> {
        self.0.suspend(|| super::print(text))
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

impl<S: Subscriber> Layer<S> for StepLines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        event.record(&mut |_: &Field, message: &dyn std::fmt::Debug| {
            self.0.suspend(|| writeln!(std::io::stderr(), "{message:?}").ok());
        });
    }
}

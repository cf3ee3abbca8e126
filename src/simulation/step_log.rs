//! Catches the steps that the reconciler logs. Each simulation runs on one thread.

use std::cell::RefCell;
use std::sync::Once;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

thread_local! {
    static STEPS: RefCell<Vec<String>> = const { RefCell::new(vec![]) };
}

struct StepLog;

impl<S: Subscriber> Layer<S> for StepLog {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if *event.metadata().level() == Level::INFO {
            event.record(&mut |_: &Field, message: &dyn std::fmt::Debug| {
                // Each line begins with the cluster's name.
                STEPS.with_borrow_mut(|steps| {
                    steps.extend(format!("{message:?}").split_once(": ").map(|(_, step)| step.into()))
                });
            });
        }
    }
}

pub fn begin() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let subscriber = tracing_subscriber::registry().with(StepLog).with(LevelFilter::INFO);
        tracing::subscriber::set_global_default(subscriber).expect("no other test logs");
    });
    take();
}

pub fn take() -> Vec<String> {
    STEPS.take()
}

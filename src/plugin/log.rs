//! Writes logs as JSON lines on stderr, where Terraform reads them, if `TF_LOG` or `TF_LOG_PROVIDER` is set.

use std::io::Write;
use time::macros::format_description;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub fn install() {
    let Some(setting) = ["TF_LOG_PROVIDER", "TF_LOG"]
        .iter()
        .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    else {
        return;
    };
    if !setting.eq_ignore_ascii_case("off") {
        // Only this crate's events are logged, because libraries log what they send, secrets included.
        let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), setting.parse().unwrap_or(Level::TRACE));
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(JsonLines.with_filter(ours))).ok();
    }
}

struct JsonLines;

impl<S: Subscriber> Layer<S> for JsonLines {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| message += &format!("{value:?}"));
        let format = format_description!("[year]-[month]-[day]T[hour]:[minute]:[second].[subsecond digits:6]Z");
        let line = serde_json::json!({
            "@level": event.metadata().level().as_str().to_lowercase(),
            "@message": message,
            "@timestamp": time::OffsetDateTime::now_utc().format(format).unwrap_or_default(),
        });
        std::io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
    }
}

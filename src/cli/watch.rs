//! `watch`: every put and delete under a prefix, once and in order, whichever members come and go.

use super::state::{Cluster, Source};
use crate::cluster::observer::connect;
use crate::env::Env;
use crate::etcd::explain;
use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use etcd_client::{Event, EventType, GetOptions, WatchOptions};
use std::sync::Arc;
use std::time::Duration;

/// A member that is cut off from the others stays connected and silent, so a quiet one is asked whether it still
/// serves.
const QUIET: Duration = Duration::from_secs(3);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// Start at this revision instead of now
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..))]
    revision: Option<i64>,
    /// "" means every key
    prefix: String,
}

enum End {
    Compacted(i64),
    ReaderGone,
}

pub async fn run(options: Options) -> Result<()> {
    let (env, mut cluster) = (options.source.env()?, options.source.one().await?);
    let (mut next, mut complaint) = (options.revision, String::new());
    let mut ever_connected = false;
    loop {
        let before = next;
        match follow(&env, &cluster, &options.prefix, &mut next, &mut ever_connected).await {
            Ok(End::ReaderGone) => return Ok(()),
            Ok(End::Compacted(oldest)) => bail!(
                "the watch fell behind a compaction: revisions {} to {} have been compacted, and their changes were missed. Read the keys again, and watch again",
                next.unwrap_or(0),
                oldest - 1
            ),
            Err(error) if !ever_connected => return Err(error),
            Err(error) => {
                if next != before || complaint != format!("{error:#}") {
                    complaint = format!("{error:#}");
                    eprintln!("Reconnecting: {complaint}");
                }
            }
        }
        tokio::time::sleep(RECONNECT_PAUSE).await;
        // The members may have been replaced meanwhile.
        if options.source.can_be_reread() {
            cluster = options
                .source
                .one()
                .await
                .ok()
                .filter(|new| new.spec.incarnation == cluster.spec.incarnation)
                .unwrap_or(cluster);
        }
    }
}

async fn follow(
    env: &Arc<dyn Env>,
    cluster: &Cluster,
    prefix: &str,
    next: &mut Option<i64>,
    connected: &mut bool,
) -> Result<End> {
    let etcd = connect(env.clone(), &cluster.spec).await?;
    let mut client = etcd.client()?;
    let current = client.get("health", Some(GetOptions::new().with_count_only())).await.map_err(explain)?;
    let start = *next.get_or_insert(current.header().map_or(0, |header| header.revision()) + 1);
    let range = if prefix.is_empty() { WatchOptions::new().with_all_keys() } else { WatchOptions::new().with_prefix() };
    let mut watcher = client.watch_client().max_decoding_message_size(usize::MAX);
    let mut stream =
        watcher.watch(prefix, Some(range.with_start_revision(start).with_progress_notify())).await.map_err(explain)?;
    if !std::mem::replace(connected, true) {
        eprintln!("Watching from revision {start}");
    }
    loop {
        let Ok(response) = tokio::time::timeout(QUIET, stream.message()).await else {
            let (status, member_list) = etcd.status(QUIET).await?;
            member_list.context("the member has lost its quorum")?;
            // Otherwise a quiet prefix would resume from a revision that may have been compacted since.
            if status.version.reports_progress_in_order() {
                stream.request_progress().await.map_err(explain)?;
            }
            continue;
        };
        let response = response.map_err(explain)?.context("the member closed the watch")?;
        if response.compact_revision() > 0 {
            return Ok(End::Compacted(response.compact_revision()));
        } else if response.canceled() {
            bail!("the member cancelled the watch: {}", response.cancel_reason());
        }
        if response.events().iter().any(|event| super::print(&line(event).to_string()).is_err()) {
            return Ok(End::ReaderGone);
        }
        // etcd never splits a revision over two responses, and an empty one says that all events up to its revision
        // were sent.
        let progress = response.header().filter(|_| !response.created()).map(|header| header.revision());
        let seen = response.events().last().and_then(Event::kv).map(|pair| pair.mod_revision()).or(progress);
        *next = (*next).max(seen.map(|revision| revision + 1));
    }
}

/// What is not UTF-8 comes in base64, under a name that says so.
fn line(event: &Event) -> serde_json::Value {
    let is_put = event.event_type() == EventType::Put;
    let mut line = serde_json::json!({ "type": if is_put { "put" } else { "delete" } });
    if let Some(pair) = event.kv() {
        line["revision"] = pair.mod_revision().into();
        for (name, bytes) in [("key", pair.key()), ("value", pair.value())].into_iter().take(if is_put { 2 } else { 1 })
        {
            match std::str::from_utf8(bytes) {
                Ok(text) => line[name] = text.into(),
                Err(_) => line[format!("{name}_base64")] = BASE64_STANDARD.encode(bytes).into(),
            }
        }
    }
    line
}

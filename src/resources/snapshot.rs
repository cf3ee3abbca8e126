//! `flexkube_etcd_snapshot`, and the `s3` block.

use super::config_reader::{ConfigReader, Reader, Tell};
use super::schema::{self, NUMBER, TEXT, at_most_one, block, computed, map_of, optional, secret};
use super::value::{self, Edit, UNKNOWN, carried_over, object};
use super::{Flexkube, access_attribute, read_access};
use crate::backup::{S3, SnapshotSet, StorageLocation};
use crate::cluster::Actor;
use crate::cluster::config::Spec;
use crate::cluster::observer::Observer;
use crate::plugin::Upgrade;
use crate::support::{Timestamp, now, parse_rfc3339, rfc3339};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use std::sync::LazyLock;
use std::time::Duration;
use tf_provider::schema::Schema;
use tf_provider::schema::{Block, NestedBlock};
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostics, Resource};

static BLOCK: LazyLock<Block> = LazyLock::new(|| {
    let attributes = [
        access_attribute(),
        ("directory", optional(TEXT, "Where to keep snapshots, on the machine that runs Terraform. Use this or `s3`.")),
        ("max_age", optional(TEXT, "A new snapshot is planned once the last is older than this.")),
        (
            "keep",
            optional(
                NUMBER,
                "After a success, delete all but so many of this cluster's snapshots there. Default: keep all.",
            ),
        ),
        ("triggers", optional(map_of(TEXT), "A new snapshot is planned whenever these change.")),
        ("url", computed(TEXT, "The newest snapshot: a path, or `s3://bucket/key`.")),
        ("revision", computed(NUMBER, "It holds at least this revision.")),
        ("sha256", computed(TEXT, "Of the whole file.")),
        ("size_bytes", computed(NUMBER, "Its size.")),
        ("taken_at", computed(TEXT, "When it was begun, in RFC 3339.")),
    ];
    let description = "A verified snapshot, from a follower where there is one. A new one is also planned when the last has vanished. Destroy deletes none.";
    block(description, attributes, [("s3", s3_block("Keep snapshots in S3, or on any compatible server."))])
});

pub fn s3_block(description: &str) -> NestedBlock {
    let attributes = [
        ("bucket", optional(TEXT, "The bucket. A snapshot needs it; a restore takes it from `from`.")),
        ("prefix", optional(TEXT, "The folder for new snapshots.")),
        ("region", optional(TEXT, "Default: `AWS_REGION`, the AWS profile's, or `us-east-1`.")),
        ("endpoint", optional(TEXT, "The URL of a server other than AWS.")),
        (
            "access_key",
            optional(TEXT, "Default: AWS's environment variables, the shared credentials file, or the machine's role."),
        ),
        ("secret_key", secret(optional(TEXT, "The secret of `access_key`."))),
    ];
    at_most_one(block(description, attributes, []))
}

pub fn read_s3(block: &ConfigReader) -> S3 {
    let (access_key, secret_key) = (block.get("access_key"), block.get("secret_key"));
    for (absent, given) in [(&access_key, "secret_key"), (&secret_key, "access_key")]
        .into_iter()
        .filter(|(absent, given)| absent.is_absent() && block.get(given).is_set())
    {
        absent.fault(format!(
            "{} is missing, and {given} is of no use without it. Set both, or neither to use AWS's usual sources.",
            absent.label()
        ));
    }
    let endpoint = |text: &str| match text.parse::<http::Uri>() {
        Ok(url) if url.host().is_some() && matches!(url.scheme_str(), None | Some("http" | "https")) => {
            Ok(text.to_owned())
        }
        _ => Err(format!("{text:?} is not a URL. Write it as in https://s3.example:9000.")),
    };
    S3 {
        bucket: block.get("bucket").word().unwrap_or_default(),
        region: block.get("region").word(),
        endpoint: block.get("endpoint").parse(endpoint),
        keys: access_key.word().zip(secret_key.word().map(crate::support::Secret)),
    }
}

struct Settings {
    spec: Option<Spec>,
    location: Option<StorageLocation>,
    max_age: Option<Duration>,
    keep: Option<usize>,
}

fn settings(config: ConfigReader) -> Settings {
    let (directory, blocks) = (config.get("directory"), config.get("s3"));
    if directory.is_set() == blocks.is_set() && *directory.value != UNKNOWN && *blocks.value != UNKNOWN {
        directory.fault("Set one of directory and s3.");
    }
    let in_s3 = blocks.first().and_then(|block| {
        let s3 = read_s3(&block);
        if block.get("bucket").is_absent() {
            block.get("bucket").fault("The bucket is missing. Say which one to keep snapshots in.");
        }
        let prefix = block.get("prefix").word().unwrap_or_default();
        block
            .get("bucket")
            .parse(|bucket| StorageLocation::parse(&format!("s3://{bucket}/{}", prefix.trim_matches('/')), &s3))
    });
    Settings {
        spec: read_access(&config),
        location: directory.parse(|text| StorageLocation::parse(text, &S3::default())).or(in_s3),
        max_age: config.get("max_age").duration(),
        keep: config.get("keep").number(1..=100_000),
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Refreshed {
    now: Timestamp,
    vanished: bool,
}

pub struct Snapshot(pub Flexkube);

impl Snapshot {
    async fn take(&self, diags: &mut Diagnostics, planned: ValueAny) -> Option<(ValueAny, Refreshed)> {
        let Settings { spec, location, keep, .. } = Reader::quietly(diags, &planned, settings)?;
        let (spec, location) = spec.zip(location)?;
        let (observer, snapshots) = (
            Observer::new(self.0.env.clone(), Actor::as_applied(&spec)),
            SnapshotSet { location, incarnation: spec.incarnation },
        );
        let take = async {
            let source = self.0.unless_stopped(observer.snapshot_source()).await?;
            snapshots.add(&source.client()?, &self.0.stop, |_, _| {}).await
        };
        let taken = diags.check("The snapshot failed", take.await)?;
        if let Some(keep) = keep
            && let Err(error) = self.0.unless_stopped(snapshots.prune(&taken, keep)).await
        {
            diags.warn("Old snapshots were not deleted", format!("{error:#}"));
        }
        let outputs = object! { url: taken.location.to_string(), revision: taken.revision, sha256: taken.sha256, size_bytes: taken.size as i64, taken_at: rfc3339(taken.taken_at) };
        Some((planned.with(outputs), Refreshed::default()))
    }
}

impl Upgrade for Snapshot {}

#[async_trait]
impl Resource for Snapshot {
    type State<'a> = ValueAny;
    type PrivateState<'a> = Refreshed;
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        schema::of(&BLOCK)
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, settings).map(drop)
    }

    async fn read<'a>(
        &self,
        diags: &mut Diagnostics,
        state: ValueAny,
        _: Refreshed,
        _: (),
    ) -> Option<(ValueAny, Refreshed)> {
        let s3 = if let Some(StorageLocation::Object(s3, _)) = Reader::quietly(diags, &state, settings)?.location {
            s3
        } else {
            S3::default()
        };
        let location = StorageLocation::parse(state.field("url").as_text()?, &s3).ok()?;
        let size = tokio::time::timeout(Duration::from_secs(10), location.size())
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let size =
            size.map_err(|error| diags.warn("The snapshot could not be checked", format!("{location}: {error:#}")));
        let vanished = size.is_ok_and(|size| {
            size.map(|size| ValueAny::Number(size as i64)).as_ref() != Some(state.field("size_bytes"))
        });
        Some((state, Refreshed { now: now(), vanished }))
    }

    async fn plan_create<'a>(
        &self,
        _: &mut Diagnostics,
        _: ValueAny,
        config: ValueAny,
        _: (),
    ) -> Option<(ValueAny, Refreshed)> {
        Some((config.with(value::outputs(&BLOCK, |_| UNKNOWN)), Refreshed::default()))
    }

    async fn plan_update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        _: ValueAny,
        config: ValueAny,
        private: Refreshed,
        _: (),
    ) -> Option<(ValueAny, Refreshed, Vec<AttributePath>)> {
        let (new, old) = (Reader::quietly(diags, &config, settings)?, Reader::quietly(diags, &prior, settings)?);
        let age = private.now - prior.field("taken_at").as_text().and_then(parse_rfc3339).unwrap_or(0);
        let triggers = |state: &ValueAny| {
            Some(state.field("triggers").clone())
                .filter(|triggers| *triggers != ValueAny::Null && *triggers != object! {})
        };
        let moved =
            new.location.map(|location| location.to_string()) != old.location.map(|location| location.to_string());
        let undecided = ["directory", "s3", "max_age"].iter().any(|name| config.field(name).has_unknown());
        let due = private.vanished
            || moved
            || undecided
            || triggers(&config) != triggers(&prior)
            || new.max_age.is_some_and(|limit| age > limit.as_secs() as i64);
        Some((
            if due { config.with(value::outputs(&BLOCK, |_| UNKNOWN)) } else { carried_over(&config, &prior, &BLOCK) },
            private,
            vec![],
        ))
    }

    async fn plan_destroy<'a>(&self, _: &mut Diagnostics, _: ValueAny, private: Refreshed, _: ()) -> Option<Refreshed> {
        Some(private)
    }

    async fn create<'a>(
        &self,
        diags: &mut Diagnostics,
        planned: ValueAny,
        _: ValueAny,
        _: Refreshed,
        _: (),
    ) -> Option<(ValueAny, Refreshed)> {
        self.take(diags, planned).await
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        _: ValueAny,
        planned: ValueAny,
        _: ValueAny,
        private: Refreshed,
        _: (),
    ) -> Option<(ValueAny, Refreshed)> {
        if *planned.field("url") == UNKNOWN { self.take(diags, planned).await } else { Some((planned, private)) }
    }

    async fn destroy<'a>(&self, _: &mut Diagnostics, _: ValueAny, _: Refreshed, _: ()) -> Option<()> {
        Some(())
    }
}

//! `flexkube_pki`.

mod convert;
mod layout;

use super::config_reader::{Reader, Tell};
use super::schema;
use super::value::{self, Edit, UNKNOWN, carried_over, object, without_go_blanks};
use crate::pki::pem;
use crate::pki::renewal::Renewal;
use crate::pki::tree::{Settings, Slot, Tree};
use crate::plugin::Upgrade;
use crate::support::{Timestamp, now, random_id, rfc3339, sha256};
use anyhow::Context;
use async_trait::async_trait;
use convert::Shown;
use layout::BLOCK;
use serde::{Deserialize, Serialize};
use tf_provider::schema::Schema;
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostics, Resource};

/// A plan may not read the clock, so it goes by that of the last refresh.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Refreshed {
    now: Timestamp,
}

pub struct Pki;

fn stored_tree(diags: &mut Diagnostics, state: &ValueAny) -> Option<Tree> {
    let Some(text) = state.field("state_yaml").as_text() else { return Some(Tree::default()) };
    let mut tree = Tree::from_yaml(text)
        .map_err(|cause| diags.error_out("The PKI's state cannot be read", format!("state_yaml is damaged: {cause}.")))
        .ok()?;
    tree.slots.entry(Slot::Top).or_default();
    Some(tree)
}

fn plan(diags: &mut Diagnostics, config: &ValueAny, prior: &Tree, now: Timestamp) -> Option<(Tree, Renewal)> {
    let wanted = Reader::quietly(diags, config, convert::read)?;
    let renewal = Renewal::plan(&wanted, prior, now)
        .map_err(|(slot, cause)| diags.error_out(format!("{slot} cannot be issued"), cause))
        .ok()?;
    Some((wanted, renewal))
}

fn outputs(tree: &Tree, order: &ValueAny) -> ValueAny {
    let shown = Shown { tree, work: &Default::default(), order };
    let ends = tree.slots.values().filter_map(Settings::expiry);
    object! { state: shown.state(|key| sha256(key)), state_sensitive: shown.state(str::to_owned), state_yaml: tree.to_yaml(), expires_at: ends.min().map(rfc3339) }
}

fn planned(diags: &mut Diagnostics, prior: &ValueAny, config: ValueAny, now: Timestamp) -> Option<ValueAny> {
    let id = if *prior == ValueAny::Null { UNKNOWN } else { prior.field("id").clone() };
    let unknown = config.clone().with(value::outputs(&BLOCK, |_| UNKNOWN)).with(object! { id: id });
    if config.has_unknown() {
        return Some(unknown);
    }
    let old = stored_tree(diags, prior)?;
    let (_, renewal) = plan(diags, &config, &old, now)?;
    for (slot, end) in &renewal.expiring {
        diags.warn(
            format!("{slot} nears its end"),
            format!("It ends on {}, and comes from the configuration. Supply a renewed one.", rfc3339(*end)),
        );
    }
    if !renewal.reasons.is_empty() {
        diags.warn("Certificates will be issued again", renewal.reasons.join("\n"));
    }
    Some(match renewal.work.is_empty() {
        true if renewal.tree == old => carried_over(&config, prior, &BLOCK),
        true => unknown.with(outputs(&renewal.tree, prior.field("state"))),
        // A new resource's every leaf would fill the screen, and say nothing.
        false if *prior == ValueAny::Null => unknown,
        false => unknown.with(object! { state: Shown { tree: &renewal.tree, work: &renewal.work, order: prior.field("state") }.state(|key| sha256(key)) }),
    })
}

async fn apply(
    diags: &mut Diagnostics,
    prior: &ValueAny,
    planned: ValueAny,
    config: &ValueAny,
    planned_at: Timestamp,
) -> Option<(ValueAny, Refreshed)> {
    let old = stored_tree(diags, prior)?;
    let (wanted, renewal) = plan(diags, config, &old, planned_at)?;
    let issued = tokio::task::spawn_blocking(move || renewal.carry_out(&wanted, now())).await;
    let tree = diags
        .check("A certificate cannot be issued", issued.context("the work was cut off").and_then(|issued| issued))?;
    Some((
        planned.with(outputs(&tree, prior.field("state"))).with(object! { id: random_id() }),
        Refreshed { now: now() },
    ))
}

#[async_trait]
impl Resource for Pki {
    type State<'a> = ValueAny;
    type PrivateState<'a> = Refreshed;
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        schema::of(&BLOCK)
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, |config| {
            schema::refuse_outputs(&config);
            convert::read(config);
        })
    }

    async fn read<'a>(
        &self,
        _: &mut Diagnostics,
        state: ValueAny,
        _: Refreshed,
        _: (),
    ) -> Option<(ValueAny, Refreshed)> {
        Some((state, Refreshed { now: now() }))
    }

    async fn plan_create<'a>(
        &self,
        diags: &mut Diagnostics,
        _: ValueAny,
        config: ValueAny,
        _: (),
    ) -> Option<(ValueAny, Refreshed)> {
        Some((planned(diags, &ValueAny::Null, config, now())?, Refreshed::default()))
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
        Some((planned(diags, &prior, config, private.now)?, private, vec![]))
    }

    async fn plan_destroy<'a>(&self, _: &mut Diagnostics, _: ValueAny, private: Refreshed, _: ()) -> Option<Refreshed> {
        Some(private)
    }

    async fn create<'a>(
        &self,
        diags: &mut Diagnostics,
        planned: ValueAny,
        config: ValueAny,
        _: Refreshed,
        _: (),
    ) -> Option<(ValueAny, Refreshed)> {
        apply(diags, &ValueAny::Null, planned, &config, now()).await
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: ValueAny,
        config: ValueAny,
        private: Refreshed,
        _: (),
    ) -> Option<(ValueAny, Refreshed)> {
        apply(diags, &prior, planned, &config, private.now).await
    }

    async fn destroy<'a>(&self, _: &mut Diagnostics, _: ValueAny, _: Refreshed, _: ()) -> Option<()> {
        Some(())
    }

    async fn import<'a>(&self, diags: &mut Diagnostics, id: String) -> Option<(ValueAny, Refreshed)> {
        let path = id.trim().strip_prefix("file:").unwrap_or(id.trim());
        let tree = diags
            .check("The PKI cannot be imported", read_file(path).with_context(|| format!("Cannot import {path}")))?;
        // The arguments are the settings alone: keys and certificates there would never be renewed.
        let settings =
            |node: &Settings| Settings { x509_certificate: None, public_key: None, private_key: None, ..node.clone() };
        let bare = Tree {
            slots: tree.slots.iter().map(|(slot, node)| (slot.clone(), settings(node))).collect(),
            ..tree.clone()
        };
        let arguments = Shown { tree: &bare, work: &Default::default(), order: &ValueAny::Null }.state(str::to_owned);
        let arguments = without_empty_certificates(without_go_blanks(arguments.only().clone(), &BLOCK));
        Some((arguments.with(outputs(&tree, &ValueAny::Null)).with(object! { id: random_id() }), Refreshed::default()))
    }
}

fn read_file(path: &str) -> anyhow::Result<Tree> {
    use std::io::Read;
    let mut bytes = vec![];
    std::fs::File::open(path)?.take(crate::support::yaml::LARGEST as u64 + 1).read_to_end(&mut bytes)?;
    let mut tree = Tree::from_yaml(&crate::support::decode_text(&bytes)).map_err(anyhow::Error::msg)?;
    anyhow::ensure!(
        tree.slots.values().any(|node| node.x509_certificate.is_some()),
        "it holds no certificates. Give a state_yaml, or libflexkube's state.yaml"
    );
    for (slot, node) in tree.slots.iter().filter(|(_, node)| node.x509_certificate.is_some()) {
        anyhow::ensure!(node.identity().is_some(), "the certificate and key of {slot} are damaged, or not a pair");
    }
    // `state` shows certificates and public keys, so a private key that was saved beside one is left out.
    for node in tree.slots.values_mut() {
        if node.x509_certificate.as_deref().is_some_and(pem::holds_private_key) {
            node.x509_certificate = node.identity().map(|identity| identity.chain.pem());
        }
        node.public_key.take_if(|text| pem::holds_private_key(text));
    }
    Ok(tree)
}

/// Drops the blocks that say nothing.
fn without_empty_certificates(value: ValueAny) -> ValueAny {
    let ValueAny::Map(fields) = value else { return value };
    let prune = |(name, field): (String, ValueAny)| match field {
        ValueAny::List(items) if name.contains("certificate") || name.ends_with("ca") => {
            let named = name.ends_with("certificates");
            let says_something = |item: &ValueAny| match item {
                _ if named => !item.field("certificate").elements().is_empty(),
                ValueAny::Map(fields) => fields.values().any(|field| *field != ValueAny::Null),
                _ => true,
            };
            (name, value::list(items.into_iter().map(without_empty_certificates).filter(says_something)))
        }
        ValueAny::List(items) => (name, value::list(items.into_iter().map(without_empty_certificates))),
        other => (name, other),
    };
    ValueAny::Map(fields.into_iter().map(prune).collect())
}

impl Upgrade for Pki {
    fn upgrade_state(&self, diags: &mut Diagnostics, stored: ValueAny) -> ValueAny {
        if *stored.field("expires_at") != ValueAny::Null {
            return stored;
        }
        // The YAML stays as the Go provider wrote it, so that the clusters which use it see no change.
        let (yaml, tree) = (stored.field("state_yaml").clone(), stored_tree(diags, &stored).unwrap_or_default());
        let outputs = outputs(&tree, stored.field("state"));
        without_go_blanks(stored, &BLOCK).with(outputs).with(object! { state_yaml: yaml })
    }
}

//! `flexkube_etcd_cluster`.

pub mod config;
pub mod diagnostics;
pub mod layout;
pub mod outputs;
mod ports;
mod protection;

use super::config_reader::{Reader, Tell};
use super::value::{Edit, carried_over, list, object, without_go_blanks};
use super::{Flexkube, schema, ssh};
use crate::cluster::Actor;
use crate::cluster::config::input::{ClusterConfig, Restore};
use crate::cluster::config::placement::Hints;
use crate::cluster::config::{Member, Spec, flags};
use crate::cluster::observer::Observer;
use crate::cluster::private_state::PrivateState;
use crate::cluster::reconciler::Reconciler;
use crate::cluster::reconciler::create::create;
use crate::cluster::reconciler::destroy::destroy;
use crate::cluster::reconciler::ports::first_ports;
use crate::cluster::record::Phase;
use crate::compat::libflexkube;
use crate::env::Env;
use crate::import;
use crate::pki::tree::Tree;
use crate::plugin::Upgrade;
use crate::support::{Timestamp, now, random_id};
use async_trait::async_trait;
use config::Known;
use layout::BLOCK;
use outputs::Expected;
use ports::{joiners_to_fit_in, picks_its_ports};
use protection::{PROTECTION, refuse_if_protected};
use tf_provider::schema::Schema;
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostics, Resource};

pub struct Cluster(pub Flexkube);

fn stored_spec(diags: &mut Diagnostics, state: &ValueAny) -> Option<Spec> {
    let spec = Spec::from_access(state.field("access").as_text().unwrap_or_default());
    spec.map_err(|cause| diags.error_out("The cluster's state cannot be read", cause)).ok()
}

/// Validation has given its own warnings, and the plan gives these.
fn resolve(
    diags: &mut Diagnostics,
    config: &ValueAny,
    old: Option<&Spec>,
    hints: &Hints,
    now: Timestamp,
) -> Option<(ClusterConfig, Spec)> {
    let parsed = Reader::quietly(diags, config, |config| config::cluster(&config))?;
    let mut faults = vec![];
    let spec = Spec::resolve(&parsed, old, hints, now, &mut faults);
    faults.retain(|_| Known::of(config) > Known::Little);
    Reader::run(diags, config, |config| config::report(&config, faults))?;
    Some((parsed, spec))
}

fn pending_restore<'a>(parsed: &'a ClusterConfig, old: &Spec) -> Option<&'a Restore> {
    parsed.restore.as_ref().filter(|restore| old.restore_id.as_ref() != Some(&restore.id))
}

impl Cluster {
    async fn bootstrap(
        &self,
        diags: &mut Diagnostics,
        planned: &ValueAny,
        parsed: &ClusterConfig,
        mut spec: Spec,
    ) -> Option<(ValueAny, PrivateState)> {
        let mut reconciler = Reconciler::new(self.0.env.clone(), Actor::for_cluster(&spec, None, None), &self.0.stop);
        let outcome = create(&mut reconciler, parsed.restore.as_ref(), config::timeout(planned, "create", 30)).await;
        let mut private_state = PrivateState::default();
        diagnostics::tell_outcome(diags, &reconciler, outcome, &mut private_state).then_some(())?;
        spec.remember_hosts(reconciler.observer.network.host_keys());
        Some((finished(planned, &ValueAny::Null, &spec, &reconciler), private_state))
    }

    async fn tear_down(
        &self,
        diags: &mut Diagnostics,
        state: &ValueAny,
        spec: &Spec,
        private_state: &PrivateState,
    ) -> Option<Reconciler> {
        let mut reconciler = Reconciler::new(self.0.env.clone(), private_state.cluster_actor(spec, spec), &self.0.stop);
        reconciler.observer.suspect(private_state.unreachable_hosts());
        let outcome = destroy(&mut reconciler, config::timeout(state, "delete", 10)).await;
        reconciler.take_warnings().into_iter().for_each(|warning| diags.warn(warning.summary, warning.detail));
        diags.check("The cluster cannot be destroyed", outcome).map(|()| reconciler)
    }
}

fn finished(planned: &ValueAny, prior: &ValueAny, spec: &Spec, reconciler: &Reconciler) -> ValueAny {
    let seen = outputs::of_inventory(spec, reconciler.last.as_ref(), prior, planned.field("state"));
    let config_yaml = outputs::config_yaml(spec, planned.field("pki_yaml").as_text());
    planned
        .clone()
        .with(outputs::of_spec(spec, reconciler.last.as_ref()))
        .with(seen)
        .with(object! { id: &spec.incarnation, config_yaml: config_yaml })
}

#[async_trait]
impl Resource for Cluster {
    type State<'a> = ValueAny;
    type PrivateState<'a> = PrivateState;
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        schema::of(&BLOCK)
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, |config| {
            schema::refuse_outputs(&config);
            let mut faults = vec![];
            Spec::resolve(&config::cluster(&config), None, &Hints::default(), now(), &mut faults);
            config::report(&config, faults.into_iter().filter(|fault| fault.fatal && !fault.needs_plan));
        })
    }

    async fn read<'a>(
        &self,
        diags: &mut Diagnostics,
        state: ValueAny,
        mut private_state: PrivateState,
        _: (),
    ) -> Option<(ValueAny, PrivateState)> {
        let mut spec = stored_spec(diags, &state)?;
        if spec.members.is_empty() {
            return Some((
                state,
                PrivateState { now: Some(now()), hints: private_state.hints, ..PrivateState::default() },
            ));
        }
        if self.0.postpones_refresh(diags, &format!("the cluster {}", spec.name), spec.members.values()) {
            return Some((state, PrivateState { now: Some(now()), refresh_id: random_id(), ..private_state }));
        }
        let observer = Observer::new(self.0.env.clone(), private_state.cluster_actor(&spec, &spec));
        let inventory =
            diags.check("The cluster cannot be read", self.0.unless_stopped(observer.take_steady_inventory()).await)?;
        let no_trace = inventory.observation.observed_members.iter().all(|observed| {
            observed.host_state.as_ref().is_ok_and(|host_state| {
                host_state.process.is_none()
                    && !host_state.peer_certificate.as_ref().is_some_and(|peer_certificate| peer_certificate.is_valid())
            })
        });
        if inventory.record.phase == Phase::Destroyed && no_trace {
            diags.warn(
                format!("The cluster {} was destroyed", spec.name),
                "Its hosts say so, and none of its containers is left. It is taken out of the state.",
            );
            return Some((ValueAny::Null, private_state));
        }
        diagnostics::tell_refresh(diags, &observer.actor, &inventory, &mut private_state);
        spec.remember_hosts(observer.network.host_keys());
        let seen = outputs::of_inventory(&spec, Some(&inventory), &state, state.field("state"));
        Some((state.with(outputs::of_spec(&spec, Some(&inventory))).with(seen), private_state))
    }

    async fn plan_create<'a>(
        &self,
        diags: &mut Diagnostics,
        _: ValueAny,
        config: ValueAny,
        _: (),
    ) -> Option<(ValueAny, PrivateState)> {
        let (parsed, spec) = resolve(diags, &config, None, &Hints::default(), now())?;
        let known = Known::of(&config);
        if spec.members.is_empty() && known > Known::Little {
            diags.error_out("The cluster has no members", "A new cluster needs size and hosts, or a member block.");
            return None;
        }
        let expected = Expected {
            spec: &spec,
            old: None,
            known,
            ports_open: picks_its_ports(&parsed),
            same_data: false,
            undisturbed: &|_| false,
        };
        Some((config.with(expected.outputs(&ValueAny::Null)), PrivateState::default()))
    }

    async fn plan_update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        _: ValueAny,
        config: ValueAny,
        private_state: PrivateState,
        _: (),
    ) -> Option<(ValueAny, PrivateState, Vec<AttributePath>)> {
        let (old, known) = (stored_spec(diags, &prior)?, Known::of(&config));
        let (parsed, spec) = resolve(diags, &config, Some(&old), &private_state.hints, private_state.now.unwrap_or(0))?;
        let restore = pending_restore(&parsed, &old).filter(|_| !old.members.is_empty());
        let has_no_members = protection::has_no_members(&config, &spec);
        if !old.members.is_empty() {
            protection::refuse_unplanned_emptying(diags, &old, &private_state, has_no_members)?;
        }
        let emptied = has_no_members == Some(true) && !old.members.is_empty();
        let forecast = private_state.forecast(&private_state.cluster_actor(&spec, &old)).filter(|_| {
            known > Known::Little && restore.is_none() && !spec.members.is_empty() && !old.members.is_empty()
        });
        if emptied {
            refuse_if_protected(diags, &[&prior, &config], "remove every member")?;
            protection::warn_of_emptying(diags, &spec.name, &config);
        } else if let Some(restore) = restore {
            if private_state.restoring() != Some(&restore.id) {
                refuse_if_protected(diags, &[&prior, &config], "replace its data")?;
            }
            diagnostics::warn_of_restore(diags, &spec.name, restore);
        } else if let Some(forecast) = &forecast {
            diagnostics::tell_forecast(diags, &format!("the cluster {}", spec.name), forecast, known == Known::All);
        }
        if let Some(id) = private_state.restoring().filter(|id| !emptied && restore.is_none_or(|own| own.id != **id)) {
            diagnostics::warn_of_unfinished_restore(diags, &spec.name, id);
        }
        let restore_id = config.field("restore").only().field("id").as_text();
        let done_before = restore_id.is_some() && restore_id == old.restore_id.as_deref();
        if parsed.restore.is_none() && config.field("restore").has_unknown() && !done_before {
            diagnostics::warn_of_unknown_restore(diags, &spec.name);
        }
        diagnostics::warn_of_plain_text(diags, &spec);
        let idle = !private_state.unfinished && forecast.as_ref().is_none_or(|forecast| forecast.is_idle());
        if idle && spec == old && carried_over(&config, &prior, &BLOCK) == prior {
            return Some((prior, private_state, vec![]));
        }
        // Not by the forecast, which may grow once certificates are known. What was planned as known must then stand.
        let recreated = |member: &Member| {
            let running = private_state
                .observation
                .as_ref()
                .and_then(|seen| seen.member(&member.key())?.process())
                .map(|process| process.hash.clone());
            let settled = old.members.get(&member.name).filter(|old| old.key() == member.key()).map(Member::hash);
            running.or(settled) != Some(member.hash())
        };
        let same_data = restore.is_none()
            && !emptied
            && !private_state.unfinished
            && !old.members.is_empty()
            && !config.field("restore").has_unknown();
        let undisturbed = &|member: &Member| same_data && !recreated(member);
        let ports_open = !joiners_to_fit_in(&parsed, &spec, &old).is_empty();
        let planned =
            Expected { spec: &spec, old: Some(&old), known, ports_open, same_data, undisturbed }.outputs(&prior);
        Some((config.with(planned), private_state, vec![]))
    }

    async fn plan_destroy<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        private_state: PrivateState,
        _: (),
    ) -> Option<PrivateState> {
        refuse_if_protected(diags, &[&prior], "destroy it")?;
        diagnostics::warn_of_purge(diags, &prior);
        Some(private_state)
    }

    async fn create<'a>(
        &self,
        diags: &mut Diagnostics,
        planned: ValueAny,
        config: ValueAny,
        _: PrivateState,
        _: (),
    ) -> Option<(ValueAny, PrivateState)> {
        let warnings = diags.warnings.len();
        let (parsed, mut spec) = resolve(diags, &config, None, &Hints::default(), now())?;
        let chosen = self.0.unless_stopped(first_ports(self.0.env.clone(), &spec, !picks_its_ports(&parsed))).await;
        let hints = diags.check("The cluster cannot be created", chosen)?;
        if hints != Hints::default() {
            (_, spec) = resolve(diags, &config, None, &hints, now())?;
        }
        diags.warnings.truncate(warnings);
        self.bootstrap(diags, &planned, &parsed, spec).await
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: ValueAny,
        config: ValueAny,
        mut private_state: PrivateState,
        _: (),
    ) -> Option<(ValueAny, PrivateState)> {
        let old = stored_spec(diags, &prior)?;
        // A plan that has promised the same credentials is carried out as of its own time.
        let at = if *planned.field("access") == ValueAny::Unknown { now() } else { private_state.now.unwrap_or(0) };
        let (parsed, spec) = resolve(diags, &config, Some(&old), &private_state.hints, at)?;
        let with_hints = |hints: &Hints| Some(resolve(diags, &config, Some(&old), hints, at)?.1);
        let mut spec = ports::fit_in(&self.0, (&parsed, &old), spec, &private_state.hints, with_hints).await?;
        diags.warnings.clear();
        if spec.members.is_empty() {
            let emptied = Spec { purge_data: spec.purge_data, ..old };
            let reconciler = self.tear_down(diags, &planned, &emptied, &private_state).await?;
            let hints = if emptied.members.is_empty() { private_state.hints } else { Hints::to_resume(&emptied) };
            return Some((
                finished(&planned, &prior, &spec, &reconciler),
                PrivateState { now: Some(now()), hints, ..PrivateState::default() },
            ));
        } else if old.members.is_empty() {
            return self.bootstrap(diags, &planned, &parsed, Spec { incarnation: random_id(), ..spec }).await;
        }
        let mut reconciler =
            Reconciler::new(self.0.env.clone(), private_state.cluster_actor(&spec, &old), &self.0.stop);
        reconciler.observer.suspect(private_state.unreachable_hosts());
        let outcome = reconciler.update(pending_restore(&parsed, &old), config::timeout(&planned, "update", 60)).await;
        spec.remember_hosts(reconciler.observer.network.host_keys());
        if diagnostics::tell_outcome(diags, &reconciler, outcome, &mut private_state) {
            return Some((finished(&planned, &prior, &spec, &reconciler), private_state));
        }
        // A restore needs the protection lifted first, and may be the only way to make the cluster serve again.
        let lifts_protection =
            *prior.field(PROTECTION) == ValueAny::Bool(true) && config.field(PROTECTION) != prior.field(PROTECTION);
        let mut prior = prior;
        prior.set(PROTECTION, config.field(PROTECTION));
        if lifts_protection && spec == old && carried_over(&config, &prior, &BLOCK) == prior {
            diags.warnings.append(&mut diags.errors);
            return Some((finished(&planned, &prior, &spec, &reconciler), private_state));
        }
        // The arguments stay as they were, so the next plan shows the change again, and a revert is a change too.
        private_state.note_failed_update(&reconciler, &spec, &old);
        let seen = outputs::of_inventory(&old, reconciler.last.as_ref(), &prior, prior.field("state"));
        Some((prior.with(seen), private_state))
    }

    async fn destroy<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        private_state: PrivateState,
        _: (),
    ) -> Option<()> {
        refuse_if_protected(diags, &[&prior], "destroy or replace it")?;
        let spec = stored_spec(diags, &prior)?;
        self.tear_down(diags, &prior, &spec, &private_state).await.map(drop)
    }

    async fn import<'a>(&self, diags: &mut Diagnostics, id: String) -> Option<(ValueAny, PrivateState)> {
        let imported = self.0.unless_stopped(import::import(&self.0.env, &id)).await;
        let spec = diags.check("The cluster cannot be taken over", imported)?.spec;
        diagnostics::warn_of_plain_text(diags, &spec);
        let state = object! {
            id: &spec.incarnation,
            name: Some(&spec.name).filter(|name| *name != Spec::DEFAULT_NAME),
            image: &spec.defaults.image,
            member: list(spec.members.values().map(|member| outputs::member_arguments(member, &spec.defaults.image))),
            config_yaml: outputs::config_yaml(&spec, None),
        };
        Some((state.with(outputs::of_spec(&spec, None)), PrivateState::default()))
    }
}

impl Upgrade for Cluster {
    fn upgrade_state(&self, diags: &mut Diagnostics, stored: ValueAny) -> ValueAny {
        if let Some(access) = stored.field("access").as_text() {
            Spec::from_access(access).iter().for_each(|spec| self.0.env.pending_creates().forget(&spec.incarnation));
            return stored;
        }
        let state = without_go_blanks(stored, &BLOCK);
        let tree = state.field("pki_yaml").as_text().and_then(|text| Tree::from_yaml(text).ok());
        let fleet =
            libflexkube::read_state(state.field("state_yaml").as_text().unwrap_or("{}")).map_err(anyhow::Error::msg);
        let adopted = fleet.and_then(|fleet| import::from_fleet(&fleet, tree.as_ref(), &[flags::ALLOWED_CN]));
        let way_out = "Take the cluster out with `terraform state rm`, and import it from a member's host";
        let Some(mut spec) =
            diags.check("The Go provider's state cannot be read", adopted.map_err(|error| error.context(way_out)))
        else {
            return state;
        };
        spec.defaults.ssh =
            Reader::run(&mut Diagnostics::default(), &state, |state| ssh::read(&state.get("ssh"))).flatten();
        state.with(outputs::of_spec(&spec, None))
    }
}

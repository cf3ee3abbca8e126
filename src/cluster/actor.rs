//! The resource on whose behalf the reconciler runs, a cluster or a member: what it wants, and what its state says.

use super::config::{LOGIN_VALIDITY, Member, MemberKey, Spec};
use super::record::{Entry, Owner, Phase, Record};
use super::rule::Rule;
use crate::pki::{Certificate, Chain, Identity};
use crate::ssh::{HostKeys, Route, Ssh};
use crate::support::Timestamp;
use std::collections::BTreeMap;

#[derive(Clone)]
pub struct Actor {
    pub spec: Spec,
    pub owner: Owner,
    /// Set for a member resource.
    pub resource_id: Option<String>,
    pub wanted: Vec<Member>,
    /// See `Member::temporary_member`. It is that of the first wanted member.
    pub temporary_member: Option<Member>,
    /// The members as of the resource's last finished apply.
    pub settled: Vec<Member>,
    /// Those of an apply that failed, some of which may have joined.
    pub attempted: Vec<Member>,
    /// Earlier versions of `spec`, whose credentials the members may still ask for.
    pub earlier: Vec<Spec>,
    pub host_keys: HostKeys,
    /// The record as the state last saw it.
    pub remembered: Option<Record>,
}

impl Actor {
    pub fn for_cluster(spec: &Spec, prior: Option<&Spec>, attempt: Option<&Spec>) -> Self {
        let members = |spec: Option<&Spec>| spec.into_iter().flat_map(|spec| spec.members.values().cloned()).collect();
        let earlier: Vec<Spec> = prior.into_iter().chain(attempt).cloned().collect();
        Self {
            owner: Owner::Cluster,
            resource_id: None,
            wanted: members(Some(spec)),
            temporary_member: spec.members.values().next().map(Member::temporary_member),
            settled: members(prior),
            attempted: members(attempt),
            host_keys: earlier.iter().chain([spec]).flat_map(|spec| spec.host_keys.clone()).collect(),
            spec: spec.clone(),
            earlier,
            remembered: None,
        }
    }

    /// For a run that only reads or repairs the cluster, and so wants what was last applied.
    pub fn as_applied(spec: &Spec) -> Self {
        Self::for_cluster(spec, Some(spec), None)
    }

    /// For a run that works on the members of every resource, as they are. Its `spec` may be older than their settings.
    pub fn for_maintenance(spec: &Spec) -> Self {
        Self { wanted: vec![], temporary_member: None, ..Self::as_applied(spec) }
    }

    /// None if the resource neither wants nor has a member.
    pub fn for_member(
        spec: &Spec,
        wanted: Option<&Member>,
        settled: Option<&Member>,
        resource_id: Option<String>,
    ) -> Option<Self> {
        Some(Self {
            spec: spec.clone(),
            owner: Owner::Member(wanted.or(settled)?.name.clone()),
            // A state from before resources had IDs gets the same one in every run, so that a killed run loses nothing.
            resource_id: resource_id.or(settled.map(|member| member.key().stamp())),
            wanted: wanted.into_iter().cloned().collect(),
            temporary_member: wanted.map(Member::temporary_member),
            settled: settled.into_iter().cloned().collect(),
            attempted: vec![],
            earlier: vec![],
            remembered: None,
            host_keys: spec.host_keys.clone(),
        })
    }

    /// For a member resource whose `cluster` has changed. Its member may still admit only the earlier root certificate.
    pub fn with_earlier_access(self, earlier: Option<Spec>) -> Self {
        Self { earlier: earlier.into_iter().collect(), ..self }
    }

    pub fn remembering(self, record: Option<&Record>) -> Self {
        let usable = |record: &&Record| record.incarnation == self.spec.incarnation && record.phase == Phase::Live;
        let remembered = record.filter(usable).map(|record| Record { staging: None, ..record.clone() });
        Self { remembered, ..self }
    }

    /// Whether a supervisor that still has the earlier state would do harm, even where this apply has no step to take.
    pub fn changes_repairs(&self) -> bool {
        let settings = |spec: &Spec| (spec.purge_data, spec.auth_enabled);
        self.owner == Owner::Cluster
            && self.earlier.first().is_some_and(|prior| settings(prior) != settings(&self.spec))
    }

    /// Whether the keys are on the hosts, or were until this apply.
    pub fn uses_key_files(&self) -> bool {
        self.earlier.iter().chain([&self.spec]).any(Spec::has_keys_on_hosts)
    }

    pub fn changes_ca(&self) -> bool {
        self.earlier.first().is_some_and(|prior| self.spec.authority.rejects_root_of(&prior.authority))
    }

    /// A member resource takes over the member that it describes, as when its address in Terraform changes. Any other
    /// member is its own only while the record has its ID.
    pub fn owns(&self, entry: &Entry) -> bool {
        let (Owner::Member(own_name), Owner::Member(name)) = (&self.owner, &entry.owner) else {
            return self.owner == entry.owner;
        };
        let had_it_before_ids = |old: &Member| {
            let predates_ids = self.resource_id == Some(old.key().stamp());
            old.key() == entry.key || predates_ids && [own_name, &old.name].contains(&name)
        };
        self.wanted.iter().any(|member| member.has_key(&entry.key))
            || match entry.resource_id {
                Some(_) if !Rule::ResourcesOwnById.holds() => name == own_name,
                Some(_) => entry.resource_id == self.resource_id,
                None => self.settled.iter().any(had_it_before_ids),
            }
    }

    /// A new entry in the record for one of this actor's members.
    pub fn entry_for(&self, member: &Member) -> Entry {
        Entry { resource_id: self.resource_id.clone(), ..Entry::new(member, &self.owner) }
    }

    pub fn wanted_member(&self, key: &MemberKey) -> Option<&Member> {
        self.wanted.iter().chain(&self.temporary_member).find(|member| member.has_key(key))
    }

    pub fn former_member(&self, key: &MemberKey) -> Option<&Member> {
        self.settled.iter().chain(&self.attempted).find(|member| member.has_key(key))
    }

    /// The newest description of a member.
    pub fn member(&self, key: &MemberKey) -> Option<&Member> {
        self.wanted_member(key).or_else(|| self.known().find(|member| member.has_key(key)))
    }

    /// Every description of a member, the newest first.
    pub fn known(&self) -> impl Iterator<Item = &Member> {
        self.wanted.iter().chain(&self.settled).chain(&self.attempted).chain(self.spec.members.values())
    }

    /// The newest known route to a member's host. A route from the record has no secrets, so it borrows the cluster's.
    pub fn route_to(&self, entry: &Entry) -> Route {
        if let Some(member) = self.wanted.iter().find(|member| member.has_key(&entry.key)) {
            return member.route.clone();
        }
        let on_that_host =
            self.known().find(|member| member.has_key(&entry.key) || member.route.host_id() == entry.route.host_id());
        let defaults = self.spec.defaults.ssh.as_ref();
        match on_that_host {
            Some(member) => self.with_current_login(&member.route),
            None => Route {
                recorded_keys: Some(entry.host_keys.clone()),
                ..entry.route.inheriting(defaults.or(self.known().find_map(|member| member.route.ssh.as_ref())))
            },
        }
    }

    /// A leaving member that logged in as the cluster did follows an edit of the cluster's `ssh` block.
    fn with_current_login(&self, route: &Route) -> Route {
        let (Some(own), Some(new)) = (&route.ssh, &self.spec.defaults.ssh) else { return route.clone() };
        let login = |ssh: &Ssh| (ssh.password.clone(), ssh.private_key.clone());
        let inherited = self
            .earlier
            .iter()
            .filter_map(|spec| spec.defaults.ssh.as_ref())
            .any(|old| login(old) == login(own) && login(old) != login(new));
        match inherited {
            true => Route::over(Ssh { address: own.address.clone(), ..new.clone() }.or(&own.without_secrets())),
            false => route.clone(),
        }
    }

    /// What the record would say, for a cluster that was imported and has none yet.
    pub fn assumed_record(&self) -> Record {
        let mut record = Record::new(&self.spec.incarnation, &self.spec.name);
        record.has_key_files = self.uses_key_files();
        if self.owner != Owner::Cluster {
            record.entries.extend(self.spec.members.values().map(|member| Entry::new(member, &Owner::Cluster)));
        }
        let own: Vec<_> = self.settled.iter().filter(|member| record.entry(&member.key()).is_none()).collect();
        record.entries.extend(own.into_iter().map(|member| self.entry_for(member)));
        record
    }

    /// Marks the record's generation as an apply of this actor, so that supervisors with an older state stop repairing.
    pub fn note_apply(&self, record: &mut Record, now: Timestamp) {
        record.has_key_files |= self.spec.has_keys_on_hosts();
        if record.applied_by(&self.owner) == record.generation {
            return;
        }
        if self.owner == Owner::Cluster {
            (record.applied, record.name) = (record.generation, self.spec.name.clone());
            record.next_index = record.next_index.max(self.spec.next_index);
            let prior =
                self.earlier.first().map(|prior| &prior.authority).filter(|_| Rule::FallbackCertificateIsLeft.holds());
            record
                .fallback_certificates
                .extend(prior.and_then(|prior| self.spec.authority.fallback_certificate(prior, now)));
            return;
        }
        // A resource that only gives a name up must not stop the repairs of the one that has it now.
        let has_successor =
            |name: &String| record.entries.iter().any(|entry| entry.key.name == *name && !self.owns(entry));
        let given_up = self.settled.iter().map(|member| &member.name).filter(|name| !has_successor(name));
        let names: Vec<_> = self.wanted.iter().map(|member| &member.name).chain(given_up).cloned().collect();
        record.applied_by_members.extend(names.into_iter().map(|name| (name, record.generation)));
        for entry in record.entries.iter_mut().filter(|entry| self.owns(entry)) {
            entry.resource_id = self.resource_id.clone();
        }
    }

    /// By fingerprint.
    pub fn cas(&self) -> BTreeMap<String, Certificate> {
        let of_specs = self.earlier.iter().chain([&self.spec]).filter_map(|spec| spec.authority.bundle(None));
        let chains: Vec<Chain> = of_specs.chain(self.known().filter_map(|member| member.trusted.clone())).collect();
        chains.iter().flat_map(Chain::iter).map(|ca| (ca.fingerprint(), ca.clone())).collect()
    }

    /// Those of the record's fallback certificates whose keys this actor has.
    pub fn fallback_logins(&self, record: &Record) -> Vec<Identity> {
        let roots = [&self.spec].into_iter().chain(&self.earlier).filter_map(|spec| spec.authority.root.as_ref());
        let roots = roots.filter(|root| !root.key.is_withheld());
        let pair = |root: &Identity, chain: &Chain| Identity::new(chain.clone(), root.key.clone());
        roots.flat_map(|root| record.fallback_certificates.iter().filter_map(move |chain| pair(root, chain))).collect()
    }

    /// The client certificates with which to log in to etcd, the best first.
    pub fn logins(&self, now: Timestamp) -> Vec<Identity> {
        let mut roots: Vec<_> = [&self.spec]
            .into_iter()
            .chain(&self.earlier)
            .filter_map(|spec| spec.authority.root_now(now, LOGIN_VALIDITY))
            .collect();
        roots.dedup_by(|a, b| a.chain == b.chain);
        roots
    }
}

//! Findings about a cluster or a member that does not serve as it should.

use super::{Evidence, Finding};
use crate::cluster::planner::observation::{ObservedMember, Ownership};
use crate::cluster::planner::{Note, health};
use crate::etcd::quorum as majority;

pub fn quorum(Evidence { inventory, .. }: &Evidence) -> Vec<Finding> {
    let observation = &inventory.observation;
    let finding = health::lack_of_quorum(observation).map(|lack| {
        let members = observation.current_members().count();
        let running = observation.current_members().filter(|member| member.runs()).count();
        Finding::new(
            "quorum",
            format!("The cluster {lack}. {running} of {members} members are seen to run, and {} must serve.", majority(members)),
            "Too many members are down, cut off or slow. The findings for the members say which.",
            "Bring them back, or run terraform apply. If their hosts are gone for good, that says how to rebuild the cluster.",
        )
    });
    finding.into_iter().collect()
}

pub fn alarms(Evidence { inventory, .. }: &Evidence) -> Vec<Finding> {
    let finding = |alarm: String| {
        let cause = match alarm == crate::etcd::Alarm::NoSpace.name() {
            true => "A member's database file has reached its quota.",
            false => "etcd has found that a member's data differs, or a restored snapshot had this alarm.",
        };
        let note = Note::Alarm(alarm);
        Finding::new("alarm", format!("{}.", note.summary()), cause, note.to_string())
    };
    inventory.observation.alarms().into_iter().map(finding).collect()
}

pub fn unhealthy(evidence: &Evidence) -> Vec<Finding> {
    let observation = &evidence.inventory.observation;
    let recorded = observation.observed_members.iter().filter(|member| member.ownership != Ownership::Unrecorded);
    let unmanaged = observation.unmanaged_peers().filter(|peer| !observation.serves(peer)).map(|peer| {
        let figure = format!("It is in etcd's member list at {}, and does not serve.", peer.peer_url);
        Finding::new("unhealthy", figure, "No resource manages it.", "Start it, or remove it with etcdctl.")
            .of(peer.label())
    });
    recorded.filter_map(|member| of_member(evidence, member)).chain(unmanaged).collect()
}

fn of_member(evidence: &Evidence, member: &ObservedMember) -> Option<Finding> {
    let (observation, key) = (&evidence.inventory.observation, &member.key);
    let (reason, status) = (health::reason(evidence.inventory, member, &[])?, observation.health_of(member));
    let (check, cause, way_out) = match status {
        "diverged" => (
            "divergence",
            "Its disk or its memory has changed the data, or a bug in etcd has. It serves wrong values.",
            match observation.refusal_without_majority() {
                Some(refusal) => refusal.to_string(),
                None => {
                    "Run terraform apply, or let the supervisor act. The member then rejoins, and its old data stays on its host."
                        .into()
                }
            },
        ),
        "drained" => ("drained", "Somebody has run `drain`.", format!("Run `resume {}`.", member.location.address)),
        "unreachable" => (
            "unreachable",
            "The host, its sshd or its runtime is down, or the SSH settings are wrong.",
            "Bring the host back, or take the member out of the configuration.".into(),
        ),
        "unhealthy" => (
            "unhealthy",
            "It is cut off from its peers, too slow, or too few of them run.",
            format!("See the other findings, and `logs {key}`."),
        ),
        _ => (
            "unhealthy",
            "It has crashed, or somebody has changed its host.",
            format!("Read `logs {key}`, and run terraform apply."),
        ),
    };
    Some(Finding::new(check, format!("It is {status}: {}.", reason.trim_end_matches('.')), cause, way_out).of(key))
}

pub fn blocked_peers(evidence: &Evidence) -> Vec<Finding> {
    let observation = &evidence.inventory.observation;
    let blocked = |member: &ObservedMember| {
        let links = evidence.links.iter().filter(|link| link.to == member.key.name && link.round_trip.is_none());
        let sources: Vec<_> = links.map(|link| link.from.as_str()).collect();
        let figure = format!("{} cannot connect to its peer port, {}.", sources.join(" and "), member.key.peer_url);
        let (cause, way_out) =
            ("A firewall or a route is in the way.", "Open the peer port between all hosts of the cluster, both ways.");
        (!sources.is_empty()).then(|| Finding::new("peer-unreachable", figure, cause, way_out).of(&member.key))
    };
    // A member of which nothing is known may simply be down.
    let is_up = |member: &&ObservedMember| member.runs() || observation.status_at(member).is_some();
    observation.current_members().filter(is_up).filter_map(blocked).collect()
}

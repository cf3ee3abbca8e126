//! `flexkube_containers`: plain containers with their files.

use super::node::{Node, Reader, Tell, absolute_path, word};
use super::schema::{
    self, FLAG, NUMBER, TEXT, any_number, at_most_one, block, computed, list_of, map_of, optional, required, secret,
};
use super::value::{self, Edit, UNKNOWN, carried_over, list, map, object, without_go_blanks};
use super::{Flexkube, container_state, ssh};
use crate::cluster::import::Origin;
use crate::cluster::spec::wish::HostWish;
use crate::container::fleet::{self, Fleet, Placed};
use crate::container::{Container, Engines, Mount, Port, Socket, libflexkube};
use crate::host::{Hosts, Route};
use crate::plugin::Upgrade;
use crate::support::random_id;
use async_trait::async_trait;
use std::collections::BTreeSet;
use std::sync::LazyLock;
use tf_provider::schema::Block;
use tf_provider::schema::Schema;
use tf_provider::value::ValueAny;
use tf_provider::{AttributePath, Diagnostics, Resource};

const BLOCKS: &str = "host_configured_container";

static BLOCK: LazyLock<Block> = LazyLock::new(|| {
    let mount = [
        (
            "source",
            optional(TEXT, "Required. A path on the host. With a final slash, the directory is made if it is missing."),
        ),
        ("target", optional(TEXT, "Required. The path in the container.")),
        ("propagation", optional(TEXT, "Docker's bind propagation, such as `rshared`.")),
    ];
    let port = [
        ("ip", optional(TEXT, "The host's address to publish on. Default: all.")),
        ("port", optional(NUMBER, "The port, on the host and in the container alike.")),
        ("protocol", optional(TEXT, "`tcp`, `udp` or `sctp`. Default `tcp`.")),
    ];
    let config = [
        (
            "name",
            required(TEXT, "The container's name in Docker. It is never taken from a container that is not ours."),
        ),
        ("image", required(TEXT, "Pulled if the host lacks it.")),
        ("args", optional(list_of(TEXT), "The command or its arguments.")),
        ("entrypoint", optional(list_of(TEXT), "Default: the image's.")),
        ("env", secret(optional(map_of(TEXT), "Environment variables."))),
        ("user", optional(TEXT, "The user to run as. A numeric one also owns `config_files`.")),
        ("group", optional(TEXT, "The group to run as. A numeric one also owns `config_files`.")),
        ("network_mode", optional(TEXT, "Docker's network mode, such as `host`.")),
        ("pid_mode", optional(TEXT, "Docker's PID mode.")),
        ("ipc_mode", optional(TEXT, "Docker's IPC mode.")),
        ("privileged", optional(FLAG, "Default `false`.")),
    ];
    let config = block(
        "What to run. Required.",
        config,
        [
            ("mount", any_number(block("A bind mount.", mount, []))),
            ("port", any_number(block("A published port.", port, []))),
        ],
    );
    let docker = block(
        "Docker.",
        [("host", optional(TEXT, "Where Docker listens, as the host sees it. Default `unix:///var/run/docker.sock`."))],
        [],
    );
    let runtime = block("The container engine.", [], [("docker", at_most_one(docker))]);
    let container =
        block("The container. Required.", [], [("config", at_most_one(config)), ("runtime", at_most_one(runtime))]);
    let own = [
        ("name", required(TEXT, "Tells this block from the others.")),
        (
            "config_files",
            secret(optional(
                map_of(TEXT),
                "Contents by path on the host, written with mode 0600. A change restarts nothing, and files outlive the container.",
            )),
        ),
    ];
    let outputs = vec![
        ("id", computed(TEXT, "Random, and made at creation.")),
        ("host_keys", computed(map_of(TEXT), "The SSH key that each host first presented.")),
    ];
    let blocks = [(
        BLOCKS,
        any_number(block(
            "One container on one host.",
            own,
            [("container", at_most_one(container)), ssh::host_block()],
        )),
    )];
    block(
        "Containers with their files, on any hosts. Only a container that changed is recreated.",
        [outputs, container_state::attributes()].concat(),
        blocks,
    )
});

pub fn image(text: &str) -> Result<String, String> {
    match text.len() <= 512
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c))
        && !text.contains("..")
        && !text.contains("//")
    {
        true => Ok(text.into()),
        false => Err(format!("{text:?} is not the name of an image. Write it as in registry.example/etcd:v3.5.33.")),
    }
}

pub fn mount(block: &Node) -> Option<Mount> {
    let (source, target) = (block.get("source").required(absolute_path), block.get("target").required(absolute_path));
    let propagation = block.get("propagation").one_of(&["private", "rprivate", "shared", "rshared", "slave", "rslave"]);
    Some(Mount { propagation: propagation.map(String::from), ..Mount::bind(&source?, &target?) })
}

pub fn distinct_mounts(blocks: &Node, read: impl Fn(&Node) -> Option<Mount>) -> Vec<Mount> {
    let mut targets = BTreeSet::new();
    let read = |block: &Node| {
        let mount = read(block)?;
        if !targets.insert(mount.normal().target) {
            block.get("target").fault(format!("Two mounts have the target {}. Keep one.", mount.target));
        }
        Some(mount)
    };
    blocks.items().iter().filter_map(read).collect()
}

fn read_container(config: &Node) -> Container {
    let port = |block: &Node| {
        if block.get("port").is_absent() {
            block.get("port").fault("Say which port to publish.");
        }
        let ip = block.get("ip").parse(|text| {
            text.parse::<std::net::IpAddr>()
                .map(|_| text.to_owned())
                .map_err(|_| format!("{text:?} is not an IP address."))
        });
        let protocol = block.get("protocol").one_of(&["tcp", "udp", "sctp"]).unwrap_or("tcp").into();
        Some(Port { ip: ip.unwrap_or_default(), port: block.get("port").port()?, protocol, published: None })
    };
    let name = |text: &str| match crate::cluster::spec::is_name(text) {
        true => Ok(text.to_owned()),
        false => Err(format!(
            "{text:?} cannot name a container. Use letters, digits, '_', '.' and '-', starting with a letter or digit."
        )),
    };
    for (_, value) in config.get("env").entries().iter().filter(|(name, _)| name.is_empty() || name.contains('=')) {
        value.fault("A variable's name cannot be empty or contain '='.");
    }
    Container {
        name: config.get("name").required(name).unwrap_or_default(),
        image: config.get("image").required(image).unwrap_or_default(),
        args: config.get("args").texts(),
        entrypoint: config.get("entrypoint").texts(),
        env: config.get("env").text_map(),
        user: config.get("user").word(),
        group: config.get("group").word(),
        network_mode: config.get("network_mode").word(),
        pid_mode: config.get("pid_mode").word(),
        ipc_mode: config.get("ipc_mode").word(),
        privileged: config.get("privileged").flag().unwrap_or(false),
        mounts: distinct_mounts(&config.get("mount"), mount),
        ports: config.get("port").items().iter().filter_map(port).collect(),
        ..Container::default()
    }
}

fn read_fleet(config: &Node) -> Fleet {
    let mut fleet = Fleet::new();
    for block in config.get(BLOCKS).items() {
        let container = block.get("container").first();
        let Some(settings) = container.as_ref().and_then(|container| container.get("config").first()) else {
            if !block.get("container").value.has_unknown() {
                block.fault("This needs a container block, with a config block in it.");
            }
            continue;
        };
        let docker = container.and_then(|container| container.get("runtime").first()?.get("docker").first());
        let docker =
            docker.and_then(|docker| docker.get("host").parse(|url| Socket::parse(url).map(|_| url.to_owned())));
        let ssh = if let HostWish::Ssh(ssh) = ssh::read_host(&block.get("host")) { Some(*ssh) } else { None };
        if ssh.as_ref().is_some_and(|ssh| ssh.address.is_none()) && !block.get("host").value.has_unknown() {
            block.get("host").fault("The ssh block needs an address.");
        }
        for (path, file) in block.get("config_files").entries() {
            if let Err(cause) = absolute_path(path).and_then(|_| {
                if path.ends_with('/') { Err(format!("{path:?} is a directory, not a file.")) } else { Ok(()) }
            }) {
                file.fault(cause);
            }
        }
        let route = Route { ssh, docker: docker.filter(|url| url != Socket::DEFAULT) };
        let placed = Placed {
            route,
            container: read_container(&settings),
            files: block.get("config_files").text_map(),
            ..Placed::default()
        };
        let twin = |other: &Placed| {
            (other.route.host_id(), &other.container.name) == (placed.route.host_id(), &placed.container.name)
        };
        if !block.value.has_unknown() && fleet.values().any(twin) {
            settings.get("name").fault(format!(
                "Two containers on one host are named {}. Give each its own name.",
                placed.container.name
            ));
        }
        if let Some(key) = block.get("name").required(word).filter(|key| fleet.insert(key.clone(), placed).is_some()) {
            block.get("name").fault(format!("Two blocks are named {key:?}. Give each its own name."));
        }
    }
    fleet
}

fn stored_fleet(diags: &mut Diagnostics, state: &ValueAny) -> Option<Fleet> {
    let fleet = libflexkube::read_state(state.field("state_yaml").as_text().unwrap_or("{}"));
    fleet
        .map_err(|cause| {
            diags.error_out("The containers' state cannot be read", format!("state_yaml is damaged: {cause}."))
        })
        .ok()
}

fn outputs(fleet: &Fleet, engines: &Engines, order: &ValueAny) -> ValueAny {
    let in_use = |name: &String| fleet.values().flat_map(|placed| placed.route.key_names()).any(|own| own == *name);
    container_state::outputs(fleet, order)
        .with(object! { host_keys: map(engines.hosts.keys().into_iter().filter(|(name, _)| in_use(name))) })
}

pub struct Containers(pub Flexkube);

impl Containers {
    fn engines(&self, state: &ValueAny) -> Engines {
        let keys = Reader::run(&mut Diagnostics::default(), state, |state| state.get("host_keys").text_map());
        Engines::new(Hosts::new(&self.0.pool, keys.unwrap_or_default()))
    }

    async fn reconcile(
        &self,
        diags: &mut Diagnostics,
        engines: &Engines,
        fleet: &mut Fleet,
        wanted: &Fleet,
    ) -> Option<()> {
        let notes = diags.check(
            "The containers cannot be changed",
            self.0.unless_stopped(fleet::reconcile(engines, fleet, wanted)).await,
        )?;
        notes.into_iter().for_each(|note| diags.warn("A container was left on its host", note));
        Some(())
    }
}

#[async_trait]
impl Resource for Containers {
    type State<'a> = ValueAny;
    type PrivateState<'a> = ();
    type ProviderMetaState<'a> = ();

    fn schema(&self, _: &mut Diagnostics) -> Option<Schema> {
        schema::of(&BLOCK)
    }

    async fn validate<'a>(&self, diags: &mut Diagnostics, config: ValueAny) -> Option<()> {
        Reader::run(diags, &config, |config| {
            schema::refuse_outputs(&config);
            read_fleet(&config);
        })
    }

    async fn read<'a>(&self, diags: &mut Diagnostics, state: ValueAny, _: (), _: ()) -> Option<(ValueAny, ())> {
        let (mut fleet, engines) = (stored_fleet(diags, &state)?, self.engines(&state));
        for note in fleet::refresh(&engines, &mut fleet).await {
            diags.warn("A container could not be checked", note);
        }
        let seen = outputs(&fleet, &engines, state.field("state"));
        Some((state.with(seen), ()))
    }

    async fn plan_create<'a>(
        &self,
        _: &mut Diagnostics,
        _: ValueAny,
        config: ValueAny,
        _: (),
    ) -> Option<(ValueAny, ())> {
        Some((config.with(value::outputs(&BLOCK, |_| UNKNOWN)), ()))
    }

    async fn plan_update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        _: ValueAny,
        config: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, (), Vec<AttributePath>)> {
        let (fleet, wanted) =
            (stored_fleet(diags, &prior)?, Reader::quietly(diags, &config, |config| read_fleet(&config))?);
        let settled = fleet.len() == wanted.len()
            && wanted.iter().all(|(key, wanted)| fleet.get(key).is_some_and(|placed| placed.is_settled_as(wanted)));
        if settled && carried_over(&config, &prior, &BLOCK) == prior {
            return Some((prior, (), vec![]));
        }
        let state =
            if config.has_unknown() { UNKNOWN } else { container_state::planned(&wanted, prior.field("state"), true) };
        Some((
            config.with(value::outputs(&BLOCK, |_| UNKNOWN)).with(object! { id: prior.field("id"), state: state }),
            (),
            vec![],
        ))
    }

    async fn plan_destroy<'a>(&self, _: &mut Diagnostics, _: ValueAny, _: (), _: ()) -> Option<()> {
        Some(())
    }

    /// A failed create takes back what it made. What a killed one made is labelled, for the next to take up.
    async fn create<'a>(
        &self,
        diags: &mut Diagnostics,
        planned: ValueAny,
        config: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, ())> {
        let (wanted, engines, mut fleet) = (
            Reader::quietly(diags, &config, |config| read_fleet(&config))?,
            self.engines(&ValueAny::Null),
            Fleet::new(),
        );
        if self.reconcile(diags, &engines, &mut fleet, &wanted).await.is_none() {
            self.reconcile(&mut Diagnostics::default(), &engines, &mut fleet, &Fleet::new()).await;
            return None;
        }
        Some((
            planned
                .with(outputs(&fleet, &engines, &ValueAny::Null))
                .with(object! { id: random_id(), config_yaml: libflexkube::print_config(&wanted) }),
            (),
        ))
    }

    async fn update<'a>(
        &self,
        diags: &mut Diagnostics,
        prior: ValueAny,
        planned: ValueAny,
        config: ValueAny,
        _: (),
        _: (),
    ) -> Option<(ValueAny, ())> {
        let (wanted, engines) = (Reader::quietly(diags, &config, |config| read_fleet(&config))?, self.engines(&prior));
        let mut fleet = stored_fleet(diags, &prior)?;
        let state = match self.reconcile(diags, &engines, &mut fleet, &wanted).await {
            Some(()) => planned.with(object! { config_yaml: libflexkube::print_config(&wanted) }),
            None => prior,
        };
        let seen = outputs(&fleet, &engines, state.field("state"));
        Some((state.with(seen), ()))
    }

    async fn destroy<'a>(&self, diags: &mut Diagnostics, prior: ValueAny, _: (), _: ()) -> Option<()> {
        let mut fleet = stored_fleet(diags, &prior)?;
        self.reconcile(diags, &self.engines(&prior), &mut fleet, &Fleet::new()).await
    }

    async fn import<'a>(&self, diags: &mut Diagnostics, id: String) -> Option<(ValueAny, ())> {
        let (engines, mut fleet) = (self.engines(&ValueAny::Null), Fleet::new());
        for part in id.split(',') {
            let (key, origin) = part.split_once('=').map_or((None, part), |(key, origin)| (Some(key.trim()), origin));
            let found = async {
                let Origin { route, container } = Origin::parse(origin)?;
                fleet::import(
                    &engines,
                    route,
                    &container.ok_or(anyhow::anyhow!(
                        "{part:?} names no container. Write [name=][user@]host[:port]/container"
                    ))?,
                )
                .await
            };
            let placed = diags.check("The container cannot be taken over", self.0.unless_stopped(found).await)?;
            fleet.insert(key.unwrap_or(&placed.container.name).to_owned(), placed);
        }
        let state = object! { id: random_id(), host_configured_container: list(fleet.iter().map(arguments)), config_yaml: libflexkube::print_config(&fleet) };
        Some((state.with(outputs(&fleet, &engines, &ValueAny::Null)), ()))
    }
}

fn arguments((key, placed): (&String, &Placed)) -> ValueAny {
    let mut seen = container_state::outputs(&[(key.clone(), placed.clone())].into(), &ValueAny::Null);
    let config = seen.at_mut(&["state_sensitive", "container", "config"]).cloned();
    let block =
        object! { name: key, container: list([object! { config: config }]), host: ssh::imported_host(&placed.route) };
    without_go_blanks(block, crate::plugin::nested(&BLOCK.blocks[BLOCKS]))
}

impl Upgrade for Containers {
    fn upgrade_state(&self, _: &mut Diagnostics, stored: ValueAny) -> ValueAny {
        if *stored.field("host_keys") == ValueAny::Null { without_go_blanks(stored, &BLOCK) } else { stored }
    }
}

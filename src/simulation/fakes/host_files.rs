//! The files of one host, which Docker reaches by way of a member's container or of a helper container.

use super::Effect;
use super::runtime::FakeRuntime;
use crate::runtime::{
    ByteStream, Container, File, FileOwner, Helper, HostFiles, Item, Mount, NoImage, parent_and_name, within,
};
use crate::simulation::process::Disturbance;
use crate::simulation::world::disk::{DATA_MOUNT, DataDisk, Disk, Node};
use crate::simulation::world::{HostNumber, Incident, World};
use crate::support::Timestamp;
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::TryStreamExt;
use std::collections::BTreeMap;

pub(super) struct FakeFiles {
    pub runtime: FakeRuntime,
    pub helper: Helper,
    /// Those of the member's container, if it has one.
    pub mounts: Vec<Mount>,
}

/// What a write that is cut off does to the file in hand.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    Atomic,
    InPlace,
}

impl FakeFiles {
    async fn access<T>(
        &self,
        path: &str,
        (effect, name): (Effect, &'static str),
        action: impl FnOnce(&mut World, HostNumber) -> Result<T>,
    ) -> Result<T> {
        let call = self.runtime.call(effect, name, action);
        if !self.runtime.kind.is_docker() || self.mounts.iter().any(|mount| within(path, &mount.source).is_some()) {
            return call.await;
        }
        let create = |world: &mut World, host| {
            let (runtime, image) =
                world.hosts[&host].images.iter().find(|(kind, _)| kind.is_docker()).ok_or(NoImage)?.clone();
            world.create_container(host, &Container { runtime, image, ..self.helper.container() }, false)
        };
        self.runtime.with_helper(create, call).await
    }

    async fn read<T>(&self, path: &str, read: impl FnOnce(&Disk) -> T) -> Result<T> {
        self.access(path, (Effect::None, "read"), |world, host| {
            let disk = &world.hosts[&host].disk;
            ensure!(!disk.has_read_errors || within(path, DATA_MOUNT).is_none(), "input/output error");
            Ok(read(disk))
        })
        .await
    }

    async fn put(&self, directories: &[(&str, &[(String, Item)])], method: Method) -> Result<()> {
        let process = &self.runtime.env.process;
        let write = |world: &mut World, host| {
            let (disk, is_torn) = (&mut world.host(host).disk, process.take_torn_write());
            let written = write_items(disk, directories, method, is_torn);
            let is_certificate = |(name, _): &(String, Item)| name.ends_with(".crt") || name.ends_with(".key");
            if written.is_err() && method == Method::InPlace && directories[0].1.iter().any(is_certificate) {
                world.incidents.push(Incident::CertificateCutOff);
            }
            if is_torn {
                process.signal(&Disturbance::Kill);
            }
            written
        };
        self.access(directories[0].0, (Effect::Files, "write"), write).await
    }
}

/// A torn write ends halfway through its items. On a full disk, only a file that exists can be written, and only in place.
fn write_items(
    disk: &mut Disk,
    directories: &[(&str, &[(String, Item)])],
    method: Method,
    is_torn: bool,
) -> Result<()> {
    let mut items = vec![];
    for (directory, content) in directories {
        disk.insert(directory, Node::Directory);
        items.extend(content.iter().map(|(name, item)| (format!("{directory}/{name}"), item)));
    }
    ensure!(!disk.is_full || method == Method::InPlace || items.is_empty(), "no space left on device");
    for (index, (path, item)) in items.iter().enumerate() {
        let is_cut_off = is_torn && index == items.len() / 2 || disk.is_full && disk.get(path).is_none();
        match item {
            Item::File(file) if is_cut_off && method == Method::InPlace => {
                disk.write(path, File { content: file.content[..file.content.len() / 2].to_vec(), ..file.clone() });
            }
            _ if is_cut_off => {}
            Item::File(file) => disk.write(path, file.clone()),
            Item::Directory => disk.insert(path, Node::Directory),
        }
        ensure!(!is_cut_off, "the write was cut off");
    }
    Ok(())
}

fn as_file(node: &Node) -> Option<File> {
    match node {
        Node::Directory => None,
        Node::File(stored) => Some(stored.file.clone()),
        Node::Data(_) | Node::SeparateWal(_) => Some(File::private("")),
    }
}

#[async_trait]
impl HostFiles for FakeFiles {
    async fn modified(&self, path: &str) -> Result<Option<Timestamp>> {
        let time_of = |node: &Node| if let Node::File(stored) = node { stored.file.modified as i64 } else { 0 };
        self.read(path, |disk| disk.get(path).map(time_of)).await
    }

    async fn read_directory(&self, path: &str) -> Result<BTreeMap<String, File>> {
        self.read(path, |disk| {
            let below = disk.below(path).map(|(whole, node)| (&whole[path.len() + 1..], node));
            let nodes = disk.get(path).map(|node| ("", node)).into_iter().chain(below);
            nodes.filter_map(|(name, node)| Some((name.to_owned(), as_file(node)?))).collect()
        })
        .await
    }

    async fn has_entries(&self, directory: &str) -> Result<bool> {
        self.read(directory, |disk| disk.below(directory).next().is_some()).await
    }

    async fn change_owner(&self, _: &str, trees: &[String], owner: FileOwner) -> Result<()> {
        self.access("/", (Effect::Files, "change the owner"), |world, host| {
            let stores = trees.iter().flat_map(|path| world.hosts[&host].disk.stores_below(path));
            for store in stores.map(|(_, store)| store).collect::<Vec<_>>() {
                world.stores[store].has_files_of_root = owner == FileOwner::ROOT;
            }
            Ok(())
        })
        .await
    }

    async fn write(&self, directory: &str, items: &[(String, Item)], _: FileOwner) -> Result<()> {
        self.put(&[(directory, items)], Method::Atomic).await
    }

    async fn overwrite(&self, directory: &str, items: &[(String, Item)], _: FileOwner) -> Result<()> {
        self.put(&[(directory, items)], Method::InPlace).await
    }

    async fn write_owned(&self, directories: &[(&str, Vec<(String, Item)>)], _: FileOwner) -> Result<()> {
        let directories: Vec<_> = directories.iter().map(|(path, items)| (*path, &items[..])).collect();
        self.put(&directories, Method::Atomic).await
    }

    async fn write_stream(&self, path: &str, _: u64, owner: FileOwner, content: ByteStream) -> Result<()> {
        let (directory, name) = parent_and_name(path);
        let file = File::private(content.try_collect::<Vec<_>>().await?.concat());
        self.write(directory, &[(name.into(), Item::File(file))], owner).await
    }

    async fn empty(&self, parent: &str, names: &[&str], keep: &[(String, Item)]) -> Result<()> {
        self.access("/", (Effect::Files, "delete"), |world, host| {
            for path in names.iter().map(|name| format!("{parent}/{name}")) {
                world.delete(host, &path);
                world.host(host).disk.insert(&path, Node::Directory);
            }
            write_items(&mut world.host(host).disk, &[(parent, keep)], Method::InPlace, false)
        })
        .await
    }

    async fn copy(&self, from: &str, into: &str) -> Result<()> {
        self.access("/", (Effect::Files, "copy"), |world, host| {
            let (disk, parent) = (&world.hosts[&host].disk, parent_and_name(from).0);
            disk.get(from).context("there is nothing to copy")?;
            ensure!(!disk.is_full, "no space left on device");
            let nodes: Vec<_> =
                disk.below(from).map(|(path, node)| (path[parent.len()..].to_owned(), node.clone())).collect();
            for (path, node) in nodes {
                match node {
                    Node::Data(store) => {
                        let copy = world.copy_store(store);
                        world.host(host).disk.insert(&format!("{into}{path}"), Node::Data(copy));
                    }
                    // The provider copies the data first.
                    Node::SeparateWal(_) => {
                        let copy = Node::SeparateWal(world.stores.len() - 1);
                        world.host(host).disk.insert(&format!("{into}{path}"), copy);
                    }
                    node => world.host(host).disk.insert(&format!("{into}{path}"), node),
                }
            }
            Ok(())
        })
        .await
    }

    async fn mount_point_of(&self, directory: &str) -> Result<Option<String>> {
        self.read("/", |disk| {
            let is_on_data_disk =
                matches!(disk.data_disk, DataDisk::Mounted) && within(directory, DATA_MOUNT).is_some();
            disk.get(directory).map(|_| if is_on_data_disk { DATA_MOUNT } else { "/" }.into())
        })
        .await
    }
}

//! Reads and writes a host's files with GNU coreutils and findutils.

use super::{RootShell, ensure_service_user, print, quote};
use crate::runtime::host_files::TEMPORARY_DIRECTORY;
use crate::runtime::{ByteStream, File, FileOwner, HostFiles, Item, TooLarge, parent_and_name, path};
use crate::ssh::OutputTooLarge;
use crate::support::{Timestamp, join, random_id};
use anyhow::bail;
use anyhow::{Result, ensure};
use async_trait::async_trait;
use std::collections::BTreeMap;

/// Sets `modified`, and succeeds if the path exists. It ends the script where `stat` fails for any other cause than
/// absence, which `test -e` would not tell apart.
const EXISTS: &str = r#"exists() {
modified=$(stat -L -c %Y -- "$1" 2>&1) && return 0
case $modified in *': No such file or directory' | *': Not a directory') return 1 ;; esac
printf '%s\n' "$modified" >&2; exit 1
}
"#;

/// For a directory that another run writes to meanwhile.
const MOST_READS: usize = 5;

pub(in crate::runtime) struct ShellFiles(pub RootShell);

#[async_trait]
impl HostFiles for ShellFiles {
    async fn modified(&self, path: &str) -> Result<Option<Timestamp>> {
        let script = format!("{EXISTS}if exists {}; then echo \"$modified\"; fi", quote(path));
        let printed = self.0.text(&format!("look for {path}"), &script).await?;
        Ok(printed.lines().next().map(str::parse).transpose()?)
    }

    /// The shell's own test starts no program, and is enough for a path that does exist.
    async fn exists(&self, path: &str) -> Result<bool> {
        let script = format!("{EXISTS}if [ -e {0} ] || exists {0}; then echo yes; fi", quote(path));
        Ok(!self.0.run(&format!("look for {path}"), &script).await?.is_empty())
    }

    /// One `cat` prints all files, since a `cat` for each would be most of a plan's work on the host. The sizes tell them apart.
    async fn read_directory(&self, path: &str) -> Result<BTreeMap<String, File>> {
        let script = format!(
            "{EXISTS}[ -e {0} ] || exists {0} || exit 0\n\
             files() {{ find -H {0} -name {TEMPORARY_DIRECTORY} -prune -o -type f \"$@\"; }}\n\
             list() {{ files -printf '%i %m %Ts %s %P\\0'; }}\n\
             list; printf '\\0'; files -exec cat -- {{}} +; list",
            quote(path)
        );
        for _ in 0..MOST_READS {
            let printed = match self.0.run(&format!("read {path}"), &script).await {
                Err(error) if error.is::<OutputTooLarge>() => return Err(TooLarge(path.into()).into()),
                printed => printed?,
            };
            if let Some(files) = parse_files(&printed) {
                return Ok(files);
            }
        }
        bail!("the files in {path} on {} keep changing while they are read", self.0.host.route)
    }

    async fn has_entries(&self, directory: &str) -> Result<bool> {
        let script = format!("{EXISTS}exists {0} || exit 0\nfind -H {0} -mindepth 1 -print -quit", quote(directory));
        Ok(!self.0.run(&format!("list {directory}"), &script).await?.is_empty())
    }

    async fn write(&self, directory: &str, items: &[(String, Item)], owner: FileOwner) -> Result<()> {
        let script = Writes::of(directory, items).atomically(owner);
        self.0.run(&format!("write to {directory}"), &script).await.map(drop)
    }

    async fn overwrite(&self, directory: &str, items: &[(String, Item)], owner: FileOwner) -> Result<()> {
        let script = Writes::of(directory, items).in_place(owner);
        self.0.run(&format!("write to {directory}"), &script).await.map(drop)
    }

    async fn write_owned(&self, directories: &[(&str, Vec<(String, Item)>)], owner: FileOwner) -> Result<()> {
        let mut writes = Writes::default();
        for (directory, items) in directories {
            writes.private_directories.push(directory.to_string());
            writes.add(directory, items);
        }
        let action = format!("write to {}", join(directories.iter().map(|(path, _)| path), " and "));
        self.0.run(&action, &writes.atomically(owner)).await.map(drop)
    }

    async fn write_stream(&self, path: &str, size: u64, owner: FileOwner, content: ByteStream) -> Result<()> {
        self.write_stream_with_mode(path, (size, File::PRIVATE), owner, content).await
    }

    async fn empty(&self, parent: &str, names: &[&str], keep: &[(String, Item)]) -> Result<()> {
        ensure!(names.iter().all(|name| !matches!(*name, "" | "." | "..")), "refusing to empty {parent} itself");
        let directories = join(names.iter().map(|name| quote(&format!("{parent}/{name}"))), " ");
        let script = format!(
            "mkdir -p -- {directories}\nfind -H {directories} -xdev -mindepth 1 -delete\n{}",
            Writes::of(parent, keep).in_place(FileOwner::ROOT)
        );
        self.0.run(&format!("delete in {parent}"), &script).await.map(drop)
    }

    async fn copy(&self, from: &str, into: &str) -> Result<()> {
        let script = format!("mkdir -p -- {1}\ncp -RH --preserve=mode -- {0} {1}", quote(from), quote(into));
        self.0.run(&format!("copy {from}"), &script).await.map(drop)
    }

    async fn mount_point_of(&self, directory: &str) -> Result<Option<String>> {
        let script = format!(
            "{EXISTS}exists {} || exit 0\ncommand -v mountpoint >/dev/null\nfor path in {}; do\n\
             if [ \"$path\" = / ] || [ -L \"$path\" ] || mountpoint -q -- \"$path\"; then printf %s \"$path\"; exit; fi\ndone",
            quote(directory),
            join(path::ancestors(directory).into_iter().map(quote), " ")
        );
        let printed = self.0.text(&format!("find the mount point of {directory}"), &script).await?;
        Ok(Some(printed).filter(|path| !path.is_empty()))
    }

    async fn change_owner(&self, parent: &str, trees: &[String], owner: FileOwner) -> Result<()> {
        let (trees, account) = (join(trees.iter().map(|path| quote(path)), " "), account(owner));
        let script = format!(
            "{}chown {account} -- {}\nfor tree in {trees}; do [ ! -e \"$tree\" ] || chown -RH {account} -- \"$tree\"; done",
            prepare(owner),
            quote(parent)
        );
        self.0.run(&format!("change the owner of {parent}"), &script).await.map(drop)
    }
}

impl ShellFiles {
    pub async fn write_stream_with_mode(
        &self,
        path: &str,
        (size, mode): (u64, u32),
        owner: FileOwner,
        content: ByteStream,
    ) -> Result<()> {
        let directory = parent_and_name(path).0;
        let scratch = Scratch::new(vec![directory]);
        let temporary = scratch.path_for(path);
        let script = format!(
            "{}mkdir -p -- {directory}\n{}head -c {size} >{temporary}\n\
             [ \"$(stat -c %s {temporary})\" = {size} ] || {{ echo 'the upload was cut off' >&2; exit 1; }}\n\
             chmod {mode:o} {temporary}\nchown {} {temporary}\nsync {temporary}\nmv -fT {temporary} {}\nsync {directory}",
            prepare(owner),
            scratch.create(),
            account(owner),
            quote(path),
            directory = quote(directory),
        );
        self.0.run_with_input(&format!("write {path}"), &script, content).await
    }
}

/// Reads `<inode> <mode> <time> <size> <path>\0` for each file, a further `\0`, the contents, and the same list again.
/// None if the files have changed meanwhile.
fn parse_files(printed: &[u8]) -> Option<BTreeMap<String, File>> {
    let headers: Vec<_> = printed.split(|byte| *byte == 0).take_while(|header| !header.is_empty()).collect();
    let (list, rest) = printed.split_at_checked(headers.iter().map(|header| header.len() + 1).sum())?;
    let mut contents = rest.get(1..).unwrap_or_default().strip_suffix(list)?;
    let mut files = BTreeMap::new();
    for header in headers.into_iter().map(String::from_utf8_lossy) {
        let [_, mode, modified, size, path] = header.splitn(5, ' ').collect::<Vec<_>>()[..] else { return None };
        let content = contents.split_off(..size.parse().ok()?)?.to_vec();
        let file =
            File { content, mode: u32::from_str_radix(mode, 8).ok()? & 0o777, modified: modified.parse().unwrap_or(0) };
        files.insert(path.into(), file);
    }
    contents.is_empty().then_some(files)
}

fn prepare(owner: FileOwner) -> String {
    if owner == FileOwner::ServiceUser { ensure_service_user() } else { String::new() }
}

/// As `chown` takes it.
fn account(owner: FileOwner) -> String {
    match owner {
        FileOwner::Ids(user, group) => format!("+{user}:+{group}"),
        FileOwner::ServiceUser => format!("{}:", FileOwner::SERVICE_USER),
    }
}

/// What one script is to write. It handles all files in each command, since starting a command costs more than a write.
#[derive(Default)]
struct Writes<'a> {
    /// Made if need be, and left as they are otherwise.
    directories: Vec<String>,
    private_directories: Vec<String>,
    files: Vec<(String, &'a File)>,
}

impl<'a> Writes<'a> {
    fn of(directory: &str, items: &'a [(String, Item)]) -> Self {
        let mut writes = Self::default();
        writes.add(directory, items);
        writes
    }

    fn add(&mut self, directory: &str, items: &'a [(String, Item)]) {
        self.directories.push(directory.into());
        for (name, item) in items {
            let path = format!("{}/{name}", directory.trim_end_matches('/'));
            match item {
                Item::Directory => self.private_directories.push(path),
                Item::File(file) => self.files.push((path, file)),
            }
        }
    }

    /// The files, by the directory that they go into.
    fn by_directory(&self) -> BTreeMap<&str, Vec<&str>> {
        let mut grouped = BTreeMap::<_, Vec<_>>::new();
        self.files.iter().for_each(|(path, _)| grouped.entry(parent_and_name(path).0).or_default().push(&**path));
        grouped
    }

    fn make_directories(&self, owner: FileOwner) -> String {
        let parents = self.by_directory().into_keys();
        let all = self.directories.iter().chain(&self.private_directories).map(String::as_str).chain(parents);
        let mut script = format!("{}mkdir -p -- {}\n", prepare(owner), join(all.map(quote), " "));
        if !self.private_directories.is_empty() {
            let private = join(self.private_directories.iter().map(|path| quote(path)), " ");
            script += &format!("chmod 700 -- {private}\nchown {} -- {private}\n", account(owner));
        }
        script
    }

    /// `target` gives the quoted path to which a file is written.
    fn write_files(&self, owner: FileOwner, target: impl Fn(&str) -> String) -> String {
        let (mut script, mut commands) = ("umask 077\n".to_owned(), BTreeMap::<String, Vec<String>>::new());
        for (path, file) in &self.files {
            script += &format!("{} >{}\n", print(&file.content), target(path));
            let chown = format!("chown {}", account(owner));
            for command in [format!("chmod {:o}", file.mode), chown, format!("touch -d @{}", file.modified)] {
                commands.entry(command).or_default().push(target(path));
            }
        }
        script.extend(commands.iter().map(|(command, paths)| format!("{command} -- {}\n", paths.join(" "))));
        if !self.files.is_empty() {
            script += &format!("sync -- {}\n", join(self.files.iter().map(|(path, _)| target(path)), " "));
        }
        script
    }

    fn in_place(&self, owner: FileOwner) -> String {
        self.make_directories(owner) + &self.write_files(owner, quote)
    }

    /// No file is moved into place before all of them are on the disk.
    fn atomically(&self, owner: FileOwner) -> String {
        let (mut script, by_directory) = (self.make_directories(owner), self.by_directory());
        if by_directory.is_empty() {
            return script;
        }
        let scratch = Scratch::new(by_directory.keys().copied().collect());
        script += &(scratch.create() + &self.write_files(owner, |path| scratch.path_for(path)));
        for (directory, paths) in &by_directory {
            let sources = join(paths.iter().map(|path| scratch.path_for(path)), " ");
            script += &format!("mv -f -t {} -- {sources}\n", quote(directory));
        }
        script + &format!("sync -- {}\n", join(by_directory.into_keys().map(quote), " "))
    }
}

/// Directories in which files are written before they are renamed. A rename cannot cross file systems, so there is one
/// in each directory that is written to.
struct Scratch<'a> {
    parents: Vec<&'a str>,
    name: String,
}

impl<'a> Scratch<'a> {
    fn new(parents: Vec<&'a str>) -> Self {
        Self { parents, name: random_id() }
    }

    fn path_for(&self, path: &str) -> String {
        let (directory, name) = parent_and_name(path);
        quote(&format!("{directory}/{TEMPORARY_DIRECTORY}/{}/{name}", self.name))
    }

    /// They are removed however the script ends.
    fn create(&self) -> String {
        let own = |parent: &&str| quote(&format!("{parent}/{TEMPORARY_DIRECTORY}/{}", self.name));
        let own = join(self.parents.iter().map(own), " ");
        format!("clean_up() {{ rm -rf -- {own}; }}\ntrap clean_up EXIT\numask 077\nmkdir -p -- {own}\n")
    }
}

//! What `HostFiles` must do.

use super::Cluster;
use crate::runtime::FileOwner;
use crate::runtime::{File, HostFiles, Item};

const DIRECTORY: &str = "/var/lib/contract";

fn file(name: &str, text: &str) -> (String, Item) {
    (name.into(), Item::File(File { modified: 1_000_000, ..File::private(text) }))
}

async fn names(files: &dyn HostFiles, directory: &str) -> Vec<String> {
    files.read_directory(directory).await.unwrap().into_keys().collect()
}

pub async fn check(cluster: &Cluster) {
    // The two hosts have different versions of Docker in the lab.
    for number in [1, 2] {
        let files = &*cluster.observer.files_of(cluster.member(number));
        an_absent_path_is_no_error(files).await;
        a_file_is_read_as_it_was_written(files).await;
        emptying_deletes_only_the_named_directories(files).await;
        a_copy_goes_into_the_directory(files).await;
        assert!(files.is_mount_point("/").await.unwrap() && !files.is_mount_point(DIRECTORY).await.unwrap());
    }
}

async fn an_absent_path_is_no_error(files: &dyn HostFiles) {
    assert_eq!(files.modified(DIRECTORY).await.unwrap(), None);
    assert_eq!(files.mount_point_of(DIRECTORY).await.unwrap(), None);
    assert!(names(files, DIRECTORY).await.is_empty() && !files.has_entries(DIRECTORY).await.unwrap());
}

async fn a_file_is_read_as_it_was_written(files: &dyn HostFiles) {
    let path = format!("{DIRECTORY}/one");
    files.write(DIRECTORY, &[file("one", "first")], FileOwner::ROOT).await.unwrap();
    files.overwrite(DIRECTORY, &[file("one", "second")], FileOwner::ROOT).await.unwrap();
    let read = files.read_file(&path).await.unwrap().unwrap();
    assert_eq!((read.text(), read.mode), ("second".into(), File::PRIVATE));
    assert_eq!(files.modified(&path).await.unwrap(), Some(1_000_000));
}

async fn emptying_deletes_only_the_named_directories(files: &dyn HostFiles) {
    let parent = format!("{DIRECTORY}/parent");
    for name in ["emptied", "spared"] {
        files.write(&format!("{parent}/{name}"), &[file("old", "")], FileOwner::ROOT).await.unwrap();
    }
    files.empty(&parent, &["emptied"], &[file("emptied/new", "")]).await.unwrap();
    assert_eq!(names(files, &parent).await, ["emptied/new", "spared/old"]);
    files.empty(&parent, &["emptied"], &[]).await.unwrap();
    let has_entries = async |name: &str| files.has_entries(&format!("{parent}/{name}")).await.unwrap();
    assert_eq!((has_entries("emptied").await, has_entries("spared").await), (false, true));
}

async fn a_copy_goes_into_the_directory(files: &dyn HostFiles) {
    let (from, into) = (format!("{DIRECTORY}/original"), format!("{DIRECTORY}/copies"));
    let content = Box::pin(futures::stream::iter([Ok("text".into())]));
    files.write_stream(&format!("{from}/streamed"), 4, FileOwner::ROOT, content).await.unwrap();
    files.copy(&from, &into).await.unwrap();
    assert_eq!(files.read_file(&format!("{into}/original/streamed")).await.unwrap().unwrap().text(), "text");
}

//! Checks everything that is stored in states and on hosts against the files in `tests/fixtures/format-*/golden/`.
//!
//! A field may be added. If one of these tests fails, fix the code and leave the file as it is: clusters that exist
//! have stored exactly that.

use crate::cluster::config::{Bootstrap, Spec, StartOptions};
use crate::cluster::planner::DesiredMember;
use crate::cluster::record::data_dir::Marker;
use crate::cluster::record::{Fence, KeyFile, Record};
use crate::plugin::{Diagnostics, Dynamic, Provider};
use crate::resources::Flexkube;
use crate::runtime::{File, Helper, Item};
use crate::support::pending_create::{PendingCreates, WorkingDirectory};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::LazyLock;

fn golden(name: &str) -> Value {
    golden_of_format(1, name)
}

/// Reads a golden file, with a fresh key and certificate in place of `@key@` and `@cert@`, because no private key
/// is committed.
fn golden_of_format(format: u8, name: &str) -> Value {
    static PAIR: LazyLock<[String; 2]> = LazyLock::new(|| {
        let pair = rcgen::generate_simple_self_signed(["etcd.example".to_owned()]).unwrap();
        [pair.signing_key.serialize_pem(), pair.cert.pem()].map(|pem| json!(pem).to_string())
    });
    let path = format!("{}/tests/fixtures/format-{format}/golden/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    serde_json::from_str(&text.replace("\"@key@\"", &PAIR[0]).replace("\"@cert@\"", &PAIR[1])).unwrap()
}

/// Fails unless `written` has every field of `golden` with the same value. `path` says where both lie in their files.
#[track_caller]
fn assert_keeps(golden: &Value, written: &Value, path: &str) {
    match (golden, written) {
        (Value::Object(golden), Value::Object(written)) => {
            for (name, value) in golden {
                let Some(found) = written.get(name) else { panic!("{path}.{name} is no longer written") };
                assert_keeps(value, found, &format!("{path}.{name}"));
            }
        }
        (Value::Array(golden), Value::Array(written)) if golden.len() == written.len() => {
            for (index, value) in golden.iter().enumerate() {
                assert_keeps(value, &written[index], &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(written, golden, "{path} has changed"),
    }
}

fn parse(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap()
}

/// A member's directory on its host, with one file in it.
fn directory_with(name: &str, content: &Value) -> BTreeMap<String, File> {
    [(name.to_owned(), File::private(content.to_string()))].into()
}

fn file_of(item: &Item) -> &File {
    let Item::File(file) = item else { panic!("a directory is written in place of a file") };
    file
}

/// Its member m1 was started by the provider, and m2 was imported.
fn golden_cluster() -> Spec {
    Spec::from_access(&format!("flexkube1:{}", BASE64_STANDARD.encode(golden("access").to_string()))).unwrap()
}

#[test]
fn the_record_keeps_its_fields_in_every_phase() {
    let records = [1, 2].map(|format| golden_of_format(format, "records"));
    for (case, golden) in records.iter().flat_map(|cases| cases.as_object().unwrap()) {
        for name in ["record.json", "record.copy.json"] {
            let record = Record::read(&directory_with(name, golden)).unwrap().expect(case);
            let written = BTreeMap::from_iter(record.items());
            assert_keeps(golden, &parse(&file_of(&written[name]).content), case);
        }
    }
}

#[test]
fn the_fence_keeps_its_fields_and_its_modification_time() {
    for golden in [1, 2].map(|format| golden_of_format(format, "fence")) {
        let (name, item) = Fence::read(&directory_with("fence.json", &golden)).unwrap().item();
        assert_eq!(name, "fence.json");
        assert_keeps(&golden, &parse(&file_of(&item).content), "fence");
        // Other runs notice a new fence by this time alone.
        assert_eq!(file_of(&item).modified, golden["actor"]);
    }
}

#[test]
fn the_marker_keeps_its_path_and_fields() {
    let golden = golden_of_format(2, "marker");
    let written = BTreeMap::from_iter(serde_json::from_value::<Marker>(golden.clone()).unwrap().items());
    assert_keeps(&golden, &parse(&file_of(&written["flexkube/current.json"]).content), "marker");
}

#[test]
fn access_keeps_its_fields() {
    // The cluster's state has the members' keys in `member_keys`, and the clients in `client_certificates`.
    let mut stored = Spec::from_access(&golden_cluster().to_access()).unwrap();
    stored.add_member_keys(golden_cluster().member_keys().values().map(String::as_str));
    let written = BASE64_STANDARD.decode(stored.encode().strip_prefix("flexkube1:").unwrap()).unwrap();
    let mut expected = golden("access");
    expected["authority"]["clients"] = serde_json::json!({});
    assert_keeps(&expected, &parse(&written), "access");
}

#[test]
fn the_key_file_keeps_its_path_and_fields() {
    let (golden, cluster) = (golden_of_format(2, "key-file"), golden_cluster());
    let keys =
        KeyFile::parse(&File::private(golden.to_string()), &cluster.incarnation).unwrap().open(&cluster).unwrap();
    assert_keeps(&golden, &parse(&KeyFile::plain(&cluster, keys).file().content), "key file");
    assert_eq!(KeyFile::path(&cluster.members["m1"].key()), "/etc/flexkube/etcd/keys@m1/keys.json");
}

/// A plan with no configuration parses the private state and writes it again, and it needs no host.
fn assert_keeps_private_state(resource_type: &str, golden: Value) {
    let resources = Flexkube::default().resources();
    let plan = |prior| {
        let mut diagnostics = Diagnostics::default();
        resources[resource_type].plan(&mut diagnostics, prior, &Dynamic::Null, Dynamic::Null).unwrap().0
    };
    let mut prior = plan(Default::default());
    prior.private = golden.to_string().into();
    assert_keeps(&golden, &parse(&plan(prior).private), resource_type);
}

#[test]
fn a_clusters_private_state_keeps_its_fields() {
    assert_keeps_private_state("flexkube_etcd_cluster", golden("private-cluster"));
}

#[test]
fn a_members_private_state_keeps_its_fields() {
    assert_keeps_private_state("flexkube_etcd_member", golden("private-member"));
    assert_keeps_private_state("flexkube_etcd_member", golden_of_format(2, "private-member"));
}

#[test]
fn a_snapshots_private_state_keeps_its_fields() {
    assert_keeps_private_state("flexkube_etcd_snapshot", golden("private-snapshot"));
}

#[test]
fn a_pkis_private_state_keeps_its_fields() {
    assert_keeps_private_state("flexkube_pki", golden("private-pki"));
}

/// The labels hold the hashes of a member's settings and of its identity. A change to the first would restart every
/// member, and a change to the second would lose track of it.
#[test]
fn a_members_labels_keep_their_names_and_hashes() {
    let cluster = golden_cluster();
    for (name, golden) in golden("labels").as_object().unwrap() {
        let options = StartOptions {
            cluster: "etcd",
            incarnation: "5f2b9c0d7e1a3b44",
            pinned: &cluster.defaults.pinned,
            trust: &serde_json::from_value(golden["io.flexkube.trust"].clone()).unwrap(),
            data_path: "/flexkube/4-0a0b0c",
            has_data: false,
            bootstrap: Bootstrap::default(),
        };
        let container = cluster.members[name].container(&options);
        assert_eq!(container.labels["io.flexkube.shape"], StartOptions::shape(&container));
        let mut written = json!(container.labels);
        // This label is JSON itself, and may gain fields too.
        written["io.flexkube.trust"] = parse(written["io.flexkube.trust"].as_str().unwrap().as_bytes());
        assert_keeps(golden, &written, name);
    }
}

/// A new container may get other flags, so this hash is checked for a fixed container and not in `labels.json`.
#[test]
fn the_hash_of_an_existing_container_stays() {
    let mut container = golden("access")["members"]["m2"]["takeover"]["container"].take();
    container["mounts"].as_array_mut().unwrap().extend([
        json!({ "source": "/a", "target": "/z/" }),
        json!({ "source": "/b", "target": "/c", "readOnly": true }),
    ]);
    assert_eq!(StartOptions::shape(&serde_json::from_value(container).unwrap()), "00810dabd09e69945558");
}

#[test]
fn the_hash_of_certificate_files_stays() {
    let files = [("/pki/peer.crt", "a certificate\n"), ("/pki/peer.key", "a key\n")];
    assert_eq!(
        DesiredMember::leaf_certificates(&files.map(|(path, text)| (path.into(), text.into())).into()),
        "360bc60a20d49361f0b0"
    );
}

/// A later run finds the helper containers of a killed run by these labels, and removes them.
#[test]
fn a_helper_containers_labels_keep_their_names() {
    let labels =
        Helper { owner: "etcd-m1".into(), image: "etcd".into(), runtime: Default::default(), process: "1".into() }
            .container()
            .labels;
    assert_eq!(labels["io.flexkube.helper"], "etcd-m1");
    assert!(labels.contains_key("io.flexkube.process"));
}

#[test]
fn the_pending_create_file_keeps_its_name_and_fields() {
    // The file lies in the working directory, which all tests share. So this test runs itself again in another one.
    if std::env::var_os("IN_OWN_DIRECTORY").is_none() {
        let (directory, test) = (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", &test]).current_dir(&directory).env("IN_OWN_DIRECTORY", "1");
        let output = again.env("TF_WORKSPACE", "staging").env_remove("TF_DATA_DIR").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        assert!(directory.path().join(".terraform").exists(), "the test did not run");
        return;
    }
    let (id, path) = ("dccfb6b99a43c885", ".terraform/flexkube-created-2063dfcce59bbb51fc37");
    let mut golden = golden("receipt");
    golden["directory"] = json!(std::env::current_dir().unwrap());
    std::fs::create_dir(".terraform").unwrap();
    std::fs::write(path, golden.to_string()).unwrap();
    let notes = WorkingDirectory::new("another");
    assert_eq!(notes.left_by_earlier_run(id), Some(7));

    std::fs::remove_file(path).unwrap();
    notes.write(id, 7);
    let written = parse(&std::fs::read(path).unwrap());
    // This field is random.
    golden["process"] = json!(written["process"].as_str().unwrap());
    assert_keeps(&golden, &written, "receipt");
}

//! What needs no host: validation, `flexkube_pki`, the schema, the examples and the plugin's socket.

use crate::go_state::{configure, filled, fixture};
use crate::lab::terraform::{Said, cluster, member, members};
use crate::lab::{Daemon, Lab, PROJECT, eventually, provider, read, shell, write};
use serde_json::Value;
use std::process::Command;

crate::tests![
    every_fault_is_reported_at_once,
    any_value_may_be_unknown,
    the_pki_issues_what_the_go_provider_did,
    the_go_providers_schema_is_all_there,
    every_example_validates,
    the_socket_admits_only_terraform,
];

fn every_fault_is_reported_at_once() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    shell(&format!(
        "cd '{}'; for name in ca other; do openssl req -x509 -newkey ed25519 -noenc -keyout $name.key -subj /CN=$name >$name.crt; done
         openssl pkey -in ca.key -aes128 -passout pass:word >locked.key",
        tf.directory.display()
    ));
    let pair =
        |certificate: &str, key: &str| format!("peer_certificate = file({certificate:?})\npeer_key = file({key:?})");
    let blocks = [
        members(&[1, 1]),
        member("twin", 1, ""),
        member("a/b", 2, "client_port = 70000\npeer_port = 1.5\ndata_dir = \"relative\"\nlisten_address = \"name\""),
        member("c", 3, &pair("ca.crt", "other.key")),
        member("d", 4, &pair("ca.key", "ca.crt")),
        member("e", 5, &(pair("ca.crt", "locked.key") + "\nca_certificate = \"certs/ca.pem\"")),
        member("f", 6, &pair("other.crt", "other.key")),
        "member {\nname = \"g\"\npeer_address = \"https://x:1\"\n}\nmember {\nname = \"h\"\n}\n".into(),
    ];
    let settings = "ca_certificate = file(\"ca.crt\")\nca_private_key = file(\"ca.key\")\nextra_args = { data-dir = \"/x\" }\ntimeouts {\ncreate = \"1y\"\n}\nrestore {\nid = \"1\"\n}\n";
    let others = "resource \"flexkube_etcd_cluster\" \"b\" {\npki_yaml = \"etcd: [\"\nsize = 1\nhosts = [\"a\"]\nssh {\nprivate_key = \"~/.ssh/id\"\n}\n}\n\
                  resource \"flexkube_etcd_snapshot\" \"a\" {\ncluster = \"x\"\ns3 {\naccess_key = \"a\"\n}\n}\n\
                  resource \"flexkube_pki\" \"a\" {\ncertificate {\nrsa_bits = 512\nkey_usage = [\"flying\"]\n}\n}";
    tf.set(&(cluster(&(blocks.concat() + settings)) + others)).run("validate").exits(1).never_says("PRIVATE KEY").says(
        &[
            "Invalid member[1].name",
            "twin and m1 both use 10.77.0.11:2380",
            "Invalid member[3].name",
            "Invalid member[3].client_port",
            "Invalid member[3].peer_port",
            "must be an absolute path",
            "is not an IP address, and etcd listens",
            "This is not the key of member[4].peer_certificate",
            "Are the key and the certificate swapped?",
            "is an encrypted private key",
            "looks like a path",
            "of f is not valid for its address 10.77.0.16",
            "of f is not signed by a trusted CA",
            "with no scheme, user or port",
            "needs peer_address or server_address",
            "The provider sets --data-dir itself",
            "Invalid timeouts[0].create",
            "Set one of from and from_member",
            "The number of members is even",
            "Invalid pki_yaml",
            "private_key looks like a path",
            "s3[0].secret_key is missing",
            "The bucket is missing",
            "not a cluster's access value",
            "Use 2048, 3072 or 4096",
            "\"flying\" is not a key usage",
        ],
    );
    tf.set(&cluster("")).run("plan").exits(1).says(&["The cluster has no members"]);
    let zones = "size = 3\nhosts = [\"a\", \"b\", \"c\"]\nzones = { a = \"x\", b = \"x\", c = \"y\" }";
    tf.set(&cluster(zones)).has_changes().says(&["Losing the zone \"x\" would cost the quorum", "https://c:2379"]);
}

fn any_value_may_be_unknown() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |run: u32| {
        format!(
            r#"resource "terraform_data" "late" {{
              input = {{ image = {:?}, address = "10.77.0.11", key = sensitive(file("id")), port = 2379, names = ["m1"], args = {{ snapshot-count = "{run}000" }} }}
            }}
            locals {{ late = terraform_data.late.output }}
            resource "flexkube_pki" "main" {{
              certificate {{ algorithm = "ECDSA" }}
              etcd {{ peers = {{ for name in local.late.names : name => local.late.address }} }}
            }}
            resource "flexkube_etcd_cluster" "main" {{
              image      = local.late.image
              pki_yaml   = flexkube_pki.main.state_yaml
              extra_args = local.late.args
              ssh {{ private_key = local.late.key }}
              dynamic "member" {{
                for_each = local.late.names
                content {{
                  name         = member.value
                  peer_address = local.late.address
                  client_port  = local.late.port
                }}
              }}
            }}"#,
            crate::lab::image(2)
        )
    };
    tf.set(&config(1)).apply();
    tf.set(&config(2)).apply().says(&["0 destroyed"]);
    assert!(lab.docker(1, "inspect etcd-m1").contains("--snapshot-count=2000"));
}

fn the_pki_issues_what_the_go_provider_did() {
    let lab = Lab::new(0);
    let tf = configure(lab.terraform(), "pki-full");
    tf.apply();
    let tree =
        || serde_saphyr::from_str::<Value>(tf.resource("flexkube_pki.pki")["state_yaml"].as_str().unwrap()).unwrap();
    let (specs, before): (Value, _) =
        (serde_json::from_str(&fixture("pki-full", "certificates.json")).unwrap(), tree());
    let certificate = |tree: &Value, name: &str| {
        tree.pointer(&format!("/{name}/x509Certificate")).and_then(Value::as_str).expect(name).to_owned()
    };
    for (name, spec) in specs.as_object().unwrap() {
        write(lab.file("leaf"), certificate(&before, name));
        write(
            lab.file("chain"),
            certificate(&before, spec["issuer"].as_str().unwrap()) + &certificate(&before, "rootCA"),
        );
        let text = shell(&format!(
            "cd '{}'; openssl verify -CAfile chain leaf; openssl x509 -noout -text -in leaf",
            lab.file("").display()
        ));
        let after = |heading: &str| {
            text.split(heading)
                .nth(1)
                .map_or(vec![], |rest| sorted(rest.lines().nth(1).unwrap().trim().split(", ").map(String::from)))
        };
        let list = |field: &str, prefix: &str| {
            sorted(
                spec[field]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|item| format!("{prefix}{}", in_openssl_words(item.as_str().unwrap()))),
            )
        };
        let parts = [("O", &spec["organization"]), ("CN", &spec["common_name"])]
            .into_iter()
            .filter(|(_, value)| value.is_string());
        let subject =
            parts.map(|(field, value)| format!("{field}={}", value.as_str().unwrap())).collect::<Vec<_>>().join(", ");
        assert!(
            text.replace(" = ", "=").contains(&format!("Subject: {subject}\n")) && text.contains("(2048 bit)"),
            "{name}: {text}"
        );
        assert_eq!(text.contains("CA:TRUE"), spec["ca"], "{name}");
        assert_eq!(
            after("Alternative Name"),
            [list("dns_names", "DNS:"), list("ip_addresses", "IP Address:")].concat(),
            "{name}"
        );
        assert_eq!(
            (after("X509v3 Key Usage"), after("Extended Key Usage")),
            (list("key_usage", ""), list("extended_key_usage", "")),
            "{name}"
        );
    }
    tf.set(&fixture("pki-full", "main.tf").replace("{ m1 =", "{ a0 = \"10.77.0.10\", m1 =")).apply();
    let after = tree();
    assert!(specs.as_object().unwrap().keys().all(|name| certificate(&after, name) == certificate(&before, name)));
    assert!(after["etcd"]["peerCertificates"]["a0"]["privateKey"].as_str().unwrap().contains("BEGIN RSA PRIVATE KEY"));

    let go = configure(lab.workspace("go"), "pki-full");
    write(go.directory.join("terraform.tfstate"), filled(&go, "pki-full").to_string());
    go.has_no_changes();
}

fn sorted(items: impl Iterator<Item = String>) -> Vec<String> {
    items.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

fn in_openssl_words(name: &str) -> &str {
    match name {
        "digital_signature" => "Digital Signature",
        "key_encipherment" => "Key Encipherment",
        "key_cert_sign" => "Certificate Sign",
        "client_auth" => "TLS Web Client Authentication",
        "server_auth" => "TLS Web Server Authentication",
        other => other,
    }
}

fn the_go_providers_schema_is_all_there() {
    fn covers(ours: &Value, theirs: &Value, path: &str) {
        match theirs {
            Value::Object(fields) => {
                // We ask for less, and for no least number of blocks.
                let loosened = |name: &str| {
                    ["required", "min_items", "description_kind", "description"].contains(&name)
                        || path.ends_with("/id") && name == "optional"
                };
                fields
                    .iter()
                    .filter(|(name, _)| !loosened(name))
                    .for_each(|(name, field)| covers(&ours[name], field, &format!("{path}/{name}")));
                assert!(ours["required"] != true || theirs["required"] == true, "{path} has become required");
                assert!(!ours["max_items"].is_number() || theirs["max_items"].is_number(), "{path} has become limited");
            }
            Value::Array(items) => items.iter().enumerate().for_each(|(index, item)| covers(&ours[index], item, path)),
            _ => assert_eq!(ours, theirs, "{path}"),
        }
    }
    let lab = Lab::new(0);
    let schemas: Value =
        serde_json::from_str(&crate::lab::run(&mut lab.terraform().command("providers schema -json"))).unwrap();
    let theirs = serde_json::from_str(&read(format!("{PROJECT}/tests/fixtures/go/schema.json"))).unwrap();
    covers(&schemas["provider_schemas"][crate::lab::terraform::SOURCE]["resource_schemas"], &theirs, "");
}

/// Each directory under `examples/`, and each HCL block in the README and the guides.
fn every_example_validates() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    let listed = |pattern: &str| {
        shell(&format!("cd '{PROJECT}'; find {pattern}"))
            .lines()
            .map(|path| (path.to_owned(), read(format!("{PROJECT}/{path}"))))
            .collect::<Vec<_>>()
    };
    let blocks = |(path, text): (String, String)| {
        text.split("```hcl")
            .skip(1)
            .map(|rest| (path.clone(), rest.split("```").next().unwrap().to_owned()))
            .collect::<Vec<_>>()
    };
    let examples: Vec<_> = listed("examples -name '*.tf'")
        .into_iter()
        .chain(listed("README.md docs/guides -name '*.md'").into_iter().flat_map(blocks))
        .collect();
    assert!(examples.len() > 15);
    write(tf.directory.join("id_ed25519"), read(lab.file("id")));
    tf.shell(&crate::runbook::example("Connecting clients", "shell"));
    let versions = read(tf.directory.join("versions.tf"));
    for (path, example) in examples {
        write(tf.directory.join("versions.tf"), if example.contains("required_providers") { "" } else { &versions });
        let lacks_cluster =
            example.contains("flexkube_etcd_cluster.main") && !example.contains("\"flexkube_etcd_cluster\" \"main\"");
        let said =
            tf.set(&(example + &if lacks_cluster { cluster(&members(&[1])) } else { String::new() })).run("validate");
        assert_eq!(said.code, 0, "{path}: {}", said.text);
    }
}

fn the_socket_admits_only_terraform() {
    let lab = Lab::new(0);
    let make = "for name in terraform stranger; do openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-521 -noenc -keyout $name.key -subj /CN=localhost >$name.crt; done";
    shell(&format!("cd '{}'; {make}", lab.file("").display()));
    let mut command = Command::new(provider());
    command
        .env("TF_PLUGIN_MAGIC_COOKIE", "d602bf8f470bc67ca7faa0386276bbdd4330efaf76d1a219cb4d6991ca9872b2")
        .env("PLUGIN_CLIENT_CERT", read(lab.file("terraform.crt")));
    let _provider = Daemon::start(command.env("TMPDIR", lab.file(&"long".repeat(30))), &lab.file("handshake"));
    eventually("the handshake", || read(lab.file("handshake")).ends_with('\n'));
    let socket = read(lab.file("handshake")).split('|').nth(3).unwrap().to_owned();
    let admits = |options: &str| {
        let mut curl = Command::new("curl");
        curl.current_dir(lab.file(""))
            .args(["-sk", "--noproxy", "*", "--http2", "-d", "", "--unix-socket", &socket])
            .args(options.split_whitespace());
        Said::of(curl.arg("https://localhost/tfplugin5.Provider/Stop")).code == 0
    };
    assert_eq!(
        ["--cert terraform.crt --key terraform.key", "--cert stranger.crt --key stranger.key", ""].map(admits),
        [true, false, false]
    );
    std::fs::remove_dir_all(std::path::Path::new(&socket).parent().unwrap()).unwrap();
    Said::of(Command::new(provider()).arg("--version")).exits(0).says(&[env!("CARGO_PKG_VERSION")]);
}

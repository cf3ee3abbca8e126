//! etcd's users and roles, and a cluster's life with auth on.

use crate::lab::load::{Credentials, block_on};
use crate::lab::terraform::{SSH, Terraform, cluster, members};
use crate::lab::{Lab, VERSIONS, image, shell, write};
use serde_json::{Value, json};

crate::tests![
    a_role_limits_its_user_and_changes_by_hand_are_undone,
    members_are_repaired_replaced_and_upgraded_with_auth_on,
    a_snapshot_is_taken_and_restored_with_auth_on,
    an_imported_role_changes_two_permissions_that_start_at_one_key,
    a_user_that_can_have_no_password_is_refused,
    accounts_are_imported_with_auth_off_and_removed_as_it_comes_on,
];

const ACCOUNTS: &str = r#"
    resource "flexkube_etcd_role" "app" {
      cluster = flexkube_etcd_cluster.main.access
      name    = "app"
      permission {
        prefix = "app/"
        access = "readwrite"
      }
      permission {
        key    = "app/"
        access = "read"
      }
      permission {
        key    = "motd"
        access = "read"
      }
    }
    resource "flexkube_etcd_user" "app" {
      cluster  = flexkube_etcd_cluster.main.access
      name     = "app"
      password = "pw"
      roles    = [flexkube_etcd_role.app.name]
    }
"#;

fn config(hosts: &[usize], more: &str) -> String {
    cluster(&format!("client_cns = [\"app\", \"nobody\"]\n{}{more}", members(hosts))) + ACCOUNTS
}

fn with_auth_on(lab: &Lab, hosts: &[usize]) -> Terraform {
    let tf = lab.terraform();
    tf.set(&config(hosts, "auth_enabled = true")).apply();
    tf
}

fn client(tf: &Terraform, name: &str) -> Credentials {
    let own = &tf.cluster()["client_certificates"][name];
    Credentials {
        certificate: own["certificate"].as_str().unwrap().into(),
        key: own["key"].as_str().unwrap().into(),
        ..tf.credentials()
    }
}

/// Whether etcd permits the command to the certificate with this CN. Any other failure fails the test.
#[track_caller]
fn may(tf: &Terraform, name: &str, arguments: &str) -> bool {
    let login = client(tf, name);
    let said = login.etcdctl(tf.directory.clone(), &login.url(1), arguments);
    let permitted = said.code == 0;
    assert!(permitted || said.text.contains("permission denied"), "{}", said.text);
    permitted
}

fn import_accounts(tf: &Terraform) {
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    for kind in ["role", "user"] {
        tf.run(&format!("state rm flexkube_etcd_{kind}.app")).exits(0);
        tf.run(&format!("import flexkube_etcd_{kind}.app 10.77.0.11#app")).exits(0);
    }
}

fn a_role_limits_its_user_and_changes_by_hand_are_undone() {
    let lab = Lab::new(1);
    let tf = with_auth_on(&lab, &[1]);
    assert!(may(&tf, "app", "put app/a b") && may(&tf, "app", "get motd"));
    assert!(!may(&tf, "app", "put motd x") && !may(&tf, "nobody", "get app/a"));
    for drift in ["role grant-permission app write a z", "role revoke-permission app motd", "user revoke-role app app"]
    {
        tf.etcdctl(1, drift);
    }
    let root = tf.credentials();
    block_on(async { root.connect(&root.url(1)).await.unwrap().user_change_password("app", "other").await.unwrap() });
    tf.apply().says(&["2 changed"]);
    assert!(may(&tf, "app", "get motd") && !may(&tf, "app", "put b x"));
    assert!(may(&tf, "nobody", "--user=app:pw get app/a"));
}

fn members_are_repaired_replaced_and_upgraded_with_auth_on() {
    let lab = Lab::new(4);
    let tf = lab.terraform();
    tf.set(&config(&[1, 2, 3], &format!("image = {:?}\nauth_enabled = true", image(1)))).apply_only();
    let load = tf.load(&[1, 2, 3, 4]);
    assert!(may(&tf, "app", "put app/a b"));
    lab.on(3, "docker rm -f etcd-m3; rm -r /var/lib/etcd");
    // Left out, auth stays on, as if somebody had turned it on by hand.
    tf.set(&config(&[1, 3, 4], "")).apply();
    assert_eq!((tf.member_names(4).join(" "), tf.version(1)), ("m1 m3 m4".into(), VERSIONS[2].clone()));
    assert!(may(&tf, "app", "get app/a") && !may(&tf, "nobody", "get app/a"));
    load.verify(&tf.credentials(), &[1, 3, 4]);

    // A token from one member is good at another.
    let nobody = client(&tf, "nobody");
    let token = block_on(async {
        let mut auth = nobody.connect(&nobody.url(1)).await.unwrap().auth_client();
        auth.authenticate("app".into(), "pw".into()).await.unwrap().token().to_owned()
    });
    let ask = format!(
        "curl -sf --noproxy '*' --cacert cacert --cert cert --key key -H 'Authorization: {token}' -d '{{\"key\": \"YXBwL2E=\"}}' {}/v3/kv/range",
        nobody.url(4)
    );
    let pair = "openssl req -x509 -newkey ed25519 -noenc -keyout key -subj /O=gateway -CA cacert -CAkey ca.key -addext basicConstraints=CA:FALSE >cert";
    write(lab.file("cacert"), &nobody.ca);
    write(lab.file("ca.key"), own_ca_key(&tf));
    assert!(shell(&format!("cd '{}'; {pair}; {ask}", lab.file("").display())).contains("\"value\":\"Yg==\""));
}

/// etcd's gateway, which is the one way to show a token by hand, wants a certificate with no CN.
fn own_ca_key(tf: &Terraform) -> String {
    use base64::Engine;
    let access = tf.cluster()["access"].as_str().unwrap().trim_start_matches("flexkube1:").to_owned();
    let spec: Value = serde_json::from_slice(&base64::prelude::BASE64_STANDARD.decode(access).unwrap()).unwrap();
    spec["authority"]["signer"]["key"].as_str().unwrap().into()
}

fn a_snapshot_is_taken_and_restored_with_auth_on() {
    let lab = Lab::new(2);
    let tf = with_auth_on(&lab, &[1, 2]);
    tf.etcdctl(1, "put app/a b");
    tf.save_snapshot("s.db");
    tf.etcdctl(1, "del app/a");
    tf.set(&config(&[1, 2], "restore {\nid = \"1\"\nfrom = \"s.db\"\n}")).apply();
    let app = client(&tf, "app");
    assert_eq!(app.etcdctl(lab.file(""), &app.url(2), "get app/a --print-value-only").text.trim(), "b");
    assert!(!may(&tf, "nobody", "get app/a"));
}

fn an_imported_role_changes_two_permissions_that_start_at_one_key() {
    let lab = Lab::new(1);
    let tf = with_auth_on(&lab, &[1]);
    import_accounts(&tf);
    tf.set(&config(&[1], "").replace("\"read\"", "\"write\"").replace("\"readwrite\"", "\"read\"")).apply();
    assert_eq!(["put app/a c", "get app/a", "put app/ c"].map(|command| may(&tf, "app", command)), [false, true, true]);
}

fn a_user_that_can_have_no_password_is_refused() {
    let lab = Lab::new(1);
    let tf = with_auth_on(&lab, &[1]);
    tf.etcdctl(1, "user delete app");
    tf.etcdctl(1, "user add app --no-password");
    tf.refuses(&["was made with `etcdctl user add --no-password`"]);
    tf.etcdctl(1, "user delete app");
    tf.apply();
    assert!(may(&tf, "nobody", "--user=app:pw get app/a"));
}

fn accounts_are_imported_with_auth_off_and_removed_as_it_comes_on() {
    let lab = Lab::new(1);
    let tf = with_auth_on(&lab, &[1]);
    tf.set(&config(&[1], "auth_enabled = false")).apply();
    assert!(may(&tf, "nobody", "get app/a"));
    import_accounts(&tf);
    assert_eq!(tf.resource("flexkube_etcd_user.app")["roles"], json!(["app"]));
    assert_eq!(tf.resource("flexkube_etcd_role.app")["permission"][1]["prefix"], "app/");
    tf.apply();
    tf.set(&config(&[1], "auth_enabled = true").replace(ACCOUNTS, "")).apply();
    assert_eq!([tf.etcdctl(1, "user list"), tf.etcdctl(1, "role list")], ["root", "root"]);
    assert!(!may(&tf, "nobody", "get app/a"));
}

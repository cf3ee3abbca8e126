//! The real clients, on the configurations in `examples/`.

use crate::lab::systemd::{preinstalled, program};
use crate::lab::terraform::{SSH, Said, Terraform, addresses, members};
use crate::lab::{Daemon, Lab, PROJECT, VERSIONS, eventually, provider, read, shell, write};
use std::process::Command;

crate::tests![
    patroni_logs_in_with_a_password_and_is_kept_to_its_keys,
    prometheus_has_every_metric_that_the_alerts_and_the_dashboard_use,
    the_alerts_fire_for_their_causes_only,
    the_supervisors_unit_runs_as_its_own_user,
    the_kubernetes_api_server_serves_through_an_upgrade_and_a_restore,
];

const THREE: [usize; 3] = [1, 2, 3];

/// Adds to the example's cluster what the lab needs, and `more`.
fn override_cluster(tf: &Terraform, version: usize, more: &str) {
    let body = format!("{SSH}\nbinary {{\npath = {:?}\n}}\n{more}", program(version));
    write(tf.directory.join("override.tf"), format!("resource \"flexkube_etcd_cluster\" \"main\" {{\n{body}\n}}\n"));
}

fn example(lab: &Lab, name: &str, version: usize) -> Terraform {
    let tf = lab.terraform().with_env("TF_VAR_hosts", addresses(&THREE));
    std::fs::remove_file(tf.directory.join("versions.tf")).unwrap();
    tf.set(&read(format!("{PROJECT}/examples/{name}/main.tf")));
    override_cluster(&tf, version, "");
    tf
}

fn output(tf: &Terraform, name: &str) -> String {
    tf.state()["outputs"][name]["value"].as_str().unwrap().into()
}

fn save_certificates(tf: &Terraform, files: [&str; 3]) {
    for (name, file) in ["ca_certificate", "client_certificate", "client_key"].into_iter().zip(files) {
        write(tf.directory.join(file), output(tf, name));
    }
}

fn curl(arguments: &[&str]) -> Said {
    Said::of(Command::new("curl").args(["-sSf", "--noproxy", "*", "--max-time", "30"]).args(arguments))
}

fn patroni_logs_in_with_a_password_and_is_kept_to_its_keys() {
    let lab = Lab::with_systemd(3);
    let tf = example(&lab, "patroni", 2).with_env("TF_VAR_password", "secret").with_env("TF_VAR_config_directory", ".");
    tf.apply().never_says("enforce nothing");
    save_certificates(&tf, ["etcd-ca.crt", "etcd-client.crt", "etcd-client.key"]);
    tf.etcdctl(1, "put /service/db/config {}");
    tf.etcdctl(1, "put /other/db/config {}");
    let patronictl = |namespace: &str| {
        write(
            tf.directory.join("patroni.yml"),
            format!("{}\nscope: db\nnamespace: {namespace}\n", output(&tf, "patroni_yaml")),
        );
        let arguments = ["-c", "patroni.yml", "edit-config", "--force", "--set", "ttl=77"];
        Said::of(tf.tool(&format!("{PROJECT}/.tools/patroni/bin/patronictl")).args(arguments))
    };
    patronictl("/service/").exits(0);
    assert_eq!(tf.value(2, "/service/db/config"), r#"{"ttl":77}"#);
    patronictl("/other/").says(&["permission denied"]);
}

fn prometheus_has_every_metric_that_the_alerts_and_the_dashboard_use() {
    let lab = Lab::with_systemd(3);
    let tf = example(&lab, "prometheus", 2);
    tf.apply();
    write(tf.directory.join("etcd-targets.json"), output(&tf, "targets"));
    shell(&format!("cp '{PROJECT}'/examples/prometheus/*.yml '{}'", tf.directory.display()));
    let _supervisor = Daemon::start(&tf.cli("supervise --archive-to backups"), &lab.file("supervisor.log"));
    let _prometheus =
        Daemon::start(tf.tool("prometheus").arg("--web.listen-address=127.0.0.1:9090"), &lab.file("prometheus.log"));
    let query =
        |query: &str| curl(&["http://127.0.0.1:9090/api/v1/query", "--data-urlencode", &format!("query={query}")]);
    eventually("three members with a leader", || query("sum(etcd_server_has_leader)").text.contains(r#","3"]"#));

    let dashboard = read(format!("{PROJECT}/examples/prometheus/dashboard.json"));
    let texts = read(tf.directory.join("alerts.yml")) + &dashboard;
    let words = texts.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for metric in words.filter(|word| ["etcd_", "flexkube_", "process_"].iter().any(|prefix| word.starts_with(prefix)))
    {
        eventually(metric, || query(metric).text.contains("__name__"));
    }
    let dashboard: serde_json::Value = serde_json::from_str(&dashboard).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression = target["expr"].as_str().unwrap().replace("$cluster", "main");
        eventually(&expression, || query(&expression).text.contains(r#""value""#));
    }
}

fn the_alerts_fire_for_their_causes_only() {
    shell(&format!(
        "cd '{PROJECT}'; promtool check config examples/prometheus/prometheus.yml; promtool test rules tests/fixtures/alerts_test.yml"
    ));
}

/// The provider is installed into root's home directory, which that user cannot enter. systemd passes credentials only
/// through shared mounts, which it makes by itself except in a container.
fn the_supervisors_unit_runs_as_its_own_user() {
    let lab = Lab::with_systemd(1);
    let tf = lab.terraform();
    tf.set(&crate::lab::systemd::cluster(&(preinstalled(2) + &members(&[1])))).apply_only();
    let unit = read(format!("{PROJECT}/examples/supervisor/flexkube-supervisor.service"));
    shell(&format!(
        "cd '{}'; mkdir files; cp -r '{}' files/etcd; cp -L '{}' \"$(command -v terraform)\" files/",
        lab.home(1).display(),
        tf.directory.display(),
        provider()
    ));
    write(lab.home(1).join("files/flexkube-supervisor.service"), &unit);
    let steps: String = unit.lines().filter_map(|line| Some(format!("{}\n", line.strip_prefix("#   ")?))).collect();
    let steps = steps.replace("<the SSH key>", "etcd/id").replace("<the provider>", "terraform-provider-flexkube");
    lab.on(
        1,
        &format!(
            "cd /run/lab/files; chmod 700 /root; mount -t tmpfs -o mode=755 tmpfs /usr/local/bin; mount -t tmpfs -o mode=755 tmpfs /srv
             mount --make-rshared /run; export HOME=/root CHECKPOINT_DISABLE=1; install terraform /usr/local/bin/; ./terraform-provider-flexkube install
             mkdir /srv/terraform; cp -r etcd /srv/terraform/; /usr/local/bin/terraform -chdir=/srv/terraform/etcd init
             chmod go+r /srv/terraform/etcd/terraform.tfstate
             {steps}"
        ),
    );
    let log = || lab.on(1, "journalctl --quiet --all --output=cat --unit=flexkube-supervisor");
    eventually("a snapshot or an error", || ["saved", "Error", "Failed"].iter().any(|word| log().contains(word)));
    assert!(!log().contains('\u{1b}') && log().contains("saved"), "{}", log());
    assert_eq!(lab.on(1, "stat -c %U /var/lib/flexkube/snapshots/*.db"), "flexkube");
}

fn the_kubernetes_api_server_serves_through_an_upgrade_and_a_restore() {
    let lab = Lab::with_systemd(3);
    let tf = example(&lab, "kubernetes", 1).with_env("TF_VAR_pki_directory", ".");
    tf.apply_only();
    save_certificates(&tf, ["etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key"]);
    shell(&format!(
        "cd '{}'; openssl genrsa -out accounts.key 2048; echo 'lab,admin,1,system:masters' >tokens",
        tf.directory.display()
    ));
    let mut command = tf.tool("kube-apiserver");
    command.args(output(&tf, "kube_apiserver_flags").split(' ')).args([
        "--cert-dir=serving",
        "--bind-address=127.0.0.1",
        "--advertise-address=10.77.0.1",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=https://127.0.0.1",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--token-auth-file=tokens",
    ]);
    let _api_server = Daemon::start(&command, &lab.file("kube-apiserver.log"));
    let maps = |options: &[&str]| {
        let url = "https://127.0.0.1:6443/api/v1/namespaces/default/configmaps";
        curl(
            &[&["-k", "-H", "Authorization: Bearer lab", "-H", "Content-Type: application/json", url], options]
                .concat(),
        )
    };
    let create = |name: &str| maps(&["-d", &format!(r#"{{"metadata": {{"name": "{name}"}}}}"#)]).code == 0;
    eventually("the API server", || create("before-the-upgrade"));

    override_cluster(&tf, 2, "");
    let (mut upgrade, mut created) = (tf.start("apply -auto-approve"), vec![]);
    for name in (0..).map(|number| format!("during-{number}-upgrade")).take_while(|_| !upgrade.has_ended()) {
        created.extend(create(&name).then_some(name));
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    upgrade.resume().exits(0);
    assert!(!created.is_empty() && THREE.iter().all(|&host| tf.version(host) == VERSIONS[2]));

    tf.save_snapshot("s.db");
    eventually("a write after the snapshot", || create("after-the-snapshot"));
    override_cluster(&tf, 2, "restore {\nid = \"1\"\nfrom = \"s.db\"\n}");
    tf.apply_only();
    eventually("a write after the restore", || create("after-the-restore"));
    // This list comes from the API server's cache, which must notice the restore by itself.
    eventually("the cache to have the restored data", || {
        let listed = maps(&["-G", "-d", "resourceVersion=0"]).text;
        listed.contains("after-the-restore")
            && !listed.contains("after-the-snapshot")
            && created.iter().all(|name| listed.contains(name))
    });
}

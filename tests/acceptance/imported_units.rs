//! The import of units, laid out as Kubespray, autobase and Debian's package lay them out.

use crate::lab::load::{Credentials, Load};
use crate::lab::systemd::{cluster, preinstalled, program};
use crate::lab::terraform::{SSH, Said, Terraform, member, members};
use crate::lab::{Lab, eventually, image, ip, read, shell, write};

crate::tests![
    kubesprays_units_are_imported_and_rolled,
    debians_unit_keeps_its_user_and_limits,
    an_imported_unit_that_does_not_come_back_is_put_back,
    an_imported_unit_moves_to_docker_and_stays_down_after_a_reboot,
    a_configuration_file_with_a_wal_dir_is_imported,
    a_member_that_has_lost_its_separate_wal_joins_again,
    separate_cas_for_clients_and_peers_stay_separate,
    peers_with_auto_tls_are_imported_and_joined,
    kubeadms_static_pod_is_refused_with_a_way_forward,
    a_unit_that_requires_etcd_outlasts_a_roll,
    an_etcd_that_another_service_has_started_is_refused,
];

const THREE: [usize; 3] = [1, 2, 3];
const EDIT: &str = "extra_args = { snapshot-count = 777 }\n";

fn import(tf: &Terraform, id: &str) -> Said {
    write(tf.directory.join("provider.tf"), format!("provider \"flexkube\" {{\n{SSH}\n}}\n"));
    tf.run(&format!("import flexkube_etcd_cluster.main {id}"))
}

/// Imports and applies, and demands that neither restarts a member.
#[track_caller]
fn adopt(lab: &Lab, config: &str, id: &str) -> Terraform {
    let (tf, mark) = (lab.terraform(), lab.mark());
    import(tf.set(config), id).exits(0);
    tf.apply();
    assert!(lab.stopped_since(mark).is_empty());
    tf
}

/// `service` holds the lines of the unit's `[Service]` section.
fn install_unit(lab: &Lab, host: usize, directory: &str, service: &str) {
    let unit =
        format!("[Unit]\nDescription=etcd\n[Service]\nType=notify\n{service}\n[Install]\nWantedBy=multi-user.target\n");
    write(lab.path(host, &format!("{directory}/etcd.service")), unit);
    lab.on(host, "useradd --system etcd; install -d -o etcd -m 700 /var/lib/etcd; systemctl --quiet enable etcd");
}

fn start(lab: &Lab, hosts: &[usize]) {
    hosts.iter().for_each(|&host| drop(lab.on(host, "systemctl daemon-reload; systemctl start --no-block etcd")));
    eventually("the units", || hosts.iter().all(|&host| lab.unit_property(host, "etcd", "ActiveState") == "active"));
}

fn initial_cluster(scheme: &str, hosts: &[usize]) -> String {
    hosts.iter().map(|&host| format!("m{host}={scheme}://{}:2380", ip(host))).collect::<Vec<_>>().join(",")
}

/// Makes `<name>-ca.pem` and `<name>.pem` with their keys in the lab's directory, and copies all but the CA's key to the hosts.
fn issue(lab: &Lab, name: &str) -> Credentials {
    let names = THREE.map(|host| format!("IP:{}", ip(host))).join(",");
    shell(&format!(
        "cd '{}'; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 900'
         $new -keyout {name}-ca-key.pem -subj /CN={name}-ca >{name}-ca.pem
         $new -keyout {name}-key.pem -subj /CN={name} -CA {name}-ca.pem -CAkey {name}-ca-key.pem \
           -addext basicConstraints=CA:FALSE -addext subjectAltName={names},IP:127.0.0.1 >{name}.pem",
        lab.file("").display()
    ));
    let [ca, certificate, key] = ["-ca", "", "-key"].map(|suffix| {
        let text = read(lab.file(&format!("{name}{suffix}.pem")));
        (1..=lab.size())
            .for_each(|host| write(lab.path(host, &format!("/etc/ssl/etcd/ssl/{name}{suffix}.pem")), &text));
        text
    });
    Credentials { ca, certificate, key }
}

fn tls_variables(prefix: &str, name: &str) -> String {
    let files = [("TRUSTED_CA_FILE", "-ca"), ("CERT_FILE", ""), ("KEY_FILE", "-key")];
    files.map(|(variable, suffix)| format!("{prefix}{variable}=/etc/ssl/etcd/ssl/{name}{suffix}.pem\n")).concat()
        + &format!("{prefix}CLIENT_CERT_AUTH=true\n")
}

/// As root, with every setting in `/etc/etcd.env`, and the data in `/var/lib/etcd` itself.
fn start_like_kubespray(lab: &Lab, hosts: &[usize], client_scheme: &str, more: &str) {
    for &host in hosts {
        let (client, peer) = (format!("{client_scheme}://{}:2379", ip(host)), format!("https://{}:2380", ip(host)));
        let variables = format!(
            "ETCD_DATA_DIR=/var/lib/etcd\nETCD_NAME=m{host}\nETCD_ADVERTISE_CLIENT_URLS={client}\nETCD_LISTEN_CLIENT_URLS={client},{client_scheme}://127.0.0.1:2379\n\
             ETCD_INITIAL_ADVERTISE_PEER_URLS={peer}\nETCD_LISTEN_PEER_URLS={peer}\nETCD_INITIAL_CLUSTER={}\nETCD_INITIAL_CLUSTER_STATE=new\n\
             ETCD_INITIAL_CLUSTER_TOKEN=k8s_etcd\nETCD_PROXY=off\nETCD_SNAPSHOT_COUNT=10000\nETCD_AUTO_COMPACTION_RETENTION=8\nETCDCTL_ENDPOINTS={client}\n{more}",
            initial_cluster("https", hosts)
        );
        write(lab.path(host, "/etc/etcd.env"), variables);
        install_unit(
            lab,
            host,
            "/etc/systemd/system",
            &format!(
                "User=root\nEnvironmentFile=/etc/etcd.env\nExecStart={}\nRestart=always\nLimitNOFILE=4000",
                program(2)
            ),
        );
    }
    start(lab, hosts);
}

fn kubesprays_units_are_imported_and_rolled() {
    let lab = Lab::with_systemd(3);
    let login = issue(&lab, "member");
    start_like_kubespray(
        &lab,
        &THREE,
        "https",
        &(tls_variables("ETCD_", "member") + &tls_variables("ETCD_PEER_", "member")),
    );
    let load = Load::start(std::slice::from_ref(&login), &THREE);
    let tf = adopt(&lab, &cluster(&members(&THREE)), &ip(2));
    tf.set(&cluster(&(members(&THREE) + EDIT))).apply();
    lab.reboot(3);
    load.verify(&login, &THREE);
    for host in THREE {
        assert_eq!(lab.units_and_containers(host), ["systemd:etcd"]);
        assert!(lab.unit_arguments(host, "etcd").contains(&"--snapshot-count=777".into()));
        let process = lab.unit_property(host, "etcd", "MainPID");
        assert!(read(lab.path(host, &format!("/proc/{process}/environ"))).contains("ETCD_AUTO_COMPACTION_RETENTION=8"));
    }
}

/// The vendor's unit with its own user, `/etc/default/etcd`, and an administrator's drop-in.
fn start_like_debian(lab: &Lab) {
    let (client, peer) = (format!("http://{}:2379", ip(1)), format!("http://{}:2380", ip(1)));
    write(
        lab.path(1, "/etc/default/etcd"),
        format!(
            "ETCD_NAME=\"m1\"\nETCD_LISTEN_CLIENT_URLS=\"{client}\"\nETCD_ADVERTISE_CLIENT_URLS=\"{client}\"\n\
                 DAEMON_ARGS=\"--listen-peer-urls {peer} --initial-advertise-peer-urls {peer}\"\n"
        ),
    );
    write(
        lab.path(1, "/etc/systemd/system/etcd.service.d/override.conf"),
        "[Service]\nLimitNOFILE=4321\nEnvironment=ETCD_MAX_TXN_OPS=2\n",
    );
    let service = format!(
        "Environment=DAEMON_ARGS=\nEnvironment=ETCD_NAME=%H\nEnvironment=ETCD_DATA_DIR=/var/lib/etcd/default\n\
         EnvironmentFile=-/etc/default/%p\nUser=etcd\nExecStart={} $DAEMON_ARGS\nRestart=on-abnormal",
        program(2)
    );
    install_unit(lab, 1, "/run/lab/units", &service);
    start(lab, &[1]);
    plain_etcdctl(lab, 1, "put kept yes").exits(0);
}

fn plain_etcdctl(lab: &Lab, host: usize, arguments: &str) -> Said {
    Credentials::default().etcdctl(lab.file(""), &Credentials::default().url(host), arguments)
}

#[track_caller]
fn await_the_key(lab: &Lab, host: usize) {
    eventually("the key", || plain_etcdctl(lab, host, "get kept").text.contains("yes"));
}

fn debians_unit_keeps_its_user_and_limits() {
    let lab = Lab::with_systemd(1);
    start_like_debian(&lab);
    let tf = adopt(&lab, &cluster(&members(&[1])), &format!("{}/etcd.service", ip(1)));
    tf.save_snapshot("saved.db");
    tf.set(&cluster(&(members(&[1]) + EDIT + "restore {\nid = \"1\"\nfrom = \"saved.db\"\n}"))).apply();
    lab.reboot(1);
    await_the_key(&lab, 1);
    let process = format!("/proc/{}", lab.unit_property(1, "etcd", "MainPID"));
    assert_eq!(
        lab.on(1, &format!("stat -c %U {process}; awk '/open files/ {{ print $4 }}' {process}/limits")),
        "etcd\n4321"
    );
    assert!(read(lab.path(1, &format!("{process}/environ"))).contains("ETCD_MAX_TXN_OPS=2"));
    assert!(lab.unit_arguments(1, "etcd").contains(&"--snapshot-count=777".into()));
}

fn an_imported_unit_that_does_not_come_back_is_put_back() {
    let lab = Lab::with_systemd(1);
    start_like_debian(&lab);
    let (tf, arguments) = (adopt(&lab, &cluster(&members(&[1])), &ip(1)), lab.unit_arguments(1, "etcd"));
    let crashing = "extra_args = { listen-metrics-urls = \"http://192.0.2.1:9\" }";
    tf.set(&cluster(&(members(&[1]) + crashing))).refuses(&["cannot assign requested address"]);
    await_the_key(&lab, 1);
    assert_eq!(
        (lab.unit_arguments(1, "etcd"), lab.unit_property(1, "etcd", "UnitFileState")),
        (arguments, "enabled".into())
    );
    tf.set(&cluster(&members(&[1]))).has_no_changes();
}

fn an_imported_unit_moves_to_docker_and_stays_down_after_a_reboot() {
    let lab = Lab::with_systemd(1);
    start_like_debian(&lab);
    lab.enable_docker(1);
    let tf = adopt(&lab, &cluster(&members(&[1])), &ip(1));
    tf.set(&cluster(&format!("runtime = \"docker\"\nimage = {:?}\n{}", image(2), members(&[1])))).apply();
    lab.reboot(1);
    await_the_key(&lab, 1);
    // An upgrade of the package starts its unit.
    lab.on(1, "systemctl start etcd");
    assert_eq!((lab.unit_property(1, "etcd", "MainPID"), lab.containers(1)), ("0".into(), vec!["etcd".into()]));
}

/// With its own user, and every setting in a configuration file.
fn start_with_a_wal_dir(lab: &Lab, hosts: &[usize]) {
    for &host in hosts {
        let (client, peer) = (format!("http://{}:2379", ip(host)), format!("http://{}:2380", ip(host)));
        let settings = format!(
            "name: m{host}\ndata-dir: data\nwal-dir: /var/lib/etcd/log\nlisten-client-urls: {client}\nadvertise-client-urls: {client}\n\
             listen-peer-urls: {peer}\ninitial-advertise-peer-urls: {peer}\ninitial-cluster: {}\nmax-txn-ops: 2\n",
            initial_cluster("http", hosts)
        );
        write(lab.path(host, "/etc/etcd/etcd.conf.yml"), settings);
        let service = format!(
            "User=etcd\nWorkingDirectory=/var/lib/etcd\nEnvironment=ETCD_MAX_TXN_OPS=9 ETCD_LOG_LEVEL=ignored\n\
             ExecStart={} --config-file /etc/etcd/etcd.conf.yml\nRestart=on-failure",
            program(2)
        );
        install_unit(lab, host, "/etc/systemd/system", &service);
    }
    start(lab, hosts);
    plain_etcdctl(lab, 1, "put kept yes").exits(0);
}

fn a_configuration_file_with_a_wal_dir_is_imported() {
    let lab = Lab::with_systemd(1);
    start_with_a_wal_dir(&lab, &[1]);
    let tf = adopt(&lab, &cluster(&members(&[1])), &ip(1));
    tf.set(&cluster(&(members(&[1]) + EDIT))).apply();
    await_the_key(&lab, 1);
    let arguments = lab.unit_arguments(1, "etcd");
    for expected in
        ["--wal-dir=/var/lib/etcd/log", "--data-dir=/var/lib/etcd/data", "--max-txn-ops=2", "--snapshot-count=777"]
    {
        assert!(arguments.contains(&expected.into()), "{arguments:?}");
    }
}

fn a_member_that_has_lost_its_separate_wal_joins_again() {
    let lab = Lab::with_systemd(3);
    start_with_a_wal_dir(&lab, &THREE);
    let tf = adopt(&lab, &cluster(&members(&THREE)), &ip(1));
    let (load, id) = (tf.load(&THREE), tf.member_id(1, "m3"));
    lab.on(3, "systemctl stop etcd; rm -r /var/lib/etcd/log");
    tf.apply();
    assert_ne!(tf.member_id(3, "m3"), id);
    load.verify(&tf.credentials(), &THREE);
}

fn separate_cas_for_clients_and_peers_stay_separate() {
    let lab = Lab::with_systemd(1);
    let (client, peer) = (issue(&lab, "client"), issue(&lab, "peer"));
    start_like_kubespray(
        &lab,
        &[1],
        "https",
        &(tls_variables("ETCD_", "client") + &tls_variables("ETCD_PEER_", "peer")),
    );
    let tf = adopt(&lab, &cluster(&members(&[1])), &ip(1));
    let new_peer_ca = issue(&lab, "new").ca;
    let ca = format!(
        "ca_certificate = file({:?})\nca_private_key = file({:?})\n",
        lab.file("new-ca.pem"),
        lab.file("new-ca-key.pem")
    );
    tf.set(&cluster(&(members(&[1]) + EDIT + &ca))).apply();
    assert!(lab.unit_arguments(1, "etcd").contains(&"--snapshot-count=777".into()));
    assert_eq!(read(lab.path(1, "/etc/ssl/etcd/ssl/peer-ca.pem")), new_peer_ca);
    assert!(client.is_admitted(&lab, 1) && !Credentials { ca: client.ca, ..peer }.is_admitted(&lab, 1));
}

fn peers_with_auto_tls_are_imported_and_joined() {
    let lab = Lab::with_systemd(3);
    start_like_kubespray(&lab, &[1, 2], "http", "ETCD_PEER_AUTO_TLS=true\n");
    plain_etcdctl(&lab, 1, "put kept yes").exits(0);
    let tf = adopt(&lab, &cluster(&members(&[1, 2])), &ip(1));
    tf.set(&cluster(&(members(&[1, 2]) + &member("m3", 3, &preinstalled(2)) + EDIT))).apply();
    await_the_key(&lab, 3);
    assert!(tf.etcdctl(1, "member list").contains(&format!("m3, https://{}:2380", ip(3))));
}

fn kubeadms_static_pod_is_refused_with_a_way_forward() {
    let lab = Lab::with_systemd(1);
    write(lab.path(1, "/etc/kubernetes/manifests/etcd.yaml"), "kind: Pod\n");
    import(lab.terraform().set(&cluster(&members(&[1]))), &ip(1)).exits(1).says(&["static pod", "etcd.external"]);
}

fn a_unit_that_requires_etcd_outlasts_a_roll() {
    let lab = Lab::with_systemd(1);
    start_like_debian(&lab);
    write(
        lab.path(1, "/etc/systemd/system/client.service"),
        "[Unit]\nRequires=etcd.service\n[Service]\nExecStart=/bin/sleep infinity\n",
    );
    lab.on(1, "systemctl start client");
    let (tf, process) = (adopt(&lab, &cluster(&members(&[1])), &ip(1)), lab.unit_property(1, "client", "MainPID"));
    tf.set(&cluster(&(members(&[1]) + EDIT))).apply_only();
    assert_eq!(lab.unit_property(1, "client", "MainPID"), process);
}

fn an_etcd_that_another_service_has_started_is_refused() {
    let lab = Lab::with_systemd(1);
    let service = format!("[Service]\nExecStart=/usr/bin/timeout 900 {} --data-dir=/var/lib/other\n", program(2));
    write(lab.path(1, "/etc/systemd/system/jobs.service"), service);
    lab.on(1, "systemctl start jobs");
    eventually("etcd", || lab.path(1, "/var/lib/other/member/wal").exists());
    import(lab.terraform().set(&cluster(&members(&[1]))), &ip(1)).exits(1).says(&["jobs.service"]);
}

//! `flexkube_containers`.

use crate::go_state::{configure, fixture, start_like_go};
use crate::lab::terraform::SSH;
use crate::lab::{Lab, eventually, image, read, write};

crate::tests![containers_keep_the_go_providers_meaning, containers_belong_to_one_resource_and_one_docker,];

fn containers_keep_the_go_providers_meaning() {
    let lab = Lab::new(6);
    let tf = configure(lab.terraform(), "containers");
    start_like_go(&lab, &tf, "containers", "flexkube_containers");
    let (config, runs) = (fixture("containers", "main.tf"), lab.runs(&[5, 6]));
    tf.has_no_changes();
    tf.set(&config.replace("hello", "goodbye")).apply();
    assert_eq!(
        (lab.runs(&[5, 6]), lab.on(5, "stat -c %a /etc/flexkube/alpha/note.txt; cat /etc/flexkube/alpha/note.txt")),
        (runs.clone(), "600\ngoodbye".into())
    );
    tf.set(&config.replace("GOMAXPROCS = \"1\"", "GOMAXPROCS = \"2\"")).apply();
    assert!(
        lab.runs(&[5])[0] != runs[0]
            && lab.runs(&[6])[0] == runs[1]
            && lab.docker(5, "inspect side-alpha").contains("5353/udp")
    );

    lab.on(5, "rm /etc/flexkube/alpha/note.txt; docker stop side-alpha");
    lab.docker(6, "rm -f side-beta");
    lab.docker(6, &format!("create --name side-beta {}", image(2)));
    tf.refuses(&["a container that this resource does not manage has the name side-beta"]);
    lab.docker(6, "rm side-beta");
    tf.apply();
    eventually("both to run", || {
        lab.docker(5, "ps").contains("side-alpha") && lab.docker(6, "ps").contains("side-beta")
    });
    assert_eq!(read(lab.path(5, "/etc/flexkube/alpha/note.txt")), "hello\n");

    let (other, runs) = (lab.workspace("other"), lab.runs(&[5, 6]));
    write(
        other.directory.join("import.tf"),
        format!(
            "provider \"flexkube\" {{\n{SSH}\n}}\nimport {{\nto = flexkube_containers.side\nid = \"10.77.0.15/side-alpha,beta=10.77.0.16/side-beta\"\n}}"
        ),
    );
    lab.docker(6, "update --restart=no side-beta");
    other.run("plan -generate-config-out=main.tf").exits(0);
    other.apply();
    assert_eq!(lab.docker(6, "inspect -f {{.HostConfig.RestartPolicy.Name}} side-beta"), "unless-stopped");
    lab.on(6, "ip addr add 10.77.0.19/24 dev eth0");
    other.set(&read(other.directory.join("main.tf")).replace("10.77.0.16", "10.77.0.19")).apply();
    assert_eq!(lab.runs(&[5, 6]), runs);
    tf.destroy();
    lab.on(5, "rm -r /var/lib/flexkube");
    tf.apply();
    assert_eq!(lab.on(5, "stat -c %a /var/lib/flexkube/alpha"), "700");
}

fn containers_belong_to_one_resource_and_one_docker() {
    let lab = Lab::new(2);
    let tf = lab.terraform();
    let config = |host: usize| {
        let (image, docker) = (image(2), lab.docker_host(host));
        format!(
            "resource \"flexkube_containers\" \"main\" {{\nhost_configured_container {{\nname = \"a\"\ncontainer {{\n\
             config {{\nname = \"one\"\nimage = {image:?}\nnetwork_mode = \"host\"\n}}\nruntime {{\ndocker {{\nhost = {docker:?}\n}}\n}}\n}}\n}}\n}}"
        )
    };
    tf.set(&config(1)).apply_only();
    let runs = lab.runs(&[1]);
    lab.workspace("second").set(&config(1)).refuses(&["a container that this resource does not manage"]);
    // As if killed before the state was saved.
    std::fs::remove_file(tf.directory.join("terraform.tfstate")).unwrap();
    tf.apply();
    assert_eq!(lab.runs(&[1]), runs);
    tf.set(&config(2)).apply();
    assert_eq!((lab.containers(1), lab.containers(2)), (vec![], vec!["one".to_owned()]));
}

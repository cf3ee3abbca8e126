//! Secrets stay out of plans, and out of attributes that are not sensitive.

use crate::lab::terraform::{Terraform, cluster, member, member_resource, members};
use crate::lab::{Lab, image, read, shell, write};
use serde_json::{Value, json};

crate::tests![
    a_private_key_beside_a_certificate_is_refused,
    a_certificate_beside_a_private_key_is_accepted,
    an_imported_pki_shows_no_key_that_was_saved_with_a_certificate,
    state_has_no_digest_of_the_ssh_password,
    state_has_no_digest_of_a_containers_secrets
];

/// Writes `ca.key`, `ca.crt` and `both.pem`, and gives a line of the key.
fn make_ca(tf: &Terraform) -> String {
    shell(&format!(
        "cd '{}'; openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=ca -days 3650 -keyout ca.key -out ca.crt; cat ca.crt ca.key >both.pem",
        tf.directory.display()
    ));
    read(tf.directory.join("ca.key")).lines().nth(10).unwrap().into()
}

fn sha256(text: &str) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes()))
}

fn pki(root_ca: &str) -> String {
    format!("resource \"flexkube_pki\" \"main\" {{\nroot_ca {{\n{root_ca}\n}}\n}}")
}

fn a_private_key_beside_a_certificate_is_refused() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    let secret = make_ca(&tf);
    shell(&format!(
        "cd '{}'; ssh-keygen -q -s id -I test id.pub; cat id-cert.pub main/ca.key >main/ssh-cert.pem
         echo \"$(cat id.pub) $(tr -d '\\n' <main/ca.key)\" >main/host-key.pem",
        lab.file("").display()
    ));
    let pair = |name: &str| format!("{name}_certificate = file(\"both.pem\")\n{name}_key = file(\"ca.key\")");
    let with_members = |body: &str| cluster(&format!("{body}\n{}", members(&[1])));
    let with_ssh = |body: &str| cluster(&member("m1", 1, &format!("host {{\nssh {{\n{body}\n}}\n}}")));
    let in_member_resource = member_resource(2).replace("name =", &format!("{}\nname =", pair("peer")));
    let mut accepted = vec![];
    for (attribute, config) in [
        ("ca_certificate", with_members("ca_certificate = file(\"both.pem\")\nca_private_key = file(\"ca.key\")")),
        ("extra_ca_certificates", with_members("extra_ca_certificates = [file(\"both.pem\")]")),
        ("member[0].peer_certificate", cluster(&member("m1", 1, &pair("peer")))),
        ("member[0].server_certificate", cluster(&member("m1", 1, &pair("server")))),
        ("member[0].ca_certificate", cluster(&member("m1", 1, "ca_certificate = file(\"both.pem\")"))),
        ("peer_certificate", with_members("") + &in_member_resource),
        ("root_ca[0].x509_certificate", pki("x509_certificate = file(\"both.pem\")\nprivate_key = file(\"ca.key\")")),
        ("root_ca[0].public_key", pki("public_key = file(\"ca.key\")")),
        ("member[0].host[0].ssh[0].certificate", with_ssh("certificate = file(\"ssh-cert.pem\")")),
        ("member[0].host[0].ssh[0].host_key", with_ssh("host_key = file(\"host-key.pem\")")),
    ] {
        let validation = tf.set(&config).run("validate").never_says(&secret);
        if validation.code == 0 || !validation.text.contains(&format!("Invalid {attribute}")) {
            accepted.push(attribute);
        }
    }
    assert!(accepted.is_empty(), "{accepted:?}");

    // Validation cannot see a variable's value, but the plan does before it prints anything.
    let config = with_members("ca_certificate = var.ca\nca_private_key = file(\"ca.key\")") + "variable \"ca\" {}";
    let tf = tf.clone().with_env("TF_VAR_ca", read(tf.directory.join("both.pem")));
    tf.set(&config).run("plan").exits(1).says(&["private key"]).never_says(&secret);
}

fn a_certificate_beside_a_private_key_is_accepted() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    let secret = make_ca(&tf);
    tf.set(&pki("x509_certificate = file(\"ca.crt\")\nprivate_key = file(\"both.pem\")")).apply().never_says(&secret);
}

fn an_imported_pki_shows_no_key_that_was_saved_with_a_certificate() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    let (secret, file) = (make_ca(&tf), |name| read(tf.directory.join(name)));
    let root_ca =
        json!({ "x509Certificate": file("both.pem"), "publicKey": file("ca.key"), "privateKey": file("ca.key") });
    write(tf.directory.join("pki.yaml"), json!({ "rootCA": root_ca }).to_string());
    tf.set(&pki("")).run("import flexkube_pki.main pki.yaml").exits(0);
    tf.run("show").exits(0).says(&[file("ca.crt").lines().nth(1).unwrap()]).never_says(&secret);
}

fn state_has_no_digest_of_the_ssh_password() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    tf.set(&cluster(&member("m1", 1, "host {\nssh {\npassword = \"hunter2\"\n}\n}"))).apply();
    let (path, digest) = (tf.directory.join("terraform.tfstate"), sha256("hunter2"));
    assert!(!read(&path).contains(&digest));

    // Earlier releases stored the digest.
    let mut state = tf.state();
    let password = "/resources/0/instances/0/attributes/state/0/host/0/ssh/0/password";
    *state.pointer_mut(password).unwrap() = Value::from(&*digest);
    write(&path, state.to_string());
    tf.run("plan -detailed-exitcode -refresh=false").exits(0);
    tf.has_no_changes().never_says(&digest);
    tf.apply_only();
    assert!(!read(&path).contains(&digest));
}

fn state_has_no_digest_of_a_containers_secrets() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let config = |secret: &str| {
        format!(
            r#"resource "flexkube_containers" "main" {{
                host_configured_container {{
                    name = "etcd"
                    config_files = {{ "/etc/app/password" = {secret:?}, "/etc/app/unchanged" = "text" }}
                    container {{
                        config {{
                            name = "etcd"
                            image = {:?}
                            env = {{ PASSWORD = {secret:?} }}
                            network_mode = "host"
                        }}
                    }}
                    host {{
                        ssh {{
                            address = "10.77.0.11"
                            private_key = file("id")
                        }}
                    }}
                }}
            }}"#,
            image(2)
        )
    };
    for secret in ["hunter2", "hunter3"] {
        let said = tf.set(&config(secret)).apply().never_says(&sha256(secret));
        assert!(!tf.state().to_string().contains(&sha256(secret)));
        assert_eq!(read(lab.path(1, "/etc/app/password")), secret);
        if secret == "hunter3" {
            said.says(&["~ \"/etc/app/password\"", "~ \"PASSWORD\""]).never_says("~ \"/etc/app/unchanged\"");
        }
    }
}

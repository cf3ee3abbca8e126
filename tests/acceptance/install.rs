//! Both ways to install, each ending in a real `init` and `apply` outside the checkout.

use crate::lab::terraform::{Said, cluster, members};
use crate::lab::{BUILT_PROVIDER, Lab, PROJECT, provider, run, shell};
use std::process::Command;

crate::tests![
    the_zip_works_from_a_local_mirror,
    the_checksums_are_signed_if_there_is_a_key;
    slow:
    cargo_installs_from_git,
];

fn init_and_apply(lab: &Lab) {
    for program in ["terraform", "tofu"] {
        let mut tf = lab.workspace(program);
        tf.program = program;
        tf.env.retain(|(name, _)| name != "TF_CLI_CONFIG_FILE");
        tf.set(&cluster(&(members(&[1]) + "purge_data = true"))).run("init").exits(0);
        tf.apply().never_says("development overrides");
        tf.destroy();
    }
}

fn the_zip_works_from_a_local_mirror() {
    let lab = Lab::new(1);
    let mirror = lab.file("home/.terraform.d/plugins/terraform.local/flexkube/flexkube");
    run(Command::new(format!("{PROJECT}/scripts/package.sh"))
        .args([provider(), &shell("echo linux_$(dpkg --print-architecture)")])
        .arg(lab.file("dist")));
    let checked = shell(&format!(
        "cd '{}'; sha256sum -c *_SHA256SUMS; mkdir -p '{1}'; cp *.zip '{1}'",
        lab.file("dist").display(),
        mirror.display()
    ));
    assert!(checked.contains("manifest.json: OK") && checked.contains(".zip: OK"), "{checked}");
    init_and_apply(&lab);
}

fn the_checksums_are_signed_if_there_is_a_key() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    let listed = tf.shell(&format!(
        r#"export GNUPGHOME=$(mktemp -d); trap 'gpgconf --kill gpg-agent; rm -r "$GNUPGHOME"' EXIT
        gpg() {{ command gpg -q --batch --pinentry-mode loopback --passphrase "it's locked" "$@" 2>/dev/null; }}
        gpg --quick-generate-key release@lab.invalid rsa2048 sign
        mkdir dist; touch dist/terraform-provider-flexkube_2.0.0_{{linux_arm64.zip,manifest.json}}
        '{PROJECT}/scripts/checksums.sh' dist 2.0.0; ls dist | wc -l
        GPG_PRIVATE_KEY=$(gpg --armor --export-secret-keys) GPG_PASSPHRASE="it's locked" '{PROJECT}/scripts/checksums.sh' dist 2.0.0
        gpg --verify dist/*_SHA256SUMS.sig dist/*_SHA256SUMS; grep -c 'BEGIN PGP' dist/*.sig || true"#
    ));
    assert_eq!(listed, "3\n0", "registries take only a binary signature");
}

/// Builds without optimisation and from the crates at hand, to keep the suite short.
fn cargo_installs_from_git() {
    let lab = Lab::new(1);
    let clone = lab.file("clone");
    shell(&format!(
        "git init -q '{0}'; cd '{PROJECT}'; tar -c Cargo.* build.rs proto src tests benches | tar -x -C '{0}'; cd '{0}'
         git add .; git -c user.name=lab -c user.email=lab@lab.invalid commit -qm 'The working tree'",
        clone.display()
    ));
    let (built, target) = (std::path::Path::new(BUILT_PROVIDER).parent().unwrap(), lab.file("target"));
    shell(&format!(
        "mkdir -p '{1}/debug'; tar -C '{0}' -c --format=posix .fingerprint build deps | tar -x -C '{1}/debug'",
        built.display(),
        target.display()
    ));
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["install", "--locked", "--debug", "--git", &format!("file://{}", clone.display()), "--root"])
        .arg(lab.file("cargo"))
        .arg("--target-dir")
        .arg(target);
    crate::lab::outside(|| run(&mut cargo));
    Said::of(
        Command::new(lab.file("cargo/bin/terraform-provider-flexkube")).arg("install").env("HOME", lab.file("home")),
    )
    .exits(0)
    .says(&["terraform.local/flexkube/flexkube"]);
    init_and_apply(&lab);
}

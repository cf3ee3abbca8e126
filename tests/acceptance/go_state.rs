//! Fills the Go provider's state templates with fresh keys, made by OpenSSL, and starts what they describe.

use crate::lab::terraform::Terraform;
use crate::lab::{Lab, PROJECT, image, read, run, shell, write};
use serde_json::Value;
use std::process::Command;

pub fn fixture(case: &str, name: &str) -> String {
    read(format!("{PROJECT}/tests/fixtures/go/{case}/{name}"))
        .replace("lab/etcd:v3.5.16", &image(1))
        .replace("lab/etcd:v3.5.30", &image(2))
}

/// Sets the workspace up with the case's configuration, and gives it the key as `ssh_private_key`.
pub fn configure(tf: Terraform, case: &str) -> Terraform {
    std::fs::remove_file(tf.directory.join("versions.tf")).unwrap();
    tf.set(&fixture(case, "main.tf"));
    let key = read(tf.directory.join("id"));
    // That case was recorded with a key that had no final newline.
    tf.with_env("TF_VAR_ssh_private_key", if case == "containers" { key.trim() } else { &key })
}

pub fn filled(tf: &Terraform, case: &str) -> Value {
    let specs = serde_json::from_str(&fixture(case, "certificates.json")).unwrap();
    let mut state = serde_json::from_str(&fixture(case, "state.template.json")).unwrap();
    Filler { tf, specs }.fill(&mut state);
    state
}

pub fn attributes<'a>(state: &'a Value, kind: &str) -> &'a Value {
    &state["resources"].as_array().unwrap().iter().find(|resource| resource["type"] == kind).unwrap()["instances"][0]["attributes"]
}

/// Starts with the Docker CLI what a Go state describes, and writes that state with the new containers' IDs.
pub fn start_like_go(lab: &Lab, tf: &Terraform, case: &str, kind: &str) -> Value {
    let state = filled(tf, case);
    let (mut text, strings) = (state.to_string(), |list: &Value| {
        list.as_array().unwrap().iter().map(|item| item.as_str().unwrap().to_owned()).collect::<Vec<_>>()
    });
    for one in attributes(&state, kind)["state_sensitive"].as_array().unwrap() {
        let host = one["host"][0]["ssh"][0]["address"].as_str().unwrap()[9..].parse().unwrap();
        let config = &one["container"][0]["config"][0];
        let word = |value: &Value| value.as_str().unwrap().to_owned();
        one["config_files"]
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(path, content)| write(lab.path(host, path), word(content)));
        let mut options = vec![format!("--name={}", word(&config["name"])), "--restart=unless-stopped".into()];
        for mount in config["mount"].as_array().unwrap() {
            std::fs::create_dir_all(lab.path(host, &word(&mount["source"]))).unwrap();
            options.push(format!(
                "--mount=type=bind,source={},target={}",
                word(&mount["source"]),
                word(&mount["target"])
            ));
        }
        options.extend(
            config["port"].as_array().unwrap().iter().map(|port| {
                format!("--publish={}:{1}:{1}/{2}", word(&port["ip"]), port["port"], word(&port["protocol"]))
            }),
        );
        options.extend(
            config["env"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, value)| format!("--env={name}={}", word(value))),
        );
        options.extend(strings(&config["entrypoint"]).iter().map(|program| format!("--entrypoint={program}")));
        options.extend((config["network_mode"] != "").then(|| format!("--network={}", word(&config["network_mode"]))));
        options.extend(
            (config["user"] != "").then(|| format!("--user={}:{}", word(&config["user"]), word(&config["group"]))),
        );
        let id = run(Command::new("docker")
            .args(["-H", &lab.docker_host(host), "run", "-d"])
            .args(options)
            .arg(word(&config["image"]))
            .args(strings(&config["args"])));
        text = text.replace(&word(&one["container"][0]["status"][0]["id"]), &id);
    }
    write(tf.directory.join("terraform.tfstate"), &text);
    serde_json::from_str(&text).unwrap()
}

struct Filler<'a> {
    tf: &'a Terraform,
    specs: Value,
}

impl Filler<'_> {
    fn fill(&self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.fill(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.fill(field)),
            Value::String(text) => *text = text.split('\n').map(|line| self.line(line)).collect::<Vec<_>>().join("\n"),
            _ => {}
        }
    }

    fn line(&self, line: &str) -> String {
        let Some(token) = line.trim_start().strip_prefix('@').and_then(|rest| rest.strip_suffix('@')) else {
            return line.into();
        };
        let indent = &line[..line.len() - line.trim_start().len()];
        self.text(token).lines().map(|line| format!("{indent}{line}")).collect::<Vec<_>>().join("\n")
    }

    fn path(&self, token: &str) -> String {
        let path = self.tf.directory.join(token.replace(['/', ':'], "-"));
        if !path.exists() {
            write(&path, self.make(token) + "\n");
        }
        path.display().to_string()
    }

    fn text(&self, token: &str) -> String {
        read(self.path(token))
    }

    fn make(&self, token: &str) -> String {
        let (kind, name) = token.split_once(':').unwrap();
        let key = || self.path(&format!("key:{name}"));
        match kind {
            "sha256" => shell(&format!("sha256sum <{} | cut -c-64", self.path(name))),
            "key" if name == "ssh" => read(self.tf.directory.join("id")).trim().into(),
            "key" => shell("openssl genrsa -traditional 2048"),
            "pub" => shell(&format!("openssl pkey -pubout -in {}", key())).replace("PUBLIC KEY", "RSA PUBLIC KEY"),
            _ => {
                let spec = &self.specs[name];
                let list = |field: &str, prefix: &str| {
                    spec[field]
                        .as_array()
                        .unwrap()
                        .iter()
                        .map(|item| format!("{prefix}{}", camel_case(item.as_str().unwrap())))
                        .collect::<Vec<_>>()
                };
                let extensions = [
                    ("basicConstraints", vec![format!("CA:{}", spec["ca"])]),
                    ("keyUsage", list("key_usage", "")),
                    ("extendedKeyUsage", list("extended_key_usage", "")),
                    ("subjectAltName", [list("dns_names", "DNS:"), list("ip_addresses", "IP:")].concat()),
                ];
                let extensions: String = extensions
                    .iter()
                    .filter(|(_, values)| !values.is_empty())
                    .map(|(name, values)| format!(" -addext {name}={}", values.join(",")))
                    .collect();
                let issuer = spec["issuer"].as_str().unwrap();
                let signer = if issuer == name {
                    String::new()
                } else {
                    format!(
                        "-CA {} -CAkey {}",
                        self.path(&format!("cert:{issuer}")),
                        self.path(&format!("key:{issuer}"))
                    )
                };
                let subject = format!(
                    "/O={}/CN={}",
                    spec["organization"].as_str().unwrap(),
                    spec["common_name"].as_str().unwrap_or_default()
                );
                shell(&format!(
                    "openssl req -config /dev/null -x509 -new -days 365 -key {} -subj '{subject}' {signer}{extensions}",
                    key()
                ))
            }
        }
    }
}

fn camel_case(name: &str) -> String {
    name.split('_')
        .enumerate()
        .map(|(index, part)| if index == 0 { part.into() } else { part[..1].to_uppercase() + &part[1..] })
        .collect()
}

//! Fills the templates in `tests/fixtures/format-1/`, whose README lists the placeholders.
//!
//! Keys and digests come from OpenSSL and not from the provider's code, so that a change there cannot reach them.

use crate::lab::{Lab, PROJECT, ip, read, shell, write};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use std::collections::BTreeMap;

const CA_NAME: &str = "etcd-ca-d339d7546fa43b21";

pub struct Templates<'a> {
    lab: &'a Lab,
    case: &'static str,
    /// The value of each placeholder so far, since a key must be the same wherever it appears.
    values: BTreeMap<String, String>,
}

impl<'a> Templates<'a> {
    pub fn new(lab: &'a Lab, case: &'static str) -> Self {
        Self { lab, case, values: BTreeMap::new() }
    }

    /// For what only Docker or etcd can decide, such as an ID.
    pub fn set(&mut self, placeholder: &str, value: impl ToString) {
        self.values.insert(placeholder.into(), value.to_string());
    }

    pub fn json(&mut self, name: &str) -> Value {
        serde_json::from_str(&self.text(name)).unwrap()
    }

    /// JSON is filled as text, because Terraform compares `access` byte for byte and parsing would reorder its fields.
    pub fn text(&mut self, name: &str) -> String {
        let template = read(format!("{PROJECT}/tests/fixtures/format-1/{}/{name}", self.case));
        let is_json = name.ends_with(".json");
        let template = if is_json { without_whitespace(&template) } else { template };
        let mut filled = String::new();
        for (index, part) in template.split('@').enumerate() {
            if index % 2 == 0 {
                filled += part;
            } else if is_json {
                let quoted = Value::from(self.value(part)).to_string();
                filled += &quoted[1..quoted.len() - 1];
            } else {
                let indent = " ".repeat(filled.len() - filled.trim_end_matches(' ').len());
                filled += &self.value(part).trim_end().replace('\n', &format!("\n{indent}"));
            }
        }
        filled
    }

    pub fn value(&mut self, placeholder: &str) -> String {
        if !self.values.contains_key(placeholder) {
            let value = self.make(placeholder);
            self.set(placeholder, value);
        }
        self.values[placeholder].clone()
    }

    fn make(&mut self, placeholder: &str) -> String {
        match placeholder.split_once(':').unwrap_or((placeholder, "")) {
            ("now", _) => shell("date +%s"),
            ("file", name) => self.text(name),
            ("base64", name) => BASE64_STANDARD.encode(self.text(name)),
            ("host-key", host) => {
                let line = read(self.lab.home(host.parse().unwrap()).join("host_key.pub"));
                line.split(' ').take(2).collect::<Vec<_>>().join(" ")
            }
            ("key", "ssh") => read(self.lab.file("id")),
            ("key", _) => shell("openssl ecparam -name prime256v1 -genkey -noout") + "\n",
            ("cert", name) => self.certificate(name) + "\n",
            ("sha256", other) => shell(&format!("sha256sum <{} | cut -c-64", self.path(other))),
            ("fingerprint", "ca") => short_digest(&format!("openssl x509 -in {} -outform DER", self.path("cert:ca"))),
            ("not-after", "ca") => {
                let end = shell(&format!("openssl x509 -in {} -noout -enddate", self.path("cert:ca")));
                shell(&format!("date +%s -d '{}'", end.trim_start_matches("notAfter=")))
            }
            ("subject-and-key-digest", "ca") => {
                // The subject in DER is a common name of 24 characters, and the key is an uncompressed P-256 point.
                let subject = format!(r"printf '\x30\x23\x31\x21\x30\x1f\x06\x03\x55\x04\x03\x0c\x18{CA_NAME}'");
                let key = format!("openssl pkey -in {} -pubout -outform DER | tail -c 65", self.path("key:ca"));
                short_digest(&format!("{subject}; {key}"))
            }
            ("files-digest", member) => {
                let mut files = BTreeMap::new();
                for side in ["peer", "server"] {
                    for (kind, extension) in [("cert", "crt"), ("key", "key")] {
                        let content = self.value(&format!("{kind}:{member}-{side}"));
                        files.insert(format!("/etc/flexkube/etcd/{member}/{side}.{extension}"), content);
                    }
                }
                short_digest(&format!("printf %s '{}'", serde_json::to_string(&files).unwrap()))
            }
            _ => panic!("@{placeholder}@ has no value yet"),
        }
    }

    /// A file with the placeholder's value, quoted for the shell.
    fn path(&mut self, placeholder: &str) -> String {
        let path = self.lab.file("placeholders").join(placeholder.replace(':', "-"));
        write(&path, self.value(placeholder));
        format!("'{}'", path.display())
    }

    /// It has the names, usages and lifetime that release 1.0.0 gave it. With any others it would be issued anew.
    fn certificate(&mut self, name: &str) -> String {
        let key = self.path(&format!("key:{name}"));
        let request = format!("openssl req -config /dev/null -x509 -new -key {key} -addext subjectKeyIdentifier=hash");
        let usage = "-addext keyUsage=critical,digitalSignature,keyEncipherment";
        if name == "ca" {
            return shell(&format!(
                "{request} -days 3650 -subj /CN={CA_NAME} {usage},keyCertSign -addext basicConstraints=critical,CA:TRUE"
            ));
        }
        let purpose = match name.split_once('-') {
            Some((member, _)) => format!(
                "-subj /CN={member} -addext extendedKeyUsage=clientAuth,serverAuth \
                 -addext subjectAltName=DNS:localhost,IP:{},IP:127.0.0.1",
                ip(member.trim_start_matches('m').parse().unwrap())
            ),
            None => format!("-subj /CN={name} -addext extendedKeyUsage=clientAuth"),
        };
        let issuer = format!("-CA {} -CAkey {}", self.path("cert:ca"), self.path("key:ca"));
        shell(&format!("{request} -days 365 {issuer} {purpose} {usage} -addext basicConstraints=critical,CA:FALSE"))
    }
}

/// The first 20 hex digits of the SHA-256 of what the script prints.
fn short_digest(script: &str) -> String {
    shell(&format!("({script}) | sha256sum | cut -c-20"))
}

/// Undoes the layout that was added for reading.
fn without_whitespace(json: &str) -> String {
    let (mut in_string, mut escaped) = (false, false);
    let keep = |&character: &char| {
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        in_string || !character.is_whitespace()
    };
    json.chars().filter(keep).collect()
}

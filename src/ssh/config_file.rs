//! Fills an `ssh` block from an OpenSSH client configuration.

use super::Ssh;
use crate::support::{Secret, decode_text, expand_home, lock};
use anyhow::Result;
use ssh2_config::{HostParams, ParseRule, SshConfig};
use std::collections::HashMap;
use std::sync::Mutex;

/// A chain that is longer than this is taken to be a loop.
const MOST_JUMPS: usize = 8;
/// Ignoring one of these could send the credentials to another machine than `ssh` would.
const REFUSED_OPTIONS: [&str; 2] = ["ProxyCommand", "CanonicalizeHostname"];

/// Remembers its answers, because the settings are looked up before every call to a host.
#[derive(Default)]
pub(super) struct ConfigFiles(Mutex<HashMap<Ssh, Result<Ssh, String>>>);

impl ConfigFiles {
    pub fn complete(&self, ssh: Ssh) -> Result<Ssh, String> {
        let Some(path) = ssh.config_file.clone() else { return Ok(ssh) };
        let read = |ssh: &Ssh| {
            let completed = parse(&path).and_then(|config| fill(&config, ssh.clone(), 0));
            completed.map_err(|cause| format!("config_file {path} {cause}"))
        };
        lock(&self.0).entry(ssh).or_insert_with_key(read).clone()
    }
}

fn parse(path: &str) -> Result<SshConfig, String> {
    let bytes = std::fs::read(expand_home(path)).map_err(|error| format!("cannot be read: {error}"))?;
    let rules = ParseRule::ALLOW_UNKNOWN_FIELDS | ParseRule::ALLOW_UNSUPPORTED_FIELDS;
    let config = SshConfig::default().parse(&mut decode_text(&bytes).as_bytes(), rules);
    let config = config.map_err(|error| format!("is not an OpenSSH client configuration: {error}"))?;
    // The parser would count the options under a Match line as those of the Host above it.
    let has_match =
        |host: &ssh2_config::Host| host.params.ignored_fields.keys().any(|name| name.eq_ignore_ascii_case("match"));
    match config.get_hosts().iter().any(has_match) {
        true => {
            Err("has a Match section, which the provider cannot honour. Give it a file with only Host sections".into())
        }
        false => Ok(config),
    }
}

fn fill(config: &SshConfig, mut ssh: Ssh, jumps: usize) -> Result<Ssh, String> {
    let alias = ssh.host().to_owned();
    let options = config.query(&alias);
    let has_own_bastion = ssh.bastion.is_some();
    if let Some(option) = REFUSED_OPTIONS.into_iter().find(|option| is_set(&options, option) && !has_own_bastion) {
        return Err(format!(
            "sets {option} for {alias}, which the provider cannot honour. Use HostName and ProxyJump, or a bastion block"
        ));
    }
    ssh.user = ssh.user.or(options.user);
    ssh.port = ssh.port.or(options.port);
    ssh.host_name = options.host_name.map(|name| expand_tokens(&name, &[('h', &alias)])).transpose()?;
    let home = std::env::home_dir().unwrap_or_default().display().to_string();
    let (port, local_user) = (ssh.port.unwrap_or(22).to_string(), std::env::var("USER").unwrap_or_default());
    let tokens = [
        ('h', ssh.host_name()),
        ('n', &alias),
        ('p', &port),
        ('r', ssh.login_name()),
        ('d', &home),
        ('u', &local_user),
    ];
    let mut keys = vec![];
    for path in options.identity_file.iter().flatten() {
        // OpenSSH skips a file that is missing, too.
        let bytes = std::fs::read(expand_tokens(&path.to_string_lossy(), &tokens)?).ok();
        keys.extend(bytes.map(|bytes| Secret(decode_text(&bytes))));
    }
    ssh.identity_files = keys;

    let hops = options.proxy_jump.unwrap_or_default();
    let bastion = match ssh.bastion.take() {
        Some(bastion) => Some(*bastion),
        None if hops.iter().any(|hop| hop.eq_ignore_ascii_case("none")) => None,
        None => chain_of(&hops)?,
    };
    if bastion.is_some() && jumps == MOST_JUMPS {
        return Err(format!(
            "leads to {alias} through more than {MOST_JUMPS} jump hosts. Set ProxyJump none for the first"
        ));
    }
    ssh.bastion = bastion.map(|bastion| fill(config, bastion, jumps + 1)).transpose()?.map(Box::new);
    Ok(ssh)
}

/// The last hop, with each earlier one as the bastion of the next.
fn chain_of(hops: &[String]) -> Result<Option<Ssh>, String> {
    hops.iter().try_fold(None, |earlier: Option<Ssh>, hop| {
        let target = Ssh::parse_target(hop.trim().trim_start_matches("ssh://"));
        let target = target.ok_or_else(|| format!("has the ProxyJump {hop:?}, which is not [user@]host[:port]"))?;
        Ok(Some(Ssh { bastion: earlier.map(Box::new), ..target }))
    })
}

fn is_set(options: &HostParams, option: &str) -> bool {
    let is_off = |value: &String| ["none", "no"].iter().any(|off| value.eq_ignore_ascii_case(off));
    let mut all = options.unsupported_fields.iter().chain(&options.ignored_fields);
    all.any(|(name, values)| name.eq_ignore_ascii_case(option) && !values.iter().all(is_off))
}

/// Replaces `%h` and the like.
fn expand_tokens(text: &str, tokens: &[(char, &str)]) -> Result<String, String> {
    let (mut expanded, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        if character != '%' {
            expanded.push(character);
            continue;
        }
        let letter = characters.next().unwrap_or_default();
        let value = tokens.iter().chain(&[('%', "%")]).find(|(known, _)| *known == letter);
        expanded += value.ok_or_else(|| format!("has %{letter} in {text:?}, which the provider cannot expand"))?.1;
    }
    Ok(expanded)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn complete(text: &str, ssh: Ssh) -> Result<Ssh, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let config_file = Some(file.path().display().to_string());
        ConfigFiles::default().complete(Ssh { address: Some("db1".into()), config_file, ..ssh })
    }

    #[test]
    fn the_block_wins_and_then_the_first_value_in_the_file() {
        let text = "\u{feff}Host db*\r\n  HostName %h.example\r\n  Port=2222\r\n  User ops\r\nHost *\r\n  Port 1\r\n";
        let ssh = complete(text, Ssh { user: Some("admin".into()), ..Ssh::default() }).unwrap();
        assert_eq!((ssh.host_name(), ssh.port, ssh.login_name()), ("db1.example", Some(2222), "admin"));
    }

    #[test]
    fn each_jump_host_has_its_own_settings() {
        let text = "Host db1\nProxyJump outer,ops@inner:2200\nHost outer\nHostName 192.0.2.1\n";
        let inner = complete(text, Ssh::default()).unwrap().jump().unwrap();
        let outer = inner.jump().unwrap();
        assert_eq!((inner.host_name(), inner.port, inner.login_name()), ("inner", Some(2200), "ops"));
        assert_eq!((outer.host_name(), outer.port, outer.jump()), ("192.0.2.1", None, None));
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (text, words) in [
            ("Host db1\nProxyCommand nc %h %p\n", "ProxyCommand"),
            ("Host other\nPort 1\nMatch user x\nPort 2\n", "Match"),
            ("Host *\nProxyJump gate\n", "more than 8 jump hosts"),
            ("HostName %C\n", "%C"),
            ("Port many\n", "not an OpenSSH client configuration"),
        ] {
            assert!(complete(text, Ssh::default()).unwrap_err().contains(words), "{text}");
        }
        assert!(complete("Host other\nProxyCommand nc %h %p\n", Ssh::default()).is_ok());
    }
}

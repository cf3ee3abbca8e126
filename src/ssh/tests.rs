//! Who is sent the password, and who shares a connection, as seen by an SSH server on this machine.

use super::{HostKeyCheck, HostKeys, Hosts, Route, Ssh};
use crate::support::{Secret, lock};
use anyhow::Result;
use russh::keys::PrivateKey;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{self, Auth, VerifiedPublicKey};
use std::sync::{Arc, Mutex};
use std::time::Duration;

#[derive(Default)]
struct Seen {
    /// The seed of the host key for the next connection.
    host_key: u8,
    accepts_keys: bool,
    connections: usize,
    passwords: usize,
}

#[derive(Clone)]
struct Server {
    port: u16,
    seen: Arc<Mutex<Seen>>,
}

impl server::Handler for Server {
    type Error = russh::Error;

    async fn auth_password(&mut self, _: &str, _: &str) -> Result<Auth, Self::Error> {
        lock(&self.seen).passwords += 1;
        Ok(Auth::Accept)
    }

    async fn auth_publickey(&mut self, _: &str, _: VerifiedPublicKey<'_>) -> Result<Auth, Self::Error> {
        Ok(if lock(&self.seen).accepts_keys { Auth::Accept } else { Auth::reject() })
    }
}

fn key(seed: u8) -> PrivateKey {
    Ed25519Keypair::from_seed(&[seed; 32]).into()
}

fn public(seed: u8) -> String {
    key(seed).public_key().to_openssh().unwrap()
}

impl Server {
    async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), seen: Arc::default() };
        let handler = server.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                lock(&handler.seen).connections += 1;
                let keys = vec![key(lock(&handler.seen).host_key)];
                let config = server::Config { keys, auth_rejection_time: Duration::ZERO, ..server::Config::default() };
                server::run_stream(Arc::new(config), stream, handler.clone()).await.ok();
            }
        });
        server
    }

    fn ssh(&self) -> Ssh {
        Ssh {
            address: Some("127.0.0.1".into()),
            port: Some(self.port),
            private_key: Some(Secret(key(99).to_openssh(Default::default()).unwrap().to_string())),
            password: Some(Secret("password".into())),
            retry_timeout: Some("0s".into()),
            ..Ssh::default()
        }
    }

    fn known(&self, seed: u8) -> HostKeys {
        [(self.ssh().endpoint(), public(seed))].into()
    }

    fn passwords(&self) -> usize {
        lock(&self.seen).passwords
    }
}

fn recorded(ssh: Ssh, keys: HostKeys) -> Route {
    Route { recorded_keys: Some(keys), ..Route::over(ssh) }
}

fn hosts(keys: HostKeys) -> Hosts {
    Hosts::new(&Arc::default(), keys)
}

#[tokio::test]
async fn a_recorded_host_is_sent_the_password_only_if_its_key_is_checked() {
    let server = Server::start().await;
    let (none, right, wrong) = (HostKeys::new(), server.known(0), server.known(1));
    let with = |host_key, host_key_check| Ssh { host_key, host_key_check, ..server.ssh() };
    let for_another_host = Some(format!("another {}", public(0)));
    for (ssh, own, in_record, sent) in [
        (server.ssh(), &none, &none, false),
        (server.ssh(), &none, &wrong, false),
        (server.ssh(), &none, &right, true),
        (server.ssh(), &right, &wrong, true),
        (server.ssh(), &wrong, &right, false),
        (with(Some(public(0)), None), &none, &none, true),
        (with(None, Some(HostKeyCheck::Off)), &none, &none, true),
        (with(for_another_host, Some(HostKeyCheck::AcceptNew)), &none, &none, false),
    ] {
        let (before, route) = (server.passwords(), recorded(ssh, in_record.clone()));
        let outcome = hosts(own.clone()).get(&route).reach().await;
        assert_eq!(
            (outcome.is_ok(), server.passwords() - before),
            (sent, sent.into()),
            "{route:?} {own:?}: {outcome:?}"
        );
    }
}

#[tokio::test]
async fn the_provider_blocks_password_is_withheld_too_and_from_a_bastion() {
    let server = Server::start().await;
    let behind = Ssh {
        address: Some("127.0.0.1".into()),
        bastion: Some(server.ssh().without_secrets().into()),
        ..Ssh::default()
    };
    for ssh in [server.ssh().without_secrets(), behind] {
        let hosts = hosts(HostKeys::new());
        hosts.pool.set_defaults(server.ssh());
        let error = hosts.get(&recorded(ssh, HostKeys::new())).reach().await.unwrap_err();
        assert!(error.to_string().contains("known_hosts_file"), "{error}");
    }
    assert_eq!(server.passwords(), 0);
}

#[tokio::test]
async fn a_withheld_password_does_not_keep_a_configured_route_out() {
    let server = Server::start().await;
    let (from_record, configured) = (recorded(server.ssh(), HostKeys::new()), Route::over(server.ssh()));
    let in_turn = hosts(HostKeys::new());
    assert!(in_turn.get(&from_record).reach().await.is_err());
    in_turn.get(&configured).reach().await.unwrap();

    let at_once = hosts(HostKeys::new());
    at_once.get(&from_record).is_connected();
    at_once.get(&configured).reach().await.unwrap();
}

#[tokio::test]
async fn a_login_by_key_does_not_make_a_recorded_host_trusted() {
    let server = Server::start().await;
    let host = hosts(HostKeys::new()).get(&recorded(server.ssh(), HostKeys::new()));
    lock(&server.seen).accepts_keys = true;
    host.reach().await.unwrap();
    lock(&server.seen).accepts_keys = false;
    host.disconnect();
    assert!(host.reach().await.is_err());
    assert_eq!((server.passwords(), host.hosts.keys()), (0, HostKeys::new()));
}

#[tokio::test]
async fn those_who_expect_the_same_key_share_a_connection() {
    let (server, pool) = (Server::start().await, Arc::default());
    let reach = async |own, route| Hosts::new(&pool, own).get(&route).reach().await;
    reach(HostKeys::new(), Route::over(server.ssh())).await.unwrap();
    reach(server.known(0), Route::over(server.ssh())).await.unwrap();
    reach(HostKeys::new(), recorded(server.ssh(), server.known(0))).await.unwrap();
    reach(HostKeys::new(), recorded(server.ssh(), HostKeys::new())).await.unwrap();
    assert_eq!(lock(&server.seen).connections, 1);
    assert!(reach(server.known(1), Route::over(server.ssh())).await.is_err());
    assert!(reach(HostKeys::new(), recorded(server.ssh(), server.known(1))).await.is_err());
    assert_eq!(server.passwords(), 1);
}

#[tokio::test]
async fn a_key_learned_through_one_login_binds_the_others() {
    let (server, hosts) = (Server::start().await, hosts(HostKeys::new()));
    let as_user = |user: &str| hosts.get(&Route::over(Ssh { user: Some(user.into()), ..server.ssh() }));
    let (first, second) = (as_user("first"), as_user("second"));
    first.reach().await.unwrap();
    lock(&server.seen).host_key = 1;
    assert!(second.reach().await.is_err());
    assert_eq!((server.passwords(), hosts.keys()), (1, server.known(0)));
}

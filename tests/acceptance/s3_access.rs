//! S3 as it is really used: AWS's shared settings, strict buckets and bad networks.

use crate::lab::backups::restored;
use crate::lab::s3::{relay, seaweed};
use crate::lab::terraform::{Said, Terraform, cluster, members};
use crate::lab::{Lab, provider, write};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::Ordering;

crate::tests![
    a_profile_gives_the_credentials_the_endpoint_and_the_ca_bundle,
    a_mistyped_bucket_region_or_endpoint_is_named,
    a_role_and_an_sso_session_give_the_credentials,
    uploads_have_checksums_and_deletions_go_one_by_one,
    checksums_can_be_turned_off_as_for_the_aws_cli,
    a_download_that_breaks_off_goes_on_where_it_was,
    an_upload_may_take_longer_than_a_minute,
];

fn one_member(lab: &Lab) -> Terraform {
    let tf = lab.terraform();
    tf.set(&cluster(&members(&[1]))).apply_only();
    tf
}

/// Takes a snapshot with no other AWS settings than this `~/.aws/config`, and the profile `work` in it.
fn snapshot_with_profile(lab: &Lab, tf: &Terraform, config: &str) -> Said {
    write(lab.file("home/.aws/config"), config);
    let mut command = tf.cli("snapshot --to s3://backups/profile/");
    for variable in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"] {
        command.env_remove(variable);
    }
    Said::of(command.env("AWS_PROFILE", "work"))
}

fn a_profile_gives_the_credentials_the_endpoint_and_the_ca_bundle() {
    let lab = Lab::new(1);
    let (tf, _server) = (one_member(&lab), seaweed(&lab));
    write(tf.directory.join("keys.json"), r#"{"Version": 1, "AccessKeyId": "lab", "SecretAccessKey": "lab-secret"}"#);
    let profile =
        "\u{feff}[profile work]\r\n  credential_process = cat keys.json\r\n  endpoint_url = https://127.0.0.1:8334\r\n";
    snapshot_with_profile(&lab, &tf, profile).exits(1).says(&["certificate"]);
    let with_ca = |path: &str| format!("{profile}  ca_bundle = {}\r\n", lab.file(path).display());
    snapshot_with_profile(&lab, &tf, &with_ca("s3/identities.json")).exits(1).says(&["CA bundle"]);
    let saved = snapshot_with_profile(&lab, &tf, &with_ca("s3/tls.crt")).exits(0);
    tf.verify(saved.text.lines().next().unwrap()).exits(0);
}

fn a_mistyped_bucket_region_or_endpoint_is_named() {
    let lab = Lab::new(0);
    let tf = lab.terraform();
    for (location, region, endpoint, mistake) in [
        ("s3://my bucket/etcd", "eu-west-1", "http://127.0.0.1:8333", "bucket \"my bucket\""),
        ("s3://backups/etcd", "eu\nwest", "http://127.0.0.1:8333", "region \"eu\\nwest\""),
        ("s3://backups/etcd", "eu-west-1", "http://127.0.0.1:90000", "endpoint \"http://127.0.0.1:90000\""),
    ] {
        let mut verify = tf.tool(provider());
        verify.envs([("AWS_ACCESS_KEY_ID", "lab"), ("AWS_SECRET_ACCESS_KEY", "lab-secret")]);
        verify.args(["verify", location, "--s3-region", region, "--s3-endpoint", endpoint]);
        Said::of(&mut verify).exits(1).says(&[mistake]).never_says("panicked");
    }
}

/// Answers for AWS's services STS and SSO, with the S3 server's keys. Gives its URL.
fn token_service() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut reader = BufReader::new(&client);
            let head: Vec<_> =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length =
                head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
            reader.read_exact(&mut vec![0; length.unwrap_or(0)]).unwrap();
            let body = if head[0].contains("/federation/credentials") {
                r#"{"roleCredentials": {"accessKeyId": "lab", "secretAccessKey": "lab-secret", "expiration": 32503680000000}}"#
            } else {
                "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>lab</AccessKeyId><SecretAccessKey>lab-secret\
                 </SecretAccessKey><SessionToken></SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>\
                 </AssumeRoleResult></AssumeRoleResponse>"
            };
            write!(client, "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len())
                .unwrap();
        }
    });
    url
}

fn a_role_and_an_sso_session_give_the_credentials() {
    let lab = Lab::new(1);
    let (tf, _server, service) = (one_member(&lab), seaweed(&lab), token_service());
    // Every service but S3 goes to that server, so no request can leave this machine.
    let tf = tf.with_env("AWS_ENDPOINT_URL_STS", &service).with_env("AWS_ENDPOINT_URL_SSO", &service);
    let shared = format!(
        "[services local]\ns3 =\n  endpoint_url = http://127.0.0.1:8333\n\
         [profile base]\naws_access_key_id = unknown\naws_secret_access_key = unknown\n\
         [sso-session company]\nsso_start_url = {service}\nsso_region = us-east-1\n\
         [profile work]\nregion = us-east-1\nservices = local\nendpoint_url = {service}\n"
    );
    let role = "role_arn = arn:aws:iam::123456789012:role/backups\nsource_profile = base\n";
    let saved = snapshot_with_profile(&lab, &tf, &(shared.clone() + role)).exits(0);
    tf.verify(saved.text.lines().next().unwrap()).exits(0);

    let cache = lab.file(&format!("home/.aws/sso/cache/{}.json", tf.shell("printf company | sha1sum | cut -c-40")));
    write(cache, r#"{"accessToken": "token", "expiresAt": "2999-01-01T00:00:00Z"}"#);
    let sso = "sso_session = company\nsso_account_id = 123456789012\nsso_role_name = backups\n";
    let saved = snapshot_with_profile(&lab, &tf, &(shared + sso)).exits(0);
    tf.verify(saved.text.lines().next().unwrap()).exits(0);
}

/// A bucket with Object Lock refuses a part without a checksum, and Google's S3 a bulk delete.
fn uploads_have_checksums_and_deletions_go_one_by_one() {
    let lab = Lab::new(1);
    let (tf, _server, (url, network)) = (one_member(&lab), seaweed(&lab), relay());
    for _ in 0..2 {
        Said::of(&mut tf.cli(&format!("snapshot --to s3://backups/strict/ --keep 1 --s3-endpoint {url}"))).exits(0);
    }
    let requests = network.requests.lock().unwrap();
    let count =
        |start: &str, part: &str| requests.iter().filter(|text| text.starts_with(start) && text.contains(part)).count();
    assert_eq!((count("put", ""), count("put", "x-amz-checksum-sha256: ")), (2, 2));
    assert_eq!((count("delete", ".db"), count("post", "?delete")), (1, 0));
}

fn checksums_can_be_turned_off_as_for_the_aws_cli() {
    let lab = Lab::new(1);
    let (tf, _server, (url, network)) = (one_member(&lab), seaweed(&lab), relay());
    let mut snapshot = tf.cli(&format!("snapshot --to s3://backups/plain.db --s3-endpoint {url}"));
    Said::of(snapshot.env("AWS_REQUEST_CHECKSUM_CALCULATION", "WHEN_REQUIRED")).exits(0);
    let requests = network.requests.lock().unwrap();
    let uploads = requests.iter().filter(|text| text.starts_with("put"));
    assert_eq!(uploads.map(|text| text.contains("x-amz-checksum")).collect::<Vec<_>>(), [false]);
}

fn a_download_that_breaks_off_goes_on_where_it_was() {
    let lab = Lab::new(1);
    let (tf, _server, (url, network)) = (one_member(&lab), seaweed(&lab), relay());
    tf.etcdctl(1, "put state saved");
    tf.fill(12);
    Said::of(&mut tf.cli("snapshot --to s3://backups/large.db")).exits(0);
    tf.etcdctl(1, "put state changed");

    network.cut_after.store(1 << 20, Ordering::SeqCst);
    tf.set(&restored(&[1], "s3://backups/large.db", &format!("s3 {{\nendpoint = {url:?}\n}}"))).apply_only();
    assert_eq!(tf.value(1, "state"), "saved");
}

fn an_upload_may_take_longer_than_a_minute() {
    let lab = Lab::new(1);
    let (tf, _server, (url, network)) = (one_member(&lab), seaweed(&lab), relay());
    tf.fill(4);
    network.slow_part.store(65, Ordering::SeqCst);
    Said::of(&mut tf.cli(&format!("snapshot --to s3://backups/slow.db --s3-endpoint {url}"))).exits(0);
    assert_eq!(network.requests.lock().unwrap().iter().filter(|text| text.starts_with("put")).count(), 1);
    tf.verify("s3://backups/slow.db").exits(0);
}

//! Snapshots to an S3 server that stalls.

use crate::lab::Lab;
use crate::lab::terraform::{cluster, members};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

crate::tests![an_upload_that_is_interrupted_at_its_end_is_aborted];

/// The last requests of a multipart upload.
#[derive(Debug, PartialEq)]
enum Request {
    Complete,
    Abort,
}

/// Accepts a multipart upload and its parts, and never answers the request to complete it.
fn s3_that_never_completes() -> (SocketAddr, Receiver<Request>) {
    let (listener, (report, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let report = report.clone();
            std::thread::spawn(move || answer(client, &report));
        }
    });
    (address, requests)
}

fn answer(mut client: TcpStream, report: &Sender<Request>) -> std::io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    reader.read_exact(&mut vec![0; length.unwrap_or(0)])?;
    let body = match head.first().and_then(|line| line.split_once(' ')) {
        Some(("POST", target)) if target.contains("uploadId=") => {
            report.send(Request::Complete).ok();
            return std::io::copy(&mut reader, &mut std::io::sink()).map(drop);
        }
        Some(("POST", _)) => "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>",
        Some(("DELETE", _)) => {
            report.send(Request::Abort).ok();
            ""
        }
        _ => "",
    };
    write!(
        client,
        "HTTP/1.1 200 OK\r\nETag: \"1\"\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

fn an_upload_that_is_interrupted_at_its_end_is_aborted() {
    let lab = Lab::new(1);
    let tf = lab.terraform();
    let (server, requests) = s3_that_never_completes();
    let snapshot = format!(
        "resource \"flexkube_etcd_snapshot\" \"main\" {{\ncluster = flexkube_etcd_cluster.main.access\n\
         s3 {{\nbucket = \"backups\"\nendpoint = \"http://{server}\"\naccess_key = \"lab\"\nsecret_key = \"lab-secret\"\n}}\n}}"
    );
    let running = tf.set(&(cluster(&members(&[1])) + &snapshot)).start("apply -auto-approve");
    assert_eq!(requests.recv_timeout(Duration::from_secs(120)), Ok(Request::Complete));

    let interrupted = Instant::now();
    killpg(Pid::from_raw(running.child.id() as i32), Signal::SIGINT).unwrap();
    running.resume().exits(1);
    // The request would time out by itself after a minute.
    assert!(interrupted.elapsed() < Duration::from_secs(30), "it stopped after {:?}", interrupted.elapsed());
    // S3 charges for the parts of an upload until it is aborted.
    assert_eq!(requests.try_recv(), Ok(Request::Abort));
    tf.run("state list").exits(0).never_says("flexkube_etcd_snapshot.main");
}

//! An S3 server, and a relay that stands for the network in front of it.

use super::terraform::Said;
use super::{Daemon, Lab, eventually, shell, write};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// It has the bucket `backups`, on port 8333 and, with the certificate `s3/tls.crt`, on 8334.
pub fn seaweed(lab: &Lab) -> Daemon {
    let identities = r#"{"identities": [{"name": "lab", "credentials": [{"accessKey": "lab", "secretKey": "lab-secret"}], "actions": ["Admin", "Read", "Write", "List"]}]}"#;
    write(lab.file("s3/identities.json"), identities);
    shell(&format!(
        "cd '{}'; [ -e tls.crt ] || openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout tls.key -out tls.crt \
         -subj /CN=s3 -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        lab.file("s3").display()
    ));
    let mut command = Command::new("weed");
    command.current_dir(lab.file("s3")).args("server -ip=127.0.0.1 -dir=. -s3 -s3.config=identities.json -master.volumeSizeLimitMB=256 -volume.max=40 -master.raftHashicorp".split(' '));
    command.args("-s3.port.https=8334 -s3.cert.file=tls.crt -s3.key.file=tls.key".split(' '));
    // Its parts talk through sockets in /tmp that are named after their ports, so no two servers may share those.
    static NEXT_PORT: AtomicUsize = AtomicUsize::new(9400);
    for part in ["master", "volume", "filer"] {
        command.arg(format!("-{part}.port={}", NEXT_PORT.fetch_add(1, Ordering::Relaxed)));
    }
    let server = Daemon::start(&command, &lab.file("s3.log"));
    let curl = |path: &str| {
        Said::of(Command::new("curl").args("-sf --noproxy * -m 5 --aws-sigv4 aws:amz:us-east-1:s3 -u lab:lab-secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD -X PUT -d x".split(' ')).arg(format!("http://127.0.0.1:8333/{path}")))
    };
    eventually("the S3 server", || {
        curl("backups");
        curl("backups/probe").code == 0
    });
    server
}

#[derive(Default)]
pub struct Network {
    /// The start of each request, in lower case.
    pub requests: Mutex<Vec<String>>,
    /// If it is not 0, a connection is cut once it has brought so many bytes from the server.
    pub cut_after: AtomicUsize,
    /// The next upload of a part takes so many seconds.
    pub slow_part: AtomicUsize,
}

/// Gives the relay's URL.
pub fn relay() -> (String, Arc<Network>) {
    let (listener, network) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Network>::default());
    let (url, shared) = (format!("http://{}", listener.local_addr().unwrap()), network.clone());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect("127.0.0.1:8333") else { continue };
            let (from, to, network) = (client.try_clone().unwrap(), server.try_clone().unwrap(), shared.clone());
            std::thread::spawn(move || pass_requests(from, to, &network));
            let limit = Some(shared.cut_after.load(Ordering::SeqCst) as u64).filter(|limit| *limit > 0);
            std::thread::spawn(move || {
                std::io::copy(&mut (&server).take(limit.unwrap_or(u64::MAX)), &mut &client).ok();
                client.shutdown(Shutdown::Both).ok();
            });
        }
    });
    (url, network)
}

fn pass_requests(mut client: TcpStream, mut server: TcpStream, network: &Network) -> std::io::Result<()> {
    let (mut buffer, mut slow_seconds) = (vec![0; 32 << 10], 0);
    loop {
        let length = client.read(&mut buffer)?;
        if length == 0 {
            return server.shutdown(Shutdown::Both);
        }
        let start = String::from_utf8_lossy(&buffer[..length.min(2000)]).to_lowercase();
        if ["get /", "head /", "put /", "post /", "delete /"].iter().any(|method| start.starts_with(method)) {
            slow_seconds = if start.contains("partnumber=") { network.slow_part.swap(0, Ordering::SeqCst) } else { 0 };
            network.requests.lock().unwrap().push(start);
        }
        server.write_all(&buffer[..length])?;
        if slow_seconds > 0 {
            slow_seconds -= 1;
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

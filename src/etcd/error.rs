//! Turns the errors of gRPC and TLS into ones that people can read and callers can tell apart.

use super::ConnectionFailure;
use anyhow::anyhow;

/// etcd answered a call with an error, as opposed to the connection failing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct ServerError(String);

/// Keeps etcd's own message, or the cause of a failed connection, without gRPC's wrapping. A failure to authenticate
/// can be downcast to a `ConnectionFailure`.
pub fn explain(error: etcd_client::Error) -> anyhow::Error {
    let etcd_client::Error::GRpcStatus(status) = error else { return error.into() };
    if let Some(source) = std::error::Error::source(&status) {
        let cause = anyhow::Chain::new(source).last().unwrap_or(source).to_string();
        return with_tls_alert(anyhow!("the connection failed: {cause}"), &cause);
    }
    let error = anyhow::Error::new(ServerError(status.message().into()));
    match status.message() {
        "etcdserver: permission denied" | "etcdserver: user name is empty" => {
            error.context(ConnectionFailure::PermissionDenied)
        }
        message => with_tls_alert(error, message),
    }
}

pub(super) fn explain_tls(error: std::io::Error) -> anyhow::Error {
    with_tls_alert(anyhow!("the TLS handshake failed: {error}"), &error.to_string())
}

/// Adds a `ConnectionFailure` if `cause` is rustls's message for a TLS alert. HTTP/2 passes an alert on only as text.
fn with_tls_alert(error: anyhow::Error, cause: &str) -> anyhow::Error {
    let Some((_, alert)) = cause.split_once("received fatal alert: ") else { return error };
    if alert.starts_with("InternalError") {
        error.context(ConnectionFailure::CannotLoadCertificate)
    } else if alert.contains("Certificate") || alert.contains("CA") {
        error.context(ConnectionFailure::CertificateRejected)
    } else {
        error
    }
}

/// Whether etcd itself answered with a message that has these words. Its errors differ only in their text.
pub(super) fn says(error: &anyhow::Error, words: &str) -> bool {
    error.downcast_ref::<ServerError>().is_some_and(|ServerError(message)| message.contains(words))
}

#[cfg(test)]
mod tests {
    use super::*;
    use tonic::Status;

    #[test]
    fn a_failed_ssh_login_is_not_taken_for_an_answer_from_etcd() {
        let explained = |status| explain(etcd_client::Error::GRpcStatus(status));
        let from_etcd = Status::invalid_argument("etcdserver: authentication failed, invalid user ID or password");
        assert!(says(&explained(from_etcd).context("cannot check the password"), "authentication failed"));
        let from_ssh = Status::from_error("SSH authentication failed for root@10.0.0.2:22".into());
        assert!(!says(&explained(from_ssh), "authentication failed"));
    }
}

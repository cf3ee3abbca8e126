//! The errors that the Docker daemon itself returns.

/// The daemon answered a request with an error. Its API has no error codes, so only the message tells the causes apart.
#[derive(Debug, thiserror::Error)]
#[error("{engine} on {host} says: {message}")]
pub(super) struct DaemonError {
    pub engine: crate::runtime::RuntimeKind,
    pub host: String,
    pub message: String,
}

impl DaemonError {
    /// The daemon's own message. None for any other error, such as a lost connection.
    pub fn message_of(error: &anyhow::Error) -> Option<&str> {
        error.downcast_ref::<Self>().map(|error| error.message.as_str())
    }
}

/// Whether Docker refused to create a container because the source of a mount is absent.
pub(super) fn is_missing_source(error: &anyhow::Error) -> bool {
    DaemonError::message_of(error)
        .is_some_and(|message| message.contains("source path does not exist") || message.contains("not a directory"))
}

/// Whether Docker refused to create a container because its image is absent, or has an invalid name.
pub(super) fn is_missing_image(error: &anyhow::Error) -> bool {
    let message = DaemonError::message_of(error).unwrap_or_default().to_lowercase();
    message.contains("no such image") || message.contains("reference format")
}

//! Where a cluster is in its life.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredPhase", into = "StoredPhase")]
pub enum Phase {
    /// The create has not finished. The members start empty, with this `--initial-cluster-token`.
    Bootstrapping {
        token: String,
    },
    /// The create has not finished. The members start on data that exists: an earlier cluster's, or a snapshot's.
    StartingOnData,
    #[default]
    Live,
    Destroyed,
}

impl Phase {
    pub fn is_creating(&self) -> bool {
        matches!(self, Self::Bootstrapping { .. } | Self::StartingOnData)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StoredPhase {
    #[serde(rename = "founding")]
    Creating {
        token: Option<String>,
    },
    Live,
    Destroyed,
}

impl From<StoredPhase> for Phase {
    fn from(stored: StoredPhase) -> Self {
        match stored {
            StoredPhase::Creating { token: Some(token) } => Self::Bootstrapping { token },
            StoredPhase::Creating { token: None } => Self::StartingOnData,
            StoredPhase::Live => Self::Live,
            StoredPhase::Destroyed => Self::Destroyed,
        }
    }
}

impl From<Phase> for StoredPhase {
    fn from(phase: Phase) -> Self {
        match phase {
            Phase::Bootstrapping { token } => Self::Creating { token: Some(token) },
            Phase::StartingOnData => Self::Creating { token: None },
            Phase::Live => Self::Live,
            Phase::Destroyed => Self::Destroyed,
        }
    }
}

//! An etcd cluster: what is wanted (`config`), what is stored on its hosts (`record`), what is found (`observer`), the
//! next step (`planner`), and carrying it out (`reconciler`).

mod actor;
pub mod config;
pub mod observer;
pub mod planner;
pub mod private_state;
pub mod reconciler;
pub mod record;
pub mod rule;

pub use actor::Actor;

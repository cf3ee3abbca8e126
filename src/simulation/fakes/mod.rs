//! `Env`, `Runtime`, `HostFiles` and `EtcdApi`, over the model in `world`. `contract` holds them to the real ones.

mod call;
mod env;
mod etcd_api;
mod host_files;
mod runtime;

pub use call::Effect;
pub use env::FakeEnv;

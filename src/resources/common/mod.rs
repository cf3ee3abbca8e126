//! The blocks, outputs and operations that several resource types share.

pub mod access;
pub mod account;
pub mod certainty;
pub mod client_certificates;
pub mod config_errors;
pub mod container_model;
pub mod container_state;
pub mod context;
pub mod key_storage;
pub mod member_config;
pub mod member_model;
pub mod member_status;
pub mod mount;
pub mod ordering;
pub mod reporting;
pub mod runtime;
pub mod s3;
pub mod ssh;

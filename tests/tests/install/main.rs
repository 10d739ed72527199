//! Installing, upgrading and removing overlay, mostly under real kubelets.
//!
//! `cargo xtask test --test install` builds the images that these tests start from.

mod artifacts;
mod cluster;
mod desk;
mod discovery;
mod footprint;
mod kernel_path;
mod lifecycle;
mod manifests;
mod manual;
mod migration;
mod operator;
mod policy;
mod publishing;
mod releases;
mod rollout;
mod traffic;

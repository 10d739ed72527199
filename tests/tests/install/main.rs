//! Installing, upgrading and removing overlay, mostly under real kubelets.
//!
//! `cargo xtask test --test install` builds the images that these tests start from.

mod artifacts;
mod cluster;
mod discovery;
mod footprint;
mod kernel_path;
mod lifecycle;
mod manifests;
mod migration;
mod policy;
mod releases;
mod rollout;
mod traffic;

//! Makes the host hold a plan. Each step compares with what the kernel really has, and adds before
//! it deletes. Nothing is undone on exit.

pub mod changes;
pub mod cni_files;
pub mod fast_path;
pub mod firewall;
pub mod forward_rules;
pub mod map_rows;
pub mod pod;
pub mod pod_repair;
pub mod pods;
pub mod ruleset;
pub mod stack_flows;
pub mod sysctl;
pub mod tunnel;
pub mod uninstall;

//! Where nodes' subnets come from: podCIDRs, the agents' own claims, and Calico's blocks. Also the
//! move from flannel and back, and the peers of other networks.

mod admission;
mod allocate;
mod calico;
mod calico_ipam;
mod cluster;
mod conflicts;
mod flanneld;
#[path = "../install/footprint.rs"]
mod footprint;
mod foreign_pods;
mod host_gw;
mod kernel_peer;
mod leaving;
mod leftovers;
mod migration;
mod migration_settings;
mod mismatches;
mod moves;
mod no_pod_cidr;
mod node_list;
mod observe;
mod race;
mod saved_files;
mod survey;
mod viewer;
mod workstation;

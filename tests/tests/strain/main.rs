//! The agent under strain: hung children, held locks, broken disks and hostile amounts of input.

mod api_faults;
mod bpf_calls;
mod cni_versions;
mod escapes;
mod fast_path_recovery;
mod faults;
mod held_locks;
mod http_port;
mod hung_tools;
mod input_limits;
mod ipsec_under_faults;
mod one_node;
mod other_marks;
mod other_policies;
mod policy_under_faults;
mod readiness;
mod state_dir;

//! `overlay_agent::apply`.

pub mod changes {
    pub use crate::resource::changes::Changes;
}

pub mod claims {
    pub use crate::tasks::claims::run;
}

pub mod cni_files {
    pub use crate::resource::cni_files::{install_plugins, write_configuration};
}

pub mod fast_path {
    pub use crate::resource::fast_path::{
        FastPath, Hooks, InUse, Wanted, missing_pins, remove, tc_hooks,
    };
}

pub mod firewall {
    pub use crate::resource::firewall::{Firewall, remove};
}

pub mod flow_sweep {
    pub use crate::resource::stack_flows::{EXCLUSION, recorded_flows, sweep};
    pub use crate::tasks::sweep::run;
}

pub mod forward_rules {
    pub use crate::resource::forward_rules::{Command, DROPS_FORWARDING, apply, drift, remove};
}

pub mod map_rows {
    pub use crate::resource::map_rows::{fill_peers, fill_pods, read_peers, wanted_pods};
}

pub mod node_status {
    pub use crate::tasks::node_status::publish;
}

pub mod pod {
    pub use crate::resource::pod::{
        Assigned, Sandbox, Veth, add_to_map, answer_on_bridge, hook_up, hooks, is_routed_from_host,
        map_entry, remove, route_from_host,
    };
}

pub mod pod_repair {
    pub use crate::resource::pod_repair::apply;
}

pub mod pods {
    pub use crate::resource::pods::{RunningPod, RunningPods, devices, settle};
}

pub mod sysctl {
    pub use crate::resource::sysctl::{
        BRIDGE_SETTINGS, Drift, apply, drift, set, set_up_pod_device,
    };
}

pub mod tunnel {
    pub use crate::resource::tunnel::{
        Indexes, apply_tables, ensure_devices, exit_by, read_tables, reject_unused_addresses,
    };
}

pub mod uninstall {
    pub use crate::resource::uninstall::run;
}

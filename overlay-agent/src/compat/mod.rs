//! The library's released paths, for items that live elsewhere now or that newer code replaces.
//! Only other people's programs use these. `cargo xtask compat` checks that none is missing.

pub mod apply;
mod ipam;
pub mod reconcile;

pub mod agent {
    pub use crate::kernel::runtime::block_on;
    pub use crate::source::origin::NodeSource;
    pub use crate::state::lock::is_running;
}

pub mod compile {
    pub mod diff {
        use std::collections::BTreeMap;

        pub use crate::model::diff::Diff;

        /// Brings a whole table up to date, when `old` rows of it have become `new`.
        pub fn patch<K: Ord, V>(
            table: &mut BTreeMap<K, V>,
            old: &BTreeMap<K, V>,
            new: BTreeMap<K, V>,
        ) {
            for key in old.keys() {
                table.remove(key);
            }
            table.extend(new);
        }
    }

    pub mod ruleset {
        pub use crate::resource::ruleset::{Element, Ruleset, TABLE};
    }

    pub mod tables {
        pub use crate::model::tables::{
            Exit, MANY_PEERS, MapTables, PeerRoute, TunnelTables, settings,
        };
    }
}

pub mod files {
    pub use crate::kernel::files::{Durability, has_content, list, remove, replace};
    pub use crate::state::Stored;
}

pub mod http {
    use tokio::net::TcpListener;
    use tokio::sync::watch;

    use crate::metrics::Metrics;
    use crate::model::status::Status;

    /// Serves `/healthz`, `/readyz` and `/metrics`. With no loop to watch, `/healthz` always passes.
    pub async fn serve(listener: TcpListener, status: watch::Receiver<Status>, metrics: Metrics) {
        crate::tasks::http::serve(listener, status, metrics, None).await
    }
}

/// cargo-semver-checks does not look at futures, and programs may spawn these.
#[cfg(test)]
#[expect(dead_code, reason = "compiling it is the check")]
mod futures_stay_send {
    fn any<T>() -> T {
        unreachable!()
    }

    fn spawn(_: impl Future + Send) {}

    fn spawn_each() {
        use super::apply::{claims, node_status, pod_repair, pods, tunnel, uninstall};
        spawn(crate::agent::run(any(), any(), any()));
        spawn(crate::reconcile::run(any(), any(), any(), any(), any()));
        spawn(crate::http::serve(any(), any(), any()));
        spawn(claims::run(any(), any(), any()));
        spawn(node_status::publish(any(), any(), any(), any()));
        spawn(pod_repair::apply(any(), any(), any(), any(), any()));
        spawn(pods::settle(any(), any(), any(), any()));
        spawn(tunnel::ensure_devices(any(), any(), any()));
        spawn(tunnel::apply_tables(any(), any(), any(), any()));
        spawn(tunnel::reject_unused_addresses(any(), any()));
        spawn(uninstall::run(any()));
    }
}

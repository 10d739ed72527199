//! The agent, the plugin and the datapath together, on a real API server or a nodes file.

mod api;
mod ctl;
mod flags;
mod guards;
mod membership;
mod nodes_file;
mod paths;
mod restarts;
mod xdp;

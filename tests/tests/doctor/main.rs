//! What an operator sees: the doctor, the probes, `overlayctl`'s views, metrics and logs.

mod bpftool;
mod cluster_faults;
mod desk;
mod host_faults;
mod logs;
mod monitoring;
mod probes;
mod report;
mod site;
mod taps;
mod views;

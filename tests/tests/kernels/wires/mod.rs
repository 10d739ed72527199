//! WireGuard and IPIP, which a build machine's kernel may lack. A real API server would be too slow
//! here, so the agents talk through the mock.

mod bench;
mod calico;
mod carrying;
mod faults;
mod flannel;
mod lab;
mod leaks;
mod switch;
mod underlay;

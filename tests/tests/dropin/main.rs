//! What worked on a node under flannel: pods that rearrange their network, hardened hosts, and other
//! versions of the host's tools.

mod firewalls;
mod multicast;
mod pods;
mod site;
mod sysctls;
mod tools;

//! The CNI plugin, called as a container runtime calls it.

mod chaining;
mod check;
mod crashes;
mod errors;
mod families;
mod lifecycle;
mod removal;
mod shared_list;
mod site;

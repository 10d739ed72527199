//! Translates a pod's TCP and UDP to a Service, beside kube-proxy. A flow has one owner for life.
//!
//! The agent copies lasting flows into conntrack. The kernel path gets a copied flow's packets as
//! the pod sent them, and any other flow's translated and untracked.
//!
//! A chain of calls may use 512 bytes of stack in all. So the rare steps are small functions that
//! are never inlined, and that run one after the other.

mod flows;
pub mod irregular;
mod open;
pub mod replies;
pub mod requests;
mod rewrite;
pub mod upkeep;

pub use self::flows::port_is_used;
pub use self::open::open;

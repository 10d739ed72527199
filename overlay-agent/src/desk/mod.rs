//! What `overlayctl` and `kubectl-overlay` share: the views that need the API server and no node.
//! It is no stable interface, but for what `ctl` exports.

pub mod explain;
pub mod moves;
pub mod plan;
pub mod render;
pub mod subnets;
pub mod survey;
pub mod trial;

pub use crate::model::mailbox;
pub use crate::model::services::Protocol;
pub use crate::model::text::message;
pub use crate::source::kubeconfig::as_kubectl;

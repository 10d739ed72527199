//! What `overlayctl` and `kubectl-overlay` share: the views that need the API server and no node.
//! It is no stable interface, but for what `ctl` exports.

#[doc(hidden)]
pub mod explain;
#[doc(hidden)]
pub mod moves;
#[doc(hidden)]
pub mod plan;
pub mod render;
#[doc(hidden)]
pub mod subnets;
pub mod survey;
#[doc(hidden)]
pub mod trial;

#[doc(hidden)]
pub use crate::model::mailbox;
#[doc(hidden)]
pub use crate::model::services::Protocol;
#[doc(hidden)]
pub use crate::model::text::message;
#[doc(hidden)]
pub use crate::source::kubeconfig::as_kubectl;

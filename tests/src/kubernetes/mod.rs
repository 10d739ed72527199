//! Real Kubernetes: etcd, the API server, the controller manager and kube-proxy.

mod control_plane;
mod objects;
mod proxy;

pub use control_plane::{ControlPlane, SERVICE_NETWORK};
pub use objects::Service;
pub use proxy::{KubeProxy, ProxyMode};

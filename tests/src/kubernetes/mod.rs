//! Real Kubernetes: etcd, the API server, the controller manager and kube-proxy. And a mock API.

mod api;
mod control_plane;
mod manifest;
mod mock;
mod objects;
mod proxy;

pub use api::Api;
pub use control_plane::{ControlPlane, SERVICE_NETWORK};
pub use mock::{Answer, MockApi};
pub use objects::{Service, service_objects};
pub use proxy::{KubeProxy, ProxyMode};

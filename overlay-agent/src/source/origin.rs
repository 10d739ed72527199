//! Where the Nodes come from.

use std::path::PathBuf;

use super::api::Access;

pub enum NodeSource {
    Api(Access),
    File(PathBuf),
}

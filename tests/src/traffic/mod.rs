//! Traffic between the lab's hosts, and ways to watch it. All of it is bounded in size and time.

mod capture;
mod connection;
mod echo;
mod mesh;
mod stream;

pub use capture::{Capture, CapturedPackets};
pub use connection::{Connection, Protocol, seen_as, transfer};
pub use echo::EchoServer;
pub use mesh::{assert_mesh, assert_reaches, assert_talk, ping};
pub use stream::{NumberedStream, StreamReport};

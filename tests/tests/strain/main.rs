//! The agent under strain: hung children, held locks, broken disks and hostile amounts of input.

mod api_faults;
mod http_port;

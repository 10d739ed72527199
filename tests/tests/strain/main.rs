//! The agent under strain: hung children, held locks, broken disks and hostile amounts of input.

mod api_faults;
mod escapes;
mod http_port;
mod input_limits;

//! The agent under strain: hung children, held locks, broken disks and hostile amounts of input.

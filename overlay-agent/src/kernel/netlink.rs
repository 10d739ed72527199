//! The rtnetlink connection. [`super::links`] and [`super::routes`] add its requests.

use std::fs::File;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use rtnetlink::Handle;
use rtnetlink::sys::AsyncSocket;

#[derive(Clone)]
pub struct Netlink {
    pub(super) handle: Handle,
}

impl Netlink {
    /// A connection to the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let (mut connection, handle, _) =
            rtnetlink::new_connection().context("cannot open a netlink socket")?;
        // Makes the kernel filter dumps, so that a host with a full BGP table stays cheap to read.
        let socket = connection.socket_mut().socket_mut();
        socket.set_netlink_get_strict_chk(true)?;
        tokio::spawn(connection);
        Ok(Self { handle })
    }

    /// A connection to another namespace. Only a thread that then ends ever enters it.
    pub fn open_in(namespace: &File) -> Result<Self> {
        let runtime = tokio::runtime::Handle::current();
        let open = || {
            let _context = runtime.enter();
            setns(namespace, CloneFlags::CLONE_NEWNET).context("it is no network namespace")?;
            Self::open()
        };
        std::thread::scope(|scope| scope.spawn(open).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

pub fn errno(error: &rtnetlink::Error) -> Option<i32> {
    match error {
        rtnetlink::Error::NetlinkError(message) => Some(-message.raw_code()),
        _ => None,
    }
}

/// Deleting what is already gone succeeds.
pub(super) fn unless_gone(result: Result<(), rtnetlink::Error>) -> Result<(), rtnetlink::Error> {
    const GONE: [i32; 4] = [libc::ENOENT, libc::ENODEV, libc::ESRCH, libc::EADDRNOTAVAIL];
    result.or_else(|error| match errno(&error) {
        Some(code) if GONE.contains(&code) => Ok(()),
        _ => Err(error),
    })
}

//! Attaches pinned programs so that they outlive the process: through pinned links, or where the
//! kernel has no tcx, as classic filters.

use std::ffi::CString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use aya::programs::links::{FdLink, LinkOrder, PinnedLink};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{SchedClassifier, TcAttachType, Xdp, XdpMode};
use aya_obj::programs::XdpAttachType;

pub use super::strays::detach_unpinned;
use super::{bpf, clsact};
use crate::kernel::files;
use crate::model::paths::PinDir;

/// A program, and with it the hook that it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Ingress of a pod's veth.
    Pod,
    /// Ingress of the NIC, and of the WireGuard and IPIP devices.
    Wire,
    /// Egress of a pod's veth and of the VXLAN device.
    Stack,
    /// Egress of the NIC, with direct routing, and of the WireGuard and IPIP devices.
    Direct,
    Xdp,
}

impl Role {
    pub const TC: [Self; 4] = [Self::Pod, Self::Wire, Self::Stack, Self::Direct];

    /// Whether it records flows as they leave the host stack.
    pub fn is_exit(self) -> bool {
        matches!(self, Self::Stack | Self::Direct)
    }

    /// XDP goes before the TC program that delivers what it strips, and the programs that record
    /// flows go after those that rely on the records.
    pub(crate) fn removal_order(self) -> impl Ord {
        (self != Self::Xdp, self.is_exit())
    }

    pub(super) fn direction(self) -> TcAttachType {
        match self.is_exit() {
            true => TcAttachType::Egress,
            false => TcAttachType::Ingress,
        }
    }

    /// The programs that take these roles on a device without Ethernet headers.
    pub(crate) const ON_IP_DEVICES: [(Self, &str); 2] = [
        (Self::Wire, "overlay_ip_in"),
        (Self::Direct, "overlay_ip_out"),
    ];

    pub fn program(self) -> &'static str {
        match self {
            Self::Pod => "overlay_pod",
            Self::Wire => "overlay_wire",
            Self::Stack => "overlay_stack",
            Self::Direct => "overlay_direct",
            Self::Xdp => "overlay_xdp",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hook {
    pub ifindex: u32,
    pub role: Role,
}

impl Hook {
    /// A pod's two hooks. The one that records flows goes on first.
    pub fn of_pod(ifindex: u32) -> [Self; 2] {
        [Role::Stack, Role::Pod].map(|role| Self { ifindex, role })
    }

    /// The hooks that have a pinned link.
    pub fn pinned(pins: &PinDir) -> Result<Vec<Self>> {
        let parse = |(name, _): (String, PathBuf)| {
            let (ifindex, program) = name.split_once('-')?;
            let mut roles = Role::TC.into_iter().chain([Role::Xdp]);
            Some(Self {
                ifindex: ifindex.parse().ok()?,
                role: roles.find(|role| role.program() == program)?,
            })
        };
        Ok(files::list(&pins.links())?
            .into_iter()
            .filter_map(parse)
            .collect())
    }

    /// Those that are classic filters, which leave a qdisc behind.
    pub fn classic(pins: &PinDir) -> Vec<Self> {
        let pinned = Self::pinned(pins).unwrap_or_default().into_iter();
        pinned.filter(|hook| hook.is_classic(pins)).collect()
    }

    pub fn is_pinned(self, pins: &PinDir) -> bool {
        self.pin(pins).exists()
    }

    /// Whether its link is there and still on the device. Netlink tells of a classic filter's end.
    pub fn is_attached(self, pins: &PinDir) -> bool {
        self.is_classic(pins) || link_ifindex(&self.pin(pins)) == Some(self.ifindex)
    }

    /// Whether its link is on another device than its pin names, or on none.
    pub fn has_strayed(self, pins: &PinDir) -> bool {
        link_ifindex(&self.pin(pins)).is_some_and(|ifindex| ifindex != self.ifindex)
    }

    /// A classic filter cannot be pinned, so a directory stands for it among the links.
    pub fn is_classic(self, pins: &PinDir) -> bool {
        self.pin(pins).is_dir()
    }

    /// A link ends with its pin. Once XDP's has, nothing that it stripped still needs TC.
    pub fn detach(self, pins: &PinDir) -> Result<()> {
        if self.is_classic(pins) {
            clsact::detach(self.ifindex, self.role.direction());
        }
        // The kernel ends an unpinned link some time later, and the wait must follow that end.
        if self.role == Role::Xdp
            && let Some(link) = open_link(&self.pin(pins))
        {
            end_link(self.role, &link);
        }
        files::remove(&self.pin(pins))
    }

    /// Puts the pinned program on this hook of the device called `name`. An existing link has its
    /// program swapped in one step. True if the hook had none of ours.
    pub fn attach(self, name: &str, pins: &PinDir) -> Result<bool> {
        self.attach_program(self.role.program(), name, pins)
    }

    /// The link's pin is named after the role, so that an earlier release finds and removes it.
    pub(crate) fn attach_program(self, program: &str, name: &str, pins: &PinDir) -> Result<bool> {
        let attach = || {
            let mut program = Program::open(self.role, &pins.tables().join(program))?;
            if let (Program::Tc(program), false) = (&mut program, has_tcx()) {
                fs::create_dir_all(self.pin(pins))?;
                return clsact::attach(program, name, self.role.direction());
            }
            // The swap fails if the link's device is gone or someone detached it.
            if let Ok(link) = PinnedLink::from_pin(self.pin(pins))
                && program.replace(link.into()).is_ok()
            {
                return Ok(false);
            }
            self.detach(pins)?;
            fs::create_dir_all(pins.links())?;
            program.link(self, name)?.pin(self.pin(pins))?;
            anyhow::Ok(true)
        };
        attach().with_context(|| format!("cannot attach {program} to {name}"))
    }

    pub fn pin(self, pins: &PinDir) -> PathBuf {
        pins.links()
            .join(format!("{}-{}", self.ifindex, self.role.program()))
    }
}

/// At once, whoever else holds it.
pub(super) fn end_link(role: Role, link: &OwnedFd) {
    bpf::detach_link(link);
    if role == Role::Xdp {
        drain_xdp();
    }
}

/// Call when XDP strips no more. GRO or another CPU's queue may still hold frames that it has
/// stripped, and those are lost if TC goes or ceases to know their signature.
pub(crate) fn drain_xdp() {
    thread::sleep(Duration::from_millis(200));
}

fn open_link(pin: &Path) -> Option<OwnedFd> {
    let path = CString::new(pin.as_os_str().as_bytes()).ok()?;
    bpf::open(bpf::OBJ_GET, path.as_ptr() as u64)
}

/// The device of a pinned tcx or XDP link; zero once it is detached. aya does not expose it.
fn link_ifindex(pin: &Path) -> Option<u32> {
    let link = open_link(pin)?;
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", link.as_raw_fd())).ok()?;
    info.lines()
        .find_map(|line| line.strip_prefix("ifindex:")?.trim().parse().ok())
}

/// Asks the kernel, since distributions carry tcx back to older versions.
pub fn has_tcx() -> bool {
    /// The start of `bpf_attr` for `BPF_PROG_QUERY`. The zeros ask only for a count.
    #[repr(C, align(8))]
    struct Query {
        ifindex: u32,
        attach_type: u32,
        rest: [u32; 14],
    }
    const BPF_PROG_QUERY: libc::c_long = 16;
    const BPF_TCX_INGRESS: u32 = 46;
    static HAS_TCX: LazyLock<bool> = LazyLock::new(|| {
        let mut query = Query {
            ifindex: 1,
            attach_type: BPF_TCX_INGRESS,
            rest: [0; 14],
        };
        // SAFETY: the kernel writes only inside the structure, whose size it is given.
        unsafe {
            libc::syscall(
                libc::SYS_bpf,
                BPF_PROG_QUERY,
                &raw mut query,
                size_of::<Query>(),
            ) == 0
        }
    });
    *HAS_TCX
}

enum Program {
    Tc(SchedClassifier),
    Xdp(Xdp),
}

impl Program {
    fn open(role: Role, path: &Path) -> Result<Self> {
        Ok(match role {
            Role::Xdp => Self::Xdp(Xdp::from_pin(path, XdpAttachType::Interface)?),
            _ => Self::Tc(SchedClassifier::from_pin(path)?),
        })
    }

    fn replace(&mut self, link: FdLink) -> Result<()> {
        match self {
            Self::Tc(program) => _ = program.attach_to_link(link.try_into()?)?,
            Self::Xdp(program) => _ = program.attach_to_link(link.try_into()?)?,
        }
        Ok(())
    }

    fn link(&mut self, hook: Hook, name: &str) -> Result<FdLink> {
        match self {
            Self::Tc(program) => {
                // Other programs see a packet before we redirect it, but none can hide a flow
                // from the recorder.
                let order = match hook.role.is_exit() {
                    true => LinkOrder::first(),
                    false => LinkOrder::last(),
                };
                let options = TcAttachOptions::TcxOrder(order);
                let id = program.attach_with_options(name, hook.role.direction(), options)?;
                Ok(program.take_link(id)?.try_into()?)
            }
            Self::Xdp(program) => {
                let id = program.attach_to_if_index(hook.ifindex, XdpMode::Driver)?;
                Ok(program.take_link(id)?.try_into()?)
            }
        }
    }
}

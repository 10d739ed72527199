//! Attaches pinned programs through pinned links, which outlive the process that made them.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use aya::programs::links::{FdLink, LinkOrder, PinnedLink};
use aya::programs::tc::TcAttachOptions;
use aya::programs::{SchedClassifier, TcAttachType, Xdp, XdpMode};
use aya_obj::programs::XdpAttachType;

use crate::files;
use crate::model::paths::PinDir;

/// A program, and with it the hook that it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Ingress of a pod's veth.
    Pod,
    /// Ingress of the NIC.
    Wire,
    /// Egress of a pod's veth and of the VXLAN device.
    Stack,
    Xdp,
}

impl Role {
    pub const TC: [Self; 3] = [Self::Pod, Self::Wire, Self::Stack];

    pub fn program(self) -> &'static str {
        match self {
            Self::Pod => "overlay_pod",
            Self::Wire => "overlay_wire",
            Self::Stack => "overlay_stack",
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

    pub fn is_pinned(self, pins: &PinDir) -> bool {
        self.pin(pins).exists()
    }

    /// The link ends with its pin.
    pub fn detach(self, pins: &PinDir) -> Result<()> {
        files::remove(&self.pin(pins))
    }

    /// Puts the pinned program on this hook of the device called `name`. An existing link has its
    /// program swapped in one step. True if the hook had none of ours.
    pub fn attach(self, name: &str, pins: &PinDir) -> Result<bool> {
        let attach = || {
            let mut program = Program::open(self.role, pins)?;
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
        attach().with_context(|| format!("cannot attach {} to {name}", self.role.program()))
    }

    fn pin(self, pins: &PinDir) -> PathBuf {
        pins.links()
            .join(format!("{}-{}", self.ifindex, self.role.program()))
    }
}

enum Program {
    Tc(SchedClassifier),
    Xdp(Xdp),
}

impl Program {
    fn open(role: Role, pins: &PinDir) -> Result<Self> {
        let path = pins.tables().join(role.program());
        Ok(match role {
            Role::Xdp => Self::Xdp(Xdp::from_pin(path, XdpAttachType::Interface)?),
            _ => Self::Tc(SchedClassifier::from_pin(path)?),
        })
    }

    fn replace(&mut self, link: FdLink) -> Result<()> {
        match self {
            Self::Tc(program) => drop(program.attach_to_link(link.try_into()?)?),
            Self::Xdp(program) => drop(program.attach_to_link(link.try_into()?)?),
        }
        Ok(())
    }

    fn link(&mut self, hook: Hook, name: &str) -> Result<FdLink> {
        match self {
            Self::Tc(program) => {
                // Other programs see a packet before we redirect it, but none can hide a flow
                // from the recorder.
                let (direction, order) = match hook.role {
                    Role::Stack => (TcAttachType::Egress, LinkOrder::first()),
                    _ => (TcAttachType::Ingress, LinkOrder::last()),
                };
                let options = TcAttachOptions::TcxOrder(order);
                let id = program.attach_with_options(name, direction, options)?;
                Ok(program.take_link(id)?.try_into()?)
            }
            Self::Xdp(program) => {
                let id = program.attach_to_if_index(hook.ifindex, XdpMode::Driver)?;
                Ok(program.take_link(id)?.try_into()?)
            }
        }
    }
}

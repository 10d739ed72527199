//! One call from the runtime, and the host state that every verb needs.

use std::env;
use std::path::Path;

use anyhow::{Result, bail};
use rscni_plugin::error::Error;
use rscni_plugin::types::Args;
use serde_json::Value;

use crate::ipam::delegate::Call;
use crate::ipam::store::Store;
use crate::kernel::netlink::Netlink;
use crate::kernel::system::boot_id;
use crate::model::bandwidth::{ALL_LIMITED, has_rate};
use crate::model::lease::{Attachment, Delegate, Lease, PodSetup};
use crate::model::limits;
use crate::model::paths::{DEFAULT_PIN_DIR, DEFAULT_STATE_DIR, PinDir, StateDir};
use crate::resource::pod::Sandbox;
use crate::state::Stored;

pub struct Request {
    pub args: Args,
    pub host: Netlink,
    pub store: Store,
    pub state: StateDir,
}

impl Request {
    pub fn new(args: Args) -> Result<Self> {
        let state = StateDir(match args.config().custom.get("stateDir") {
            None => DEFAULT_STATE_DIR.into(),
            Some(Value::String(path)) if path.starts_with('/') => path.into(),
            Some(other) => bail!(Error::InvalidNetworkConfig(format!(
                "stateDir is {other}; give an absolute path, or leave it out"
            ))),
        });
        Ok(Self {
            host: Netlink::open()?,
            store: Store::new(&state),
            state,
            args,
        })
    }

    /// The agent's instructions, or why pods cannot be served yet.
    pub fn setup(&self) -> Result<PodSetup, String> {
        let loaded = PodSetup::load(&self.state.pod_setup()).map_err(|e| format!("{e:#}"))?;
        let boot_id = boot_id().map_err(|error| format!("{error:#}"))?;
        loaded.filter(|setup| setup.boot_id == boot_id).ok_or_else(|| {
            "overlay-agent has not configured this node since it booted; check that its pod is running here, and see its log or `overlayctl status`"
                .to_owned()
        })
    }

    /// The agent's file, even from an earlier boot: removal must go on.
    fn any_setup(&self) -> Option<PodSetup> {
        PodSetup::load(&self.state.pod_setup()).ok().flatten()
    }

    pub fn pins(&self) -> PinDir {
        (self.any_setup()).map_or_else(|| PinDir(DEFAULT_PIN_DIR.into()), |setup| setup.pin_dir)
    }

    pub fn call<'a>(&'a self, delegate: &'a Delegate, attachment: &'a Attachment) -> Call<'a> {
        Call {
            delegate,
            directories: self.args.path(),
            attachment,
            netns: self.args.netns().map_or(Path::new(""), |path| path),
            arguments: self.args.args().unwrap_or_default(),
        }
    }

    pub fn has_delegate(&self) -> bool {
        self.any_setup()
            .is_some_and(|setup| setup.delegate.is_some())
    }

    /// Gives an address back to the IPAM plugin, if that is where addresses come from.
    pub fn release_delegated(&self, attachment: &Attachment) -> Result<()> {
        match self.any_setup().and_then(|setup| setup.delegate) {
            Some(delegate) => self.call(&delegate, attachment).del(),
            None => Ok(()),
        }
    }

    pub fn agent_is_running(&self) -> bool {
        crate::state::lock::is_running(&self.state)
    }

    pub fn attachment(&self) -> Result<Attachment> {
        match (self.args.container_id(), self.args.ifname()) {
            (Some(id), Some(ifname)) => Ok(Attachment {
                container_id: id.to_string(),
                ifname: ifname.to_string(),
            }),
            _ => bail!(Error::missing_env(&["CNI_CONTAINERID", "CNI_IFNAME"])),
        }
    }

    /// From `CNI_ARGS`, or empty.
    pub fn argument(&self, name: &str) -> String {
        let pairs = self.args.args().unwrap_or_default().split(';');
        let mut values = pairs.filter_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        values.next().unwrap_or_default().to_owned()
    }

    /// For ADD. The other verbs take variables of any length, so that a refused pod can be deleted.
    pub fn lease(&self) -> Result<Lease> {
        let limit = limits::CNI_VARIABLE;
        for name in ["CNI_ARGS", "CNI_CONTAINERID", "CNI_NETNS"] {
            if env::var_os(name).is_some_and(|value| value.len() > limit.0) {
                bail!(Error::InvalidEnvValue(format!(
                    "{name} is longer than the limit of {limit}; check what the container runtime passes in it"
                )));
            }
        }
        let config = self.args.config();
        let runtime = config.runtime_config.as_ref();
        let limits = runtime.and_then(|runtime| runtime.custom.get("bandwidth"));
        let bandwidth_limited = limits.is_some_and(has_rate)
            || config.custom.get(ALL_LIMITED) == Some(&Value::Bool(true));
        Ok(Lease {
            attachment: self.attachment()?,
            pod_namespace: self.argument("K8S_POD_NAMESPACE"),
            pod_name: self.argument("K8S_POD_NAME"),
            bandwidth_limited,
            netns: self.args.netns().cloned().unwrap_or_default(),
            ipv6: None,
        })
    }

    pub fn sandbox(&self) -> Result<Sandbox> {
        let Some(path) = self.args.netns() else {
            bail!(Error::missing_env(&["CNI_NETNS"]));
        };
        Sandbox::open(path).map_err(|error| {
            let shown = path.display();
            let why = format!("CNI_NETNS is {shown}: {error:#}; give the pod's network namespace");
            Error::InvalidEnvValue(why).into()
        })
    }
}

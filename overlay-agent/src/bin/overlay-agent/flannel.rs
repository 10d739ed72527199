//! Lets flanneld's command line and environment start this agent.

use std::env;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Args, Command, Parser};

const PREFIX: &str = "flannel.alpha.coreos.com";

#[derive(Args)]
pub struct FlannelFlags {
    /// With --healthz-port, replaces --http-address
    #[arg(long, default_value = "0.0.0.0")]
    healthz_ip: IpAddr,

    /// With --healthz-ip, replaces --http-address unless it is 0
    #[arg(long, default_value_t = 0)]
    healthz_port: u16,

    /// Keep source ports when masquerading
    #[arg(long)]
    pub ip_masq_fully_random_disable: bool,

    // overlay always does these, so only the other value needs an answer.
    #[arg(long, hide = true, default_value_t = true)]
    kube_subnet_mgr: bool,
    #[arg(long, hide = true, default_value_t = true)]
    set_node_network_unavailable: bool,
    #[arg(long, hide = true, default_value = PREFIX)]
    kube_annotation_prefix: String,
    #[arg(long, hide = true)]
    ip_blackhole_route: bool,
    // Rules are repaired within a second, and --log-level sets the verbosity.
    #[arg(long, hide = true)]
    iptables_resync: Option<u32>,
    #[arg(short = 'v', long = "v", hide = true)]
    verbosity: Option<u8>,
}

impl FlannelFlags {
    pub fn health_address(&self) -> Option<SocketAddr> {
        (self.healthz_port != 0).then(|| SocketAddr::new(self.healthz_ip, self.healthz_port))
    }

    pub fn refuse_unsupported(&self) -> Result<()> {
        for (is_supported, setting) in [
            (self.kube_subnet_mgr, "--kube-subnet-mgr=false"),
            (
                self.set_node_network_unavailable,
                "--set-node-network-unavailable=false",
            ),
            (
                self.kube_annotation_prefix == PREFIX,
                "--kube-annotation-prefix",
            ),
        ] {
            ensure!(
                is_supported,
                "overlay does not support flannel's {setting}; remove it"
            );
        }
        Ok(())
    }
}

fn variable(prefix: &str, flag: &str) -> String {
    format!("{prefix}_{}", flag.to_uppercase().replace('-', "_"))
}

fn spellings(flag: &Arg) -> impl Iterator<Item = &str> {
    flag.get_long()
        .into_iter()
        .chain(flag.get_all_aliases().into_iter().flatten())
}

/// Gives each flag its `OVERLAY_*` variable, or the `FLANNELD_*` one if only that is set, and lets
/// switches take a value, as Go's do.
fn with_variables(flag: Arg) -> Arg {
    let own = variable("OVERLAY", flag.get_long().unwrap_or_default());
    let flannels = spellings(&flag).map(|name| variable("FLANNELD", name));
    let mut names = [own.clone()].into_iter().chain(flannels);
    let name = names.find(|name| env::var_os(name).is_some_and(|value| !value.is_empty()));
    drop(names);
    // An empty variable, as a template leaves it, is an unset one.
    let flag = match name.or_else(|| env::var_os(&own).is_none().then_some(own)) {
        Some(name) => flag.env(name),
        None => flag.env(None),
    };
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        return flag;
    }
    let default = flag
        .get_default_values()
        .first()
        .map_or("false".into(), |value| value.to_os_string());
    flag.action(ArgAction::Set)
        .num_args(0..=1)
        .value_name("BOOL")
        .default_value(default)
        .default_missing_value("true")
        .value_parser(BoolishValueParser::new())
}

/// Go takes `-iface=eth0` for `--iface=eth0`.
fn with_two_dashes(argument: OsString, command: &Command) -> OsString {
    let text = argument.to_string_lossy();
    let name = text
        .strip_prefix('-')
        .and_then(|rest| rest.split('=').next());
    match command
        .get_arguments()
        .flat_map(spellings)
        .any(|known| Some(known) == name)
    {
        true => format!("-{text}").into(),
        false => argument,
    }
}

pub fn parse_with_its_spellings<Flags: Parser>() -> Result<Flags> {
    let command = Flags::command().mut_args(with_variables);
    let known: Vec<String> = (command.get_arguments().flat_map(spellings))
        .map(|name| variable("FLANNELD", name))
        .collect();
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let is_unsupported = name.starts_with("FLANNELD_") && !known.contains(&name);
        ensure!(
            !is_unsupported,
            "overlay does not support flannel's {name}; unset it"
        );
    }
    let arguments: Vec<_> = env::args_os()
        .map(|argument| with_two_dashes(argument, &command))
        .collect();
    for argument in &arguments {
        let text = argument.to_string_lossy();
        let name = text
            .trim_start_matches('-')
            .split('=')
            .next()
            .unwrap_or_default();
        let is_unsupported = name.starts_with("etcd-")
            || ["subnet-file", "subnet-lease-renew-margin"].contains(&name);
        ensure!(
            !(is_unsupported && text.starts_with('-')),
            "overlay does not support flannel's --{name}; remove it"
        );
    }
    Ok(Flags::from_arg_matches(
        &command.get_matches_from(arguments),
    )?)
}

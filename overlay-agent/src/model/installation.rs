//! How overlay was installed, and so which command changes a setting. Every fix that names a
//! setting gets its words here.

use std::fmt::Display;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::node;
use super::subnet::Subnet;
use super::text::command_word;

const KUBECTL: &str = "kubectl -n overlay-system";

/// It is fixed for the life of a process, and fixes are worded in every layer.
static CURRENT: OnceLock<Installation> = OnceLock::new();

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Installation {
    method: Method,
    node: String,
    /// The agent's command line, which overrides its variables.
    arguments: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Method {
    #[default]
    Process,
    Manifest,
    /// The arguments of `helm upgrade` that name the release and the chart.
    Helm(Vec<String>),
}

/// A flag of the agent that is also a variable and a value of the chart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    ApiServer,
    Datapath,
    Encryption,
    Iface,
    Mtu,
    NetworkPolicy,
    NonMasqueradeCidrs,
    PodNetwork,
    Port,
    Services,
    SubnetSource,
    Vni,
    WireguardPort,
}

impl Setting {
    /// The flag, and the chart's value.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::ApiServer => ("api-server", "apiServer"),
            Self::Datapath => ("datapath", "datapath"),
            Self::Encryption => ("encryption", "encryption"),
            Self::Iface => ("iface", "iface"),
            Self::Mtu => ("mtu", "mtu"),
            Self::NetworkPolicy => ("network-policy", "networkPolicy"),
            Self::NonMasqueradeCidrs => ("non-masquerade-cidrs", "nonMasqueradeCidrs"),
            Self::PodNetwork => ("pod-network", "podNetwork"),
            Self::Port => ("port", "port"),
            Self::Services => ("services", "services"),
            Self::SubnetSource => ("subnet-source", "subnetSource"),
            Self::Vni => ("vni", "vni"),
            Self::WireguardPort => ("wireguard-port", "wireguardPort"),
        }
    }

    fn flag(self) -> &'static str {
        self.names().0
    }

    /// The words that tell an operator to set it, such as "run `helm upgrade ...`".
    pub fn fix(self, value: impl Display) -> String {
        fix(&[(self, &value.to_string())])
    }
}

/// As [`Setting::fix`], for several at once.
pub fn fix(changes: &[(Setting, &str)]) -> String {
    Installation::current().fix(changes)
}

/// A list as one value of a [`Setting`].
pub fn ranges(subnets: &[Subnet]) -> String {
    Vec::from_iter(subnets.iter().map(Subnet::to_string)).join(",")
}

/// The words that move this node alone to the kernel path.
pub fn use_kernel_path_here() -> String {
    match Installation::current() {
        Installation {
            method: Method::Process,
            ..
        } => "run this agent with --datapath kernel".into(),
        Installation { node, .. } => format!(
            "run `kubectl annotate --overwrite node {} {}=kernel`",
            command_word(node, "NODE"),
            node::DATAPATH
        ),
    }
}

/// The words that make `list` the ranges added to the pod network, whether or not some were before.
pub fn set_added_ranges(list: &str) -> String {
    let command = format!(
        "run `{KUBECTL} create configmap overlay --from-literal=pod-network={} --dry-run=client -o yaml | kubectl apply -f -`",
        quoted(list)
    );
    match Installation::current().method {
        Method::Process => format!("give every agent another --pod-network, or {command}"),
        _ => command,
    }
}

impl Installation {
    /// From the agent's own variables and arguments.
    pub fn detect(
        node: &str,
        variable: impl Fn(&str) -> Option<String>,
        arguments: Vec<String>,
    ) -> Self {
        let method = match variable("OVERLAY_HELM_RELEASE") {
            Some(words) => Method::Helm(words.split_whitespace().map(String::from).collect()),
            None if variable("KUBERNETES_SERVICE_HOST").is_some() => Method::Manifest,
            None => return Self::default(),
        };
        Self {
            method,
            node: node.to_owned(),
            arguments,
        }
    }

    /// Words this process's fixes from now on. Only the first call counts.
    pub fn adopt(self) {
        let _ = CURRENT.set(self);
    }

    pub fn current() -> &'static Self {
        static PROCESS: Installation = Installation {
            method: Method::Process,
            node: String::new(),
            arguments: Vec::new(),
        };
        CURRENT.get().unwrap_or(&PROCESS)
    }

    pub fn is_in_pod(&self) -> bool {
        self.method != Method::Process
    }

    fn fix(&self, changes: &[(Setting, &str)]) -> String {
        match &self.method {
            Method::Process => {
                let flags = changes.iter();
                let flags = flags.map(|(it, value)| format!(" --{} {}", it.flag(), quoted(value)));
                format!("run every agent with{}", String::from_iter(flags))
            }
            Method::Manifest => format!("run `{}`", self.kubectl(changes)),
            Method::Helm(release) => format!("run `{}`", self.helm(release, changes)),
        }
    }

    fn kubectl(&self, changes: &[(Setting, &str)]) -> String {
        let mut arguments = without(&self.arguments, changes);
        let stops_encrypting = |change: &&(Setting, &str)| **change == (Setting::Encryption, "off");
        // As in the chart: an image that cannot encrypt must stop, and would ignore a variable.
        let encrypts =
            (changes.iter()).any(|it| it.0 == Setting::Encryption && !stops_encrypting(&it));
        if arguments == self.arguments && !encrypts {
            let variables = changes.iter().map(|(setting, value)| {
                let name = setting.flag().to_uppercase().replace('-', "_");
                format!(" OVERLAY_{name}={}", quoted(value))
            });
            let variables = String::from_iter(variables);
            return format!("{KUBECTL} set env daemonset/overlay -c agent{variables}");
        }
        let flags = changes.iter().filter(|it| !stops_encrypting(it));
        arguments.extend(flags.map(|(setting, value)| format!("--{}={value}", setting.flag())));
        let pod = json!({ "spec": { "containers": [{ "name": "agent", "args": arguments }] } });
        let patch = json!({ "spec": { "template": pod } }).to_string();
        format!("{KUBECTL} patch daemonset overlay -p {}", quoted(&patch))
    }

    fn helm(&self, release: &[String], changes: &[(Setting, &str)]) -> String {
        let mut words = [&["helm".into(), "upgrade".into()], release].concat();
        words.push("--reuse-values".into());
        for (setting, value) in changes {
            let name = setting.names().1;
            words.push("--set".into());
            words.push(match value.contains(',') {
                true => format!("{name}={{{value}}}"),
                false => format!("{name}={value}"),
            });
        }
        // The chart itself adds that one flag.
        let extra = without(&self.arguments, &[(Setting::Encryption, "")]);
        let kept = without(&extra, changes);
        if kept != extra {
            words.extend(["--set-json".into(), format!("extraArgs={}", json!(kept))]);
        }
        Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ")
    }
}

/// The arguments that set none of these. A flag has one dash or two, and its value may be the next.
fn without(arguments: &[String], changes: &[(Setting, &str)]) -> Vec<String> {
    let (mut kept, mut rest) = (Vec::new(), arguments.iter());
    while let Some(argument) = rest.next() {
        let name = argument.trim_start_matches('-').split('=').next();
        let is_changed = changes.iter().any(|(it, _)| Some(it.flag()) == name);
        if !(is_changed && argument.starts_with('-')) {
            kept.push(argument.clone());
        } else if !argument.contains('=') {
            rest.next();
        }
    }
    kept
}

/// One word of a POSIX shell.
fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,=@".contains(c);
    match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IN_A_POD: (&str, &str) = ("KUBERNETES_SERVICE_HOST", "10.96.0.1");
    const BY_HELM: (&str, &str) = ("OVERLAY_HELM_RELEASE", "net ./$chart -n infra");

    fn words(variables: &[(&str, &str)], arguments: &str, change: (Setting, &str)) -> String {
        let variable = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned());
        let arguments = arguments.split_whitespace().map(String::from).collect();
        Installation::detect("alder", variable, arguments).fix(&[change])
    }

    #[test]
    fn each_way_to_install_has_its_own_command() {
        let change = (Setting::PodNetwork, "10.1.0.0/16,fd01::/56");
        assert_eq!(
            [&[][..], &[IN_A_POD], &[IN_A_POD, BY_HELM]].map(|it| words(it, "--vni=7", change)),
            [
                "run every agent with --pod-network 10.1.0.0/16,fd01::/56",
                "run `kubectl -n overlay-system set env daemonset/overlay -c agent OVERLAY_POD_NETWORK=10.1.0.0/16,fd01::/56`",
                "run `helm upgrade net './$chart' -n infra --reuse-values --set 'podNetwork={10.1.0.0/16,fd01::/56}'`",
            ]
        );
    }

    #[test]
    fn a_flag_that_would_override_the_change_goes_and_others_stay_as_text() {
        for flag in ["--mtu=9000", "--mtu 9000", "-mtu 9000"] {
            let arguments = format!("--encryption=migrate {flag} --iface mtu --iface-regex=a'b");
            let [kubectl, helm] =
                [IN_A_POD, BY_HELM].map(|it| words(&[it], &arguments, (Setting::Mtu, "1400")));
            let kept = r#""--iface","mtu","--iface-regex=a'\''b""#;
            let args = format!(r#""args":["--encryption=migrate",{kept},"--mtu=1400"]"#);
            assert!(kubectl.contains(&args), "{kubectl}");
            let end = format!("--set mtu=1400 --set-json 'extraArgs=[{kept}]'`");
            assert!(helm.ends_with(&end), "{helm}");
        }
    }

    #[test]
    fn encryption_is_turned_on_by_a_flag_and_off_by_its_removal() {
        let on = words(&[IN_A_POD], "", (Setting::Encryption, "migrate"));
        assert!(on.contains(r#""args":["--encryption=migrate"]"#), "{on}");
        let off = words(
            &[IN_A_POD],
            "--encryption=migrate",
            (Setting::Encryption, "off"),
        );
        assert!(off.contains(r#""args":[]"#), "{off}");
    }

    #[test]
    fn every_setting_is_a_flag_and_a_value_of_the_chart() {
        use Setting::*;
        let values = include_str!("../../../deploy/chart/values.yaml");
        let flags = include_str!("../../../docs/configuration.md");
        for setting in [
            ApiServer,
            Datapath,
            Encryption,
            Iface,
            Mtu,
            NetworkPolicy,
            NonMasqueradeCidrs,
            PodNetwork,
            Port,
            Services,
            SubnetSource,
            Vni,
            WireguardPort,
        ] {
            let (flag, value) = setting.names();
            assert!(values.contains(&format!("\n{value}:")), "{value}");
            assert!(flags.contains(&format!("`--{flag}`")), "{flag}");
        }
    }
}

//! Every problem code. Scripts and alerts match on the names, so none is ever renamed.

use super::problem::Problem;

macro_rules! codes {
    ($($name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($name,)*
        }

        impl Code {
            /// As in [`Problem::code`].
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }
        }
    };
}

codes! {
    // A Node, or the list of them.
    BadAnnotation,
    BadNode,
    BadNodesFile,
    BadPodCIDR,
    CalicoPeerWithoutVXLAN,
    DuplicateNodeAddress,
    DuplicateVtepMAC,
    FamilyMissing,
    FlannelPeerCannotReachClaims,
    NoCommonUnderlay,
    NoNodeAddress,
    NodeAddressInPodNetwork,
    NodeNotFound,
    PeerNotReady,
    PortMismatch,
    VniMismatch,

    // Subnets and the pod network.
    BadPodNetwork,
    CalicoTokenExpires,
    CannotClaim,
    NoPodCIDR,
    NoPodNetwork,
    NoSubnetClaim,
    OutsideClusterCIDR,
    OutsidePodNetwork,
    PodNetworkFull,
    PodNetworkNearlyFull,
    ServiceRangeInPodNetwork,
    SubnetOverlap,
    SubnetOverlapsHost,
    SubnetOverlapsServices,
    SubnetSourceUnavailable,

    // The API server.
    ApiUnavailable,
    MissingPermission,
    OtherPolicyKind,
    PoliciesUnknown,

    // NetworkPolicy.
    BadPolicy,
    PodsClosed,
    PolicyAuditOnly,
    PolicyFlowsFull,
    PolicyModeNotRecorded,
    PolicyNotApplied,

    // Services.
    ServiceFlowsNotCopied,
    ServicesUnknown,
    TooManyServiceFlows,
    TooManyServices,

    // Encryption.
    DuplicateKey,
    EncryptionIncomplete,
    EncryptionMismatch,
    EncryptionRequired,
    NoHandshake,
    WireGuardUnavailable,
    WrongKey,

    // The network between the nodes.
    InterfaceDown,
    IPIPUnavailable,
    ManyPeersFail,
    MtuTooSmall,
    NarrowPath,
    NoInterface,
    NoRouteToPeer,
    OnlyPingsPass,
    PeerDown,
    TunnelBlocked,
    TunnelChanging,

    // The host's own rules.
    HostRulesUnreadable,
    IPsecPolicyApplies,
    TunnelRerouted,

    // Changing this host.
    ApplyFailed,
    CannotAddForwardRules,
    ChainedPluginMissing,
    FastPathStopped,
    FastPathUnavailable,
    FirewallDropsForwarding,
    FlanneldRunning,
    NoIPAMPlugin,
    PluginHangs,
    Repaired,
    StrandedPods,
    UpgradeFailed,
    XdpUnavailable,

    // The agent and its state directory.
    AgentNotRunning,
    AgentStarting,
    CannotSaveStatus,
    NoStatus,
    StateDirWiped,
    StateDiskFull,

    // What doctor finds on this host.
    CNIFileMissing,
    CompetingCNIConfig,
    FirewallNamesOldDevice,
    LeakedLeases,
    MapDrift,
    MasqueradeExceptionIgnored,
    PinMissing,
    PodCannotReachNode,
    PodCutOff,
    PodDrift,
    RulesMissing,
    SysctlDrift,
    TunnelDrift,
}

impl Code {
    /// This node cannot serve pods.
    pub fn error(self, message: impl Into<String>, fix: impl Into<String>) -> Problem {
        Problem::error(self.name(), message, fix)
    }

    /// This node works, but a peer or a feature does not.
    pub fn warning(self, message: impl Into<String>, fix: impl Into<String>) -> Problem {
        Problem::warning(self.name(), message, fix)
    }
}

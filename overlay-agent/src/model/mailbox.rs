//! How `kubectl overlay` asks an agent that has no pod: by ConfigMaps in overlay's namespace.
//!
//! Such an agent leaves a sign. The plugin creates a question, the agent creates its answer, and the
//! plugin deletes both.

/// The label of a sign. Its value is the version of these formats.
pub const SIGN: (&str, &str) = ("overlay.internal/mailbox", "v1");
/// Followed by the node's name.
pub const SIGN_PREFIX: &str = "overlay-agent-";
/// The label of a question. Its value is the [`addressee`].
pub const QUESTION: &str = "overlay.internal/question-v1";

/// In a question: the node's whole name, and the arguments of `overlayctl` as a JSON array.
pub const NODE: &str = "node";
pub const ARGUMENTS: &str = "arguments";
/// An answer has one of these.
pub const OUTPUT: &str = "output";
pub const FAILURE: &str = "failure";

/// They only read, and they end by themselves.
const COMMANDS: [&str; 7] = [
    "doctor", "drops", "peers", "pods", "route", "services", "status",
];

/// As much of a node's name as a label's value can hold.
pub fn addressee(node: &str) -> &str {
    node[..node.floor_char_boundary(63)].trim_end_matches(['-', '.'])
}

pub fn answer_to(question: &str) -> String {
    format!("{question}-answer")
}

/// A flag could name another directory, or keep the command running.
pub fn is_allowed(arguments: &[String]) -> bool {
    (arguments.first()).is_some_and(|command| COMMANDS.contains(&command.as_str()))
        && arguments.iter().all(|word| !word.starts_with('-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_commands_that_read_are_allowed_and_no_flags() {
        let allows = |line: &str| is_allowed(&Vec::from_iter(line.split(' ').map(String::from)));
        assert!(allows("status") && allows("route 10.0.0.1 10.0.0.2:80"));
        for line in [
            "",
            "uninstall",
            "capture",
            "status -w",
            "pods --state-dir=/",
        ] {
            assert!(!allows(line), "{line}");
        }
    }

    #[test]
    fn a_long_name_is_cut_to_a_valid_label() {
        let rack = "a".repeat(62);
        assert_eq!(addressee(&format!("{rack}.example.com")), rack);
        assert_eq!(addressee("alder"), "alder");
    }
}

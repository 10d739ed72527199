//! Completions for a shell, and for kubectl, which asks a program named `kubectl_complete-overlay`.

use std::env;
use std::path::Path;

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use overlay_agent::desk::render::{Format, emit};

use crate::screen::Verdict;

pub fn for_shell(shell: Shell, mut command: Command) -> Result<Verdict> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "kubectl-overlay", &mut script);
    emit(&String::from_utf8_lossy(&script), Format::Json)?;
    Ok(Verdict::Well)
}

/// False unless this program was started by that name.
pub fn answer_kubectl(command: Command) -> bool {
    const NO_FILE_NAMES: &str = ":4";
    let words = Vec::from_iter(env::args_os().map(|word| word.to_string_lossy().into_owned()));
    let program = words.first().and_then(|path| Path::new(path).file_stem());
    let is_asked = program.is_some_and(|name| name == "kubectl_complete-overlay");
    if is_asked {
        let mut lines = candidates(command, &words[1..]);
        // With nothing to offer, the shell may as well offer files.
        lines.extend((!lines.is_empty()).then(|| NO_FILE_NAMES.into()));
        let _ = emit(&lines.join("\n"), Format::Json);
    }
    is_asked
}

/// For the last of `words`, which is being typed.
pub fn candidates(mut top: Command, words: &[String]) -> Vec<String> {
    top.build();
    let (typed, before) = words
        .split_last()
        .map_or(("", words), |(last, rest)| (last, rest));
    let command = (before.iter().find_map(|word| top.find_subcommand(word))).unwrap_or(&top);
    let flags =
        || (command.get_arguments()).filter_map(|it| Some((format!("--{}", it.get_long()?), it)));
    let wants_value =
        flags().find(|(name, it)| Some(name) == before.last() && it.get_action().takes_values());
    let mut all = match wants_value {
        Some((_, flag)) => Vec::from_iter(
            flag.get_possible_values()
                .iter()
                .map(|it| it.get_name().to_owned()),
        ),
        None if typed.starts_with('-') => flags().map(|(name, _)| name).collect(),
        None => command
            .get_subcommands()
            .map(|it| it.get_name().into())
            .collect(),
    };
    all.retain(|word| word.starts_with(typed));
    all
}

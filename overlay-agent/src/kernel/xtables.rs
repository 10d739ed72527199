//! iptables rules as [`Step`]s: the extensions that iptables-nft puts in nftables, and the mangle
//! table of iptables-legacy.

use anyhow::Result;

use super::iptables::Backend;
use crate::model::family::Family;
use crate::model::steering::{ChainNames, Field, Marker, Rule, Step, address_places};

/// `info` is the extension's structure, from the kernel's xt_*.h. `None` if it cannot be judged.
pub fn extension(name: &str, info: &[u8]) -> Option<Rule> {
    let short = |at: usize| Some(u16::from_ne_bytes(*info.get(at..)?.first_chunk()?));
    let word = |at: usize| Some(u32::from_ne_bytes(*info.get(at..)?.first_chunk()?));
    Some(match name {
        "comment" => Vec::new(),
        "udp" => {
            let mut steps = Step::port_in(short(4)?..=short(6)?, info.get(8)? & 2 != 0);
            steps.extend(((short(0)?, short(2)?) != (0, u16::MAX)).then_some(Step::Maybe));
            steps
        }
        "mark" => Step::mark_is(word(0)?, word(4)?, *info.get(8)? != 0),
        // With no socket it matches only if each of its tests is negated.
        "owner" => Vec::from_iter((info.get(16)? != info.get(17)?).then_some(Step::Never)),
        "cgroup" | "connmark" => vec![Step::Never],
        "MARK" => Step::set_xmark(word(0)?, word(4)?),
        "HMARK" => Step::set_unknown_mark(),
        _ => return None,
    })
}

/// Those of iptables-legacy, each with its priority.
pub fn markers() -> Result<Vec<(i32, Marker)>> {
    let read = |backend: Backend| {
        let marker = Marker {
            name: format!("chain OUTPUT of the mangle table of {}", backend.program()),
            family: Some(backend.family),
            chains: chains(backend.family, &backend.run("-t mangle -S")?),
        };
        Ok((libc::NF_IP_PRI_MANGLE, marker))
    };
    Backend::legacy_having("mangle").map(read).collect()
}

/// OUTPUT and the chains that it leads to, from what `-S` prints.
fn chains(family: Family, listing: &str) -> Vec<Vec<Rule>> {
    let own = Vec::from_iter(listing.lines().filter_map(|line| line.strip_prefix("-N ")));
    let (mut names, mut chains) = (ChainNames(vec!["OUTPUT".into()]), Vec::new());
    while let Some(name) = names.0.get(chains.len()) {
        let start = format!("-A {name} ");
        let rules = listing.lines().filter_map(|line| line.strip_prefix(&start));
        chains.push(Vec::from_iter(
            rules.map(|text| rule(family, text, &own, &mut names)),
        ));
    }
    chains
}

fn rule(family: Family, text: &str, own_chains: &[&str], names: &mut ChainNames) -> Rule {
    // Only free text is quoted, as in a comment.
    let text = text.replace("\\\\", "").replace("\\\"", "");
    let text = Vec::from_iter(text.split('"').step_by(2)).join("text");
    let mut words = text.split(' ').peekable();
    let (mut steps, mut module) = (Vec::new(), "");
    while words.peek().is_some() {
        let is_negated = words.next_if_eq(&"!").is_some();
        let option = words.next().unwrap_or_default();
        let value = words.next_if(|word| *word != "!" && !word.starts_with('-'));
        match (option, value.unwrap_or_default()) {
            ("-m", name) => {
                module = name;
                steps.extend(match name {
                    "comment" | "udp" | "mark" | "owner" => None,
                    "cgroup" | "connmark" => Some(Step::Never),
                    _ => Some(Step::Maybe),
                });
            }
            ("-j", name) if own_chains.contains(&name) => steps.push(names.jump_to(name)),
            ("-g", name) => steps.extend([names.jump_to(name), Step::Return]),
            ("-j", "ACCEPT" | "DROP") => steps.push(Step::Finish),
            ("-j", "RETURN") => steps.push(Step::Return),
            ("-j", "HMARK") => steps.extend(Step::set_unknown_mark()),
            ("-j", name) => module = name,
            ("--set-xmark", value) if module == "MARK" => steps.extend(
                masked(value).map_or_else(Step::set_unknown_mark, |(value, mask)| {
                    Step::set_xmark(value, mask)
                }),
            ),
            (_, value) => steps.extend(
                condition(family, module, option, value, is_negated).unwrap_or(vec![Step::Maybe]),
            ),
        }
    }
    steps
}

fn condition(
    family: Family,
    module: &str,
    option: &str,
    value: &str,
    is_negated: bool,
) -> Option<Rule> {
    let [source, destination] = address_places(family);
    Some(match (module, option) {
        ("", "-s") => Step::address_in(source, value.parse().ok()?, is_negated),
        ("", "-d") => Step::address_in(destination, value.parse().ok()?, is_negated),
        ("", "-p") => {
            let (udp, is_udp) = ([libc::IPPROTO_UDP as u8], ["udp", "17"].contains(&value));
            vec![
                Step::Load(Field::Protocol),
                Step::between(udp, udp, is_udp == is_negated),
            ]
        }
        ("udp", "--dport") => {
            let (first, last) = value.split_once(':').unwrap_or((value, value));
            Step::port_in(first.parse().ok()?..=last.parse().ok()?, is_negated)
        }
        ("mark", "--mark") => {
            masked(value).map(|(value, mask)| Step::mark_is(value, mask, is_negated))?
        }
        ("owner", _) => Vec::from_iter((!is_negated).then_some(Step::Never)),
        ("comment", _) => Vec::new(),
        _ => return None,
    })
}

/// As in `0x40/0x60`.
fn masked(text: &str) -> Option<(u32, u32)> {
    let number = |text: &str| u32::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    let (value, mask) = text.split_once('/').unwrap_or((text, "0xffffffff"));
    number(value).zip(number(mask))
}

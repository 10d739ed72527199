//! Firewall rules that were written for the earlier pod network, and that do not apply to overlay's
//! pods. `overlayctl plan` looks for them too.

mod devices;
mod masquerade;

pub use self::devices::naming_old_devices;
pub use self::masquerade::masquerade_exceptions;
use crate::kernel::iptables::Backend;
use crate::kernel::nft::Table;
use crate::model::family::Family;

/// The kinds of iptables that have a table, each with its rules as `-S` prints them.
fn iptables(table: &'static str, chains: &[&str]) -> Vec<(Backend, Vec<String>)> {
    let tables = Table::all().unwrap_or_default();
    let has_table =
        |family: &Family| tables.contains(&format!("{} {table}", family.pick("ip", "ip6")));
    let with_nft = Family::ALL
        .into_iter()
        .filter(has_table)
        .map(|family| Backend {
            family,
            is_legacy: false,
        });
    let rules = |backend: Backend| {
        let list = |chain| backend.run(format!("-t {table} -S {chain}").trim_end());
        let listings = Vec::from_iter(chains.iter().flat_map(list));
        (
            backend,
            listings
                .iter()
                .flat_map(|text| text.lines())
                .map(str::to_owned)
                .collect(),
        )
    };
    with_nft
        .chain(Backend::legacy_having(table))
        .map(rules)
        .collect()
}

fn without_comment<'a>(words: &[&'a str]) -> Vec<&'a str> {
    let Some(start) = words.windows(2).position(|pair| pair == ["-m", "comment"]) else {
        return words.into();
    };
    let text = words.get(start + 3..).unwrap_or_default();
    let length = match text.first() {
        Some(first) if first.starts_with('"') => text.iter().position(|word| word.ends_with('"')),
        _ => Some(0),
    };
    let rest = length.and_then(|last| text.get(last + 1..));
    [&words[..start], rest.unwrap_or_default()].concat()
}

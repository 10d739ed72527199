//! A CNI configuration list, and overlay's part in it. There is no I/O here.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::model::bandwidth::{ALL_LIMITED, has_rate};
use crate::model::paths::PLUGIN_NAME;

/// The plugins that follow ours where they are installed, each with its capability.
pub const CHAINED: [(&str, &str); 2] = [("portmap", "portMappings"), ("bandwidth", "bandwidth")];
/// libcni refuses a list in which one of these is neither true nor false.
const SWITCHES: [&str; 3] = ["disableCheck", "disableGC", "loadOnlyInlinedPlugins"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conflist {
    plugins: Vec<Value>,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

/// What overlay's part depends on.
pub struct Own<'a> {
    pub network: &'a str,
    pub state_dir: &'a Path,
    /// Which of [`CHAINED`] the host has.
    pub installed: [bool; CHAINED.len()],
}

impl Conflist {
    /// `None` for anything but a list with overlay's plugin: another network's is no base for ours.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let list: Self = serde_json::from_slice(text).ok()?;
        list.place_of(PLUGIN_NAME).map(|_| list)
    }

    pub fn text(&self) -> String {
        format!("{:#}\n", json!(self))
    }

    pub fn name(&self) -> &str {
        let name = self.settings.get("name").and_then(Value::as_str);
        name.unwrap_or_default()
    }

    pub fn plugin_types(&self) -> impl Iterator<Item = &str> {
        self.plugins.iter().filter_map(plugin_type)
    }

    /// Whether runtimes append the plugins in the directory that has the network's name.
    pub fn takes_drop_ins(&self) -> bool {
        self.settings.get("loadOnlyInlinedPlugins").and_then(switch) != Some(true)
    }

    /// Puts overlay's part right. All else stays, in its order, unless no runtime could run it.
    pub fn mended(mut self, own: &Own) -> Self {
        self.drop_unusable();
        self.settings.insert("name".into(), own.network.into());
        // CRI-O runs CHECK after ADD, and starts no pod if it fails. Before 1.9.1 bandwidth crashes
        // on it, and a plugin need not tell its release. flannel's list is too old to be checked.
        self.settings.entry("disableCheck").or_insert(true.into());
        // The capability tells our plugin which pods the bandwidth plugin will shape.
        let ours = self.ensure(PLUGIN_NAME, "bandwidth", 0);
        self.plugins[ours]["stateDir"] = own.state_dir.to_string_lossy().into();
        let mut last = ours;
        for ((plugin, capability), is_installed) in CHAINED.into_iter().zip(own.installed) {
            if is_installed {
                last = last.max(self.ensure(plugin, capability, last + 1));
            }
        }
        // An entry that someone has given settings is theirs to remove.
        for ((plugin, capability), is_installed) in CHAINED.into_iter().zip(own.installed) {
            let plain = json!({"type": plugin, "capabilities": {capability: true}});
            self.plugins.retain(|entry| is_installed || *entry != plain);
        }
        self
    }

    /// The first version is for runtimes that do not know `cniVersions`.
    pub fn offering(mut self, versions: &[&str]) -> Self {
        self.settings.extend([
            ("cniVersion".into(), json!(versions.first())),
            ("cniVersions".into(), json!(versions)),
        ]);
        self
    }

    /// Tells our plugin if a bandwidth entry has rates of its own. It then shapes every pod, which
    /// the fast path would get past.
    pub fn noting_limits(mut self) -> Self {
        let shapes = |entry: &Value| entry["type"] == "bandwidth" && has_rate(entry);
        let limits_all = self.plugins.iter().any(shapes);
        let ours = self.place_of(PLUGIN_NAME);
        if let Some(ours) = ours.and_then(|place| self.plugins[place].as_object_mut()) {
            ours.remove(ALL_LIMITED);
            ours.extend(limits_all.then(|| (ALL_LIMITED.into(), true.into())));
        }
        self
    }

    fn place_of(&self, plugin: &str) -> Option<usize> {
        self.plugins
            .iter()
            .position(|entry| entry["type"] == plugin)
    }

    /// Returns the place of the plugin's entry, which is `otherwise` if it had none.
    fn ensure(&mut self, plugin: &str, capability: &str, otherwise: usize) -> usize {
        let place = self.place_of(plugin).unwrap_or_else(|| {
            self.plugins.insert(otherwise, json!({"type": plugin}));
            otherwise
        });
        self.plugins[place]["capabilities"][capability] = true.into();
        place
    }

    fn drop_unusable(&mut self) {
        self.settings
            .retain(|key, value| !SWITCHES.contains(&key.as_str()) || switch(value).is_some());
        let mut is_after_ours = false;
        self.plugins.retain_mut(|entry| {
            if entry["type"] == PLUGIN_NAME {
                if plugin_type(entry).is_none() {
                    *entry = json!({"type": PLUGIN_NAME});
                }
                return !std::mem::replace(&mut is_after_ours, true);
            }
            let needs_ours = |plugin| CHAINED.iter().any(|&(chained, _)| chained == plugin);
            plugin_type(entry).is_some_and(|plugin| is_after_ours || !needs_ours(plugin))
        });
    }
}

/// The name of the entry's binary. `None` if libcni would refuse the entry, and with it the list.
pub fn plugin_type(entry: &Value) -> Option<&str> {
    let is_unset_or =
        |key: &str, is_right: fn(&Value) -> bool| entry[key].is_null() || is_right(&entry[key]);
    let are_booleans = |capabilities: &Value| {
        (capabilities.as_object()).is_some_and(|all| all.values().all(Value::is_boolean))
    };
    let is_loadable = is_unset_or("capabilities", are_booleans)
        && is_unset_or("name", Value::is_string)
        && is_unset_or("cniVersion", Value::is_string)
        && is_unset_or("ipam", Value::is_object)
        && is_unset_or("dns", Value::is_object);
    let plugin = entry["type"].as_str()?;
    (is_loadable && !plugin.is_empty() && !plugin.contains('/')).then_some(plugin)
}

fn switch(value: &Value) -> Option<bool> {
    match value {
        Value::String(text) => text.to_lowercase().parse().ok(),
        other => other.as_bool(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn own(installed: [bool; 2]) -> Own<'static> {
        Own {
            network: "overlay",
            state_dir: Path::new("/state"),
            installed,
        }
    }

    fn mend(list: Value, installed: [bool; 2]) -> Value {
        let list = Conflist::parse(list.to_string().as_bytes()).unwrap();
        json!(list.mended(&own(installed)))
    }

    #[test]
    fn m8_only_a_list_with_our_plugin_is_built_on() {
        for text in [
            "",
            "[]",
            r#"{"plugins": [{"type": "overlay-cni"}"#,
            r#"{"plugins": {"type": "overlay-cni"}}"#,
            r#"{"plugins": [{"type": "bridge"}, 7]}"#,
            r#"{"type": "overlay-cni"}"#,
        ] {
            assert_eq!(Conflist::parse(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn m8_settings_that_others_gave_our_entries_stay() {
        let list = json!({"plugins": [
            {"type": "overlay-cni", "stateDir": "/old", "dns": {"domain": "lab"}},
            {"type": "portmap", "snat": false, "capabilities": {"other": true}},
            {"type": "bandwidth", "capabilities": {"bandwidth": true}},
        ]});
        let ours = json!({"type": "overlay-cni", "stateDir": "/state", "dns": {"domain": "lab"},
            "capabilities": {"bandwidth": true}});
        let portmap = json!({"type": "portmap", "snat": false,
            "capabilities": {"other": true, "portMappings": true}});
        let mended = mend(list, [true, false]);
        assert_eq!(mended["plugins"], json!([ours, portmap]));
        assert_eq!(mend(mended.clone(), [false, false]), mended);
    }

    #[test]
    fn m8_what_libcni_would_refuse_is_dropped() {
        let list = json!({"disableGC": "TRUE", "loadOnlyInlinedPlugins": 1, "plugins": [
            {"type": "portmap"}, {"type": "overlay-cni", "dns": 5}, null, {"name": "untyped"},
            {"type": "../../bin/sh"}, {"type": "odd", "capabilities": ["mac"]},
            {"type": "overlay-cni"}, {"type": "mesh"},
        ]});
        let plain = json!({"disableGC": "TRUE", "plugins": [
            {"type": "overlay-cni"}, {"type": "mesh"},
        ]});
        let mended = mend(list, [true; 2]);
        assert_eq!(mended, mend(plain, [true; 2]));
        assert_eq!(mended["disableGC"], "TRUE");
    }

    #[test]
    fn m2_check_is_off_unless_the_operator_has_turned_it_on() {
        let mut list = json!({"plugins": [{"type": "overlay-cni"}]});
        assert_eq!(mend(list.clone(), [true; 2])["disableCheck"], true);
        for (held, wanted) in [(json!(false), false), (json!("maybe"), true)] {
            list["disableCheck"] = held;
            assert_eq!(mend(list.clone(), [true; 2])["disableCheck"], wanted);
        }
    }

    fn any_entry() -> impl Strategy<Value = Value> {
        let types = ["overlay-cni", "portmap", "bandwidth", "mesh", "tuning", ""];
        (prop::sample::select(types.to_vec()), 0..4).prop_map(|(plugin, shape)| match shape {
            0 => json!({"type": plugin}),
            1 => json!({"type": plugin, "capabilities": {plugin: true}}),
            2 => json!({"type": plugin, "capabilities": 1}),
            _ => json!(plugin),
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn m8_mending_keeps_others_in_their_places_and_comes_to_rest(
            plugins in prop::collection::vec(any_entry(), 0..8),
            installed: [bool; 2],
        ) {
            let list = Conflist { plugins, ..Conflist::default() };
            let mended = list.clone().mended(&own(installed));
            let reread = Conflist::parse(mended.text().as_bytes()).unwrap();
            prop_assert_eq!(&reread.mended(&own(installed)), &mended);

            let others_around_ours = |list: &Conflist| {
                let halves = list.plugins.split_at(list.place_of(PLUGIN_NAME).unwrap_or(0));
                let is_other = |entry: &&Value| matches!(plugin_type(entry), Some("mesh" | "tuning"));
                [halves.0, halves.1].map(|half| Vec::from_iter(half.iter().filter(is_other).cloned()))
            };
            prop_assert_eq!(others_around_ours(&mended), others_around_ours(&list));
            prop_assert_eq!(mended.plugin_types().filter(|&t| t == PLUGIN_NAME).count(), 1);
            for ((plugin, _), is_installed) in CHAINED.into_iter().zip(installed) {
                prop_assert!(!is_installed || mended.place_of(plugin) > mended.place_of(PLUGIN_NAME));
            }
        }
    }
}

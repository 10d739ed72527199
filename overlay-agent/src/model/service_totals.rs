//! How much the maps for Services hold, for the metrics. Counting anew would take a walk of each.

use parking_lot::Mutex;

#[derive(Clone, Copy)]
pub struct Totals {
    /// Those in the maps.
    pub frontends: usize,
    pub backends: usize,
    pub frontends_left_to_kube_proxy: usize,
    /// Whether the programs take new flows.
    pub is_translating: bool,
    /// By family.
    pub flows: [usize; 2],
}

pub static TOTALS: Mutex<Totals> = Mutex::new(Totals {
    frontends: 0,
    backends: 0,
    frontends_left_to_kube_proxy: 0,
    is_translating: false,
    flows: [0; 2],
});

//! Sweeps the map of translated flows from time to time.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::kernel::maps::{Flows, Tables};
use crate::model::paths::PinDir;
use crate::resource::stack_flows::sweep_if_on;

const PERIOD: Duration = Duration::from_secs(30);
/// While a pod waits to return to the fast path.
const SHORT_PERIOD: Duration = Duration::from_secs(2);

/// Never returns.
pub fn run(pins: &PinDir) {
    let mut swept = Instant::now();
    loop {
        sleep(SHORT_PERIOD);
        // Without maps this node is on the kernel path.
        let (Ok(tables), Ok(mut flows)) = (Tables::open(pins), Flows::open(pins)) else {
            continue;
        };
        let mut pods = tables.pods.rows().unwrap_or_default().into_keys();
        let is_waiting = pods.any(|pod| flows.is_spilled(pod).unwrap_or(false));
        if is_waiting || swept.elapsed() >= PERIOD {
            swept = Instant::now();
            if let Err(error) = sweep_if_on(&tables, &mut flows) {
                tracing::warn!("cannot sweep the flow map: {error:#}");
            }
        }
    }
}

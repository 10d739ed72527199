//! Classic TC filters, for kernels without tcx.

use anyhow::Result;
use aya::programs::links::Link;
use aya::programs::tc::{
    NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle, qdisc_add_clsact,
};
use aya::programs::{SchedClassifier, TcAttachType};
use futures::TryStreamExt;
use nix::net::if_::if_indextoname;
use rtnetlink::packet_route::tc;

use super::hooks::Hook;
use super::netlink::Netlink;

/// With the priority, this is how our filter is told from anyone else's.
const HANDLE: TcHandle = TcHandle::new(0, HANDLE_MINOR);
const HANDLE_MINOR: u16 = 0x4f56;

/// Last on ingress and early on egress, as with tcx. `tc` numbers filters down from 49152.
fn priority(direction: TcAttachType) -> u16 {
    match direction {
        TcAttachType::Egress => 79,
        _ => 60_079,
    }
}

fn existing(device: &str, direction: TcAttachType) -> std::io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(device, direction, priority(direction), HANDLE, None)
}

/// Replaces our filter's program in one step, or adds the filter. True if it added.
pub fn attach(
    program: &mut SchedClassifier,
    device: &str,
    direction: TcAttachType,
) -> Result<bool> {
    let (id, is_new) = match program.attach_to_link(existing(device, direction)?) {
        Ok(id) => (id, false),
        Err(_) => {
            // If this fails for another reason than that there is one, so does the next call.
            let _ = qdisc_add_clsact(device);
            let options = TcAttachOptions::Netlink(NlOptions {
                priority: priority(direction),
                handle: HANDLE,
                ..NlOptions::default()
            });
            (
                program.attach_with_options(device, direction, options)?,
                true,
            )
        }
    };
    // Dropping the link would delete the filter.
    std::mem::forget(program.take_link(id)?);
    Ok(is_new)
}

/// Does nothing if the device or the filter is gone.
pub fn detach(ifindex: u32, direction: TcAttachType) {
    if let Ok(name) = if_indextoname(ifindex)
        && let Ok(link) = existing(&name.to_string_lossy(), direction)
    {
        let _ = link.detach();
    }
}

impl Netlink {
    /// Whether the device has our filter on that hook.
    pub(crate) async fn has_filter(&self, hook: Hook) -> bool {
        let request = self.handle.traffic_filter(hook.ifindex as i32).get();
        let (request, direction) = match hook.role.direction() {
            egress @ TcAttachType::Egress => (request.egress(), egress),
            ingress => (request.ingress(), ingress),
        };
        let filters: Vec<_> = request.execute().try_collect().await.unwrap_or_default();
        filters.iter().any(|tc::TcMessage { header, .. }| {
            header.handle.minor == HANDLE_MINOR
                && header.info >> 16 == u32::from(priority(direction))
        })
    }

    /// Deletes a device's clsact qdisc if it holds no filter. Does nothing if it has none.
    pub async fn delete_unused_clsact(&self, ifindex: u32) {
        let filters = || self.handle.traffic_filter(ifindex as i32).get();
        for request in [filters().ingress(), filters().egress()] {
            if !matches!(
                request.execute().try_collect::<Vec<_>>().await.as_deref(),
                Ok([])
            ) {
                return;
            }
        }
        let mut request = self.handle.qdisc().del(ifindex as i32);
        let message = request.message_mut();
        message.header.parent = tc::TcHandle::CLSACT;
        // The kernel refuses if the qdisc there is of another kind.
        message
            .attributes
            .push(tc::TcAttribute::Kind("clsact".into()));
        let _ = request.execute().await;
    }
}

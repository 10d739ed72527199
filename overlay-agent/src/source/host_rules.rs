//! Follows the host's own rules that bind the fast path.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::changes::{self, HostChange};
use crate::kernel::iptables::Backend;
use crate::kernel::runtime::unblock;
use crate::kernel::{nft, steering, xfrm};
use crate::model::host_rules::{HostRules, IpsecPolicy};
use crate::model::steering::Steering;

/// How often to look at what has failed, or what no event announces.
const POLL: Duration = Duration::from_millis(500);
/// How often to read, whatever the events said.
const AUDIT: Duration = Duration::from_secs(30);
/// On a host whose rules never rest, reading takes at most one part in this many.
const DUTY: u32 = 10;
const LONGEST_REST: Duration = Duration::from_secs(2);

/// Returns after the first reading. The sender is dropped only by a crash.
pub async fn follow() -> Result<watch::Receiver<HostRules>> {
    let (mut ipsec, mut marks) = (Ipsec::default(), Marks::subscribe()?);
    let (sender, receiver) = watch::channel(HostRules {
        ipsec: reading(&mut ipsec).await,
        steering: reading(&mut marks).await,
    });
    // Side by side, so that a hung iptables delays no IPsec policy.
    tokio::spawn(async move {
        tokio::join!(
            keep_current(ipsec, &sender, |rules| &mut rules.ipsec),
            keep_current(marks, &sender, |rules| &mut rules.steering),
        )
    });
    Ok(receiver)
}

trait Part {
    type Rules: PartialEq;

    async fn read(&mut self) -> Result<Self::Rules>;

    /// Ends when they may differ from the last reading.
    async fn changed(&mut self);
}

async fn reading<P: Part>(part: &mut P) -> Result<P::Rules, String> {
    part.read().await.map_err(|error| format!("{error:#}"))
}

async fn keep_current<P: Part>(
    mut part: P,
    sender: &watch::Sender<HostRules>,
    place: fn(&mut HostRules) -> &mut Result<P::Rules, String>,
) {
    loop {
        let (began, read) = (Instant::now(), reading(&mut part).await);
        let patience = if read.is_ok() { AUDIT } else { POLL };
        sender.send_if_modified(|rules| std::mem::replace(place(rules), read) != *place(rules));
        sleep((began.elapsed() * DUTY).min(LONGEST_REST)).await;
        let _ = timeout(patience, part.changed()).await;
    }
}

#[derive(Default)]
struct Ipsec(Option<xfrm::Changes>);

impl Part for Ipsec {
    type Rules = Vec<IpsecPolicy>;

    async fn read(&mut self) -> Result<Self::Rules> {
        // First, so that no change falls between the two.
        if self.0.is_none() {
            self.0 = xfrm::Changes::subscribe()?;
        }
        match self.0 {
            Some(_) => unblock(xfrm::policies).await,
            None => Ok(Vec::new()),
        }
    }

    async fn changed(&mut self) {
        match &self.0 {
            Some(changes) => changes.wait().await,
            None => std::future::pending().await,
        }
    }
}

struct Marks {
    rule_changes: BoxStream<'static, HostChange>,
    /// Of nftables, while some routing rule goes by a mark.
    generation: Option<Vec<u8>>,
}

impl Marks {
    fn subscribe() -> Result<Self> {
        Ok(Self {
            rule_changes: changes::subscribe(&changes::RULES)?
                .chain(stream::pending())
                .boxed(),
            generation: None,
        })
    }
}

impl Part for Marks {
    type Rules = Steering;

    async fn read(&mut self) -> Result<Steering> {
        while self.rule_changes.next().now_or_never().is_some() {}
        let generation = nft::generation().unwrap_or_default();
        let found = unblock(steering::read).await?;
        self.generation = (!found.rules.is_empty()).then_some(generation);
        Ok(found)
    }

    async fn changed(&mut self) {
        let Some(seen) = &self.generation else {
            self.rule_changes.next().await;
            return;
        };
        while timeout(POLL, self.rule_changes.next()).await.is_err()
            && nft::generation().unwrap_or_default() == *seen
            && Backend::legacy_having("mangle").next().is_none()
        {}
    }
}

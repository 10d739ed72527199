//! Numbered traffic that runs while a test disturbs something.

use std::thread;

use super::PATIENCE;
use crate::{Host, NumberedStream, wait_until};

pub struct Streams(Vec<(String, NumberedStream)>);

impl Streams {
    /// One each way between the hosts of each pair. Returns once packets flow.
    pub fn between(pairs: &[(&Host, &Host)]) -> Self {
        let directions = pairs
            .iter()
            .flat_map(|&(one, other)| [(one, other), (other, one)]);
        let start = |(from, to): (&Host, &Host)| {
            let before = datagrams_received(to);
            let stream = NumberedStream::start(from, to);
            let name = format!("the stream from {} to {}", from.name(), to.name());
            wait_until(&name, PATIENCE, || datagrams_received(to) > before);
            (name, stream)
        };
        Self(directions.map(start).collect())
    }

    #[track_caller]
    pub fn assert_lossless(self) {
        // Each takes a while to drain, so they all do at once.
        let finish =
            |(name, stream): (_, NumberedStream)| (name, thread::spawn(|| stream.finish()));
        for (name, finishing) in self.0.into_iter().map(finish).collect::<Vec<_>>() {
            let report = finishing.join().unwrap();
            println!("{name} sent {} packets", report.sent);
            report.assert_lossless();
        }
    }
}

fn datagrams_received(host: &Host) -> u64 {
    host.stack_counter(host.family().pick("UdpInDatagrams", "Udp6InDatagrams"))
}

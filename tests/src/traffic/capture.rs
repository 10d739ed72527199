//! Records a device's frames and has tshark decode them, as a second opinion on the wire format.

use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use crate::brief::Brief;
use crate::checks::PATIENCE;
use crate::{Daemon, Namespace};

/// dumpcap sees packets only when the kernel hands over a block of them, every 250 ms.
const FLUSH: Duration = Duration::from_millis(600);

/// A running capture. It ends by itself after two minutes or 200 MB.
pub struct Capture {
    dumpcap: Daemon,
    packets: CapturedPackets,
}

pub struct CapturedPackets {
    namespace: Namespace,
    file: String,
    is_empty: bool,
}

impl Capture {
    /// Returns once frames that match the pcap `filter` are being recorded.
    pub fn start(namespace: &Namespace, device: &str, filter: &str) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let file = format!("/run/{}.pcapng", SERIAL.fetch_add(1, Ordering::Relaxed));
        let mut command = namespace.command("dumpcap");
        command
            .args(["-q", "-i", device, "-f", filter, "-B", "32", "-w", &file])
            .args(["-a", "duration:120", "-a", "filesize:200000"]);
        let mut dumpcap = Daemon::spawn(&format!("dumpcap on {}", namespace.name()), command);
        dumpcap.wait_for_log("File: ", PATIENCE);
        let namespace = namespace.clone();
        let packets = CapturedPackets {
            namespace,
            file,
            is_empty: true,
        };
        Self { dumpcap, packets }
    }

    pub fn finish(mut self) -> CapturedPackets {
        thread::sleep(FLUSH);
        // On a busy machine it may not have had its turn to read the last block.
        self.dumpcap.wait_for_state('S');
        let status = self.dumpcap.terminate();
        assert!(status.success(), "dumpcap failed: {status}");
        self.packets.is_empty = self.dumpcap.log().contains("Packets captured: 0");
        self.packets
    }
}

impl CapturedPackets {
    /// The `fields` of each frame that matches a display filter. Port 8472 is decoded as VXLAN and
    /// checksums are verified. A field that a tunnel packet has twice reads `outer,inner`.
    pub fn fields(&self, display_filter: &str, fields: &[&str]) -> Vec<Vec<String>> {
        Brief::new(&self.namespace, "tshark")
            // It would take some random ports for protocols of their own, and find those malformed.
            .args(["udp", "tcp"].map(|layer| format!("-d{layer}.port==1024-65535,echo")))
            .args(["-n", "-r", &self.file, "-d", "udp.port==8472,vxlan"])
            .args(["-Y", display_filter, "-T", "fields"])
            .args(["ip", "udp", "tcp"].map(|layer| format!("-o{layer}.check_checksum:TRUE")))
            .args(fields.iter().flat_map(|field| ["-e", field]))
            .stdout("")
            .unwrap_or_else(|error| panic!("tshark -Y '{display_filter}': {error:#}"))
            .lines()
            .map(|line| line.split('\t').map(str::to_owned).collect())
            .collect()
    }

    pub fn count(&self, display_filter: &str) -> usize {
        self.fields(display_filter, &["frame.number"]).len()
    }

    /// Every frame is VXLAN with correct lengths and checksums, which needs
    /// [`crate::Offloads::Off`] and a capture on the sending side, ahead of GRO.
    #[track_caller]
    pub fn assert_valid_vxlan(&self) {
        assert!(!self.is_empty, "nothing was captured");
        let faulty = self.fields(
            "!vxlan || vxlan.flag_i == 0 || _ws.malformed || ip.bogus_ip_length \
             || udp.length.bad || ip.checksum.status == 0 || udp.checksum.status == 0 \
             || tcp.checksum.status == 0 || icmp.checksum.status == 0 \
             || icmpv6.checksum.status == 0 || ipv6.plen_exceeds_framing",
            &["frame.number", "frame.protocols", "_ws.expert.message"],
        );
        let first = &faulty[..faulty.len().min(5)];
        assert!(
            faulty.is_empty(),
            "{} faulty frames: {first:?}",
            faulty.len()
        );
    }
}

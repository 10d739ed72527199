//! A row says what one program must do with one frame. A table's rows run in order.

use overlay_common::outcome::{Action, Outcome};
use overlay_common::tables::Count;

use crate::frames::{Packet, Tunnel};
use crate::program::{Hook, Input, Output, Verdict};
use crate::rig::{Families, Lane, Rig};

pub struct Row {
    description: String,
    prepare: Option<fn(&Lane)>,
    input: Input,
    verdict: Verdict,
    frame: Frame,
    /// The only counter that moves, by one packet of the input's length.
    pub counter: Option<Outcome>,
    mark: Option<u32>,
}

enum Frame {
    Untouched,
    Exactly(Vec<u8>),
    /// Exact but for the outer IP id and source port, which have tests of their own.
    Tunnelled(Tunnel, Packet),
}

/// A row in which the frame goes on to the next program, untouched and uncounted.
pub fn row(description: impl Into<String>, input: Input) -> Row {
    Row {
        description: description.into(),
        prepare: None,
        input,
        verdict: Verdict::Next,
        frame: Frame::Untouched,
        counter: None,
        mark: None,
    }
}

impl Row {
    pub fn after(mut self, prepare: fn(&Lane)) -> Self {
        self.prepare = Some(prepare);
        self
    }

    pub fn with_mark(mut self, mark: u32) -> Self {
        self.input.mark = mark;
        self
    }

    pub fn with_gso_size(mut self, size: usize) -> Self {
        self.input.gso_size = size as u32;
        self
    }

    pub fn leaves_mark(mut self, mark: u32) -> Self {
        self.mark = Some(mark);
        self
    }

    /// The frame goes on untouched. XDP leaves the counting to TC, which sees it next.
    pub fn gets_handed_on(mut self, reason: Outcome) -> Self {
        assert!(matches!(reason.action(), Action::Kernel | Action::Note));
        self.counter = Some(reason).filter(|_| self.input.hook != Hook::Xdp);
        self
    }

    pub fn gets_dropped(mut self, reason: Outcome) -> Self {
        assert_eq!(reason.action(), Action::Drop);
        (self.verdict, self.counter) = (Verdict::Drop, Some(reason));
        self
    }

    pub fn gets_tunnelled(mut self, tunnel: Tunnel, inner: Packet) -> Self {
        (self.verdict, self.counter) = (Verdict::Redirect, Some(Outcome::Encap));
        self.frame = Frame::Tunnelled(tunnel, inner);
        self
    }

    pub fn becomes(mut self, verdict: Verdict, frame: Vec<u8>, counter: Option<Outcome>) -> Self {
        (self.verdict, self.frame, self.counter) = (verdict, Frame::Exactly(frame), counter);
        self
    }

    /// How `output` differs from what the row asks for.
    fn faults(&self, output: &Output) -> Vec<String> {
        let frame = match &self.frame {
            Frame::Untouched => self.input.frame.clone(),
            Frame::Exactly(frame) => frame.clone(),
            Frame::Tunnelled(tunnel, inner) => tunnel.as_chosen_in(&output.frame).frame(inner),
        };
        let bytes = self.input.frame.len() as u64;
        let counted = Vec::from_iter(self.counter.map(|name| (name, Count { packets: 1, bytes })));
        let mut faults = Vec::new();
        if output.verdict != self.verdict {
            faults.push(format!("{:?}, not {:?}", output.verdict, self.verdict));
        }
        if output.counted != counted {
            faults.push(format!("counted {:?}, not {counted:?}", output.counted));
        }
        if output.frame != frame {
            faults.push(format!(
                "left {}\n    not {}",
                hex(&output.frame),
                hex(&frame)
            ));
        }
        if let Some(mark) = self.mark.filter(|&mark| mark != output.mark) {
            faults.push(format!("left the mark {:#x}, not {mark:#x}", output.mark));
        }
        faults
    }
}

/// Runs every row in each pair of families, and then fails with all that went wrong.
pub fn check(rig: &Rig, families: &'static [Families], table: impl Fn(&Lane) -> Vec<Row>) {
    let mut report = String::new();
    for lane in rig.lanes(families) {
        rig.forget_flows();
        let rows = table(&lane);
        assert!(!rows.is_empty());
        for row in rows {
            if let Some(prepare) = row.prepare {
                prepare(&lane);
            }
            for fault in row.faults(&rig.run(&row.input)) {
                let (pods, underlay, description) = (lane.pods, lane.underlay, &row.description);
                report += &format!("\n{pods:?} over {underlay:?}, {description}:\n   {fault}");
            }
        }
    }
    assert!(report.is_empty(), "{report}");
}

fn hex(frame: &[u8]) -> String {
    let shown: String = frame
        .iter()
        .take(160)
        .map(|byte| format!("{byte:02x}"))
        .collect();
    format!("{shown} ({} bytes)", frame.len())
}

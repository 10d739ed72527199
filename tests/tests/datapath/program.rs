//! Runs one frame through a pinned program.

use aya::programs::{SchedClassifier, TestRun, TestRunOptions, TestRunResult, Xdp};
use aya_obj::programs::XdpAttachType;
use overlay_common::outcome::Outcome;
use overlay_common::tables::Count;

use crate::maps::tables_directory;

// The fields that we set in `struct __sk_buff`, counted in words.
const MARK: usize = 2;
pub const IFINDEX: usize = 10;
const GSO_SIZE: usize = 44;

/// A program, and the device that it sees the frame on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Pod { ifindex: u32 },
    Stack { ifindex: u32 },
    NicExit,
    Wire,
    SecondWire,
    Xdp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// `TC_ACT_UNSPEC`, after which the hook's next program runs, or `XDP_PASS`.
    Next,
    Redirect,
    Drop,
    Other(u32),
}

#[derive(Clone, Debug)]
pub struct Input {
    pub hook: Hook,
    pub frame: Vec<u8>,
    pub mark: u32,
    pub gso_size: u32,
}

impl Hook {
    pub fn gets(self, frame: Vec<u8>) -> Input {
        Input {
            hook: self,
            frame,
            mark: 0,
            gso_size: 0,
        }
    }
}

#[derive(Debug)]
pub struct Output {
    pub verdict: Verdict,
    pub frame: Vec<u8>,
    pub mark: u32,
    pub counted: Vec<(Outcome, Count)>,
}

/// The verdict, the frame and the mark that a program leaves.
type Left = (Verdict, Vec<u8>, u32);

pub fn run_tc(name: &str, ifindex: u32, input: &Input) -> Left {
    let mut context = [0; GSO_SIZE + 1];
    (context[MARK], context[IFINDEX], context[GSO_SIZE]) = (input.mark, ifindex, input.gso_size);
    let program = SchedClassifier::from_pin(tables_directory().join(name)).expect(name);
    let (code, frame, context) = test_run(&program, &input.frame, &context);
    let verdict = match code.cast_signed() {
        -1 => Verdict::Next,
        2 => Verdict::Drop,
        7 => Verdict::Redirect,
        _ => Verdict::Other(code),
    };
    (verdict, frame, context[MARK])
}

pub fn run_xdp(ifindex: u32, input: &Input) -> Left {
    // `struct xdp_md`: data, data_end, data_meta, ingress_ifindex, rx_queue_index, egress_ifindex.
    let context = [0, input.frame.len() as u32, 0, ifindex, 0, 0];
    let path = tables_directory().join("overlay_xdp");
    let program = Xdp::from_pin(path, XdpAttachType::Interface).expect("overlay_xdp");
    let (code, frame, _) = test_run(&program, &input.frame, &context);
    let verdict = match code {
        1 => Verdict::Drop,
        2 => Verdict::Next,
        _ => Verdict::Other(code),
    };
    (verdict, frame, 0)
}

fn test_run<P>(program: &P, frame: &[u8], context: &[u32]) -> (u32, Vec<u8>, Vec<u32>)
where
    P: for<'a> TestRun<Opts<'a> = TestRunOptions<'a>, Result = TestRunResult>,
{
    let context: Vec<u8> = context.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let (mut frame_out, mut context_out) = (vec![0; frame.len() + 256], [0; 256]);
    let result = program.test_run(TestRunOptions {
        data_in: Some(frame),
        data_out: Some(&mut frame_out),
        ctx_in: Some(&context),
        ctx_out: Some(&mut context_out),
        ..TestRunOptions::new()
    });
    let result = result.unwrap_or_else(|error| panic!("cannot run {frame:02x?}: {error:?}"));
    frame_out.truncate(result.data_size_out as usize);
    let words = context_out
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u32::from_ne_bytes);
    (result.return_value, frame_out, words.collect())
}

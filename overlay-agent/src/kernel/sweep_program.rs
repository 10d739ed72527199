//! Runs the program that makes those writes to the flow maps which race with packets.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use aya::Pod;
use aya::programs::{ProgramInfo, SchedClassifier, TestRun, TestRunOptions};
use overlay_common::address::Address;
use overlay_common::flows::FlowKey;
use overlay_common::sweep::{BATCH, DONE, PROGRAM, Request};

use super::hooks::Role;

pub struct SweepProgram(SchedClassifier);

impl SweepProgram {
    /// `None` unless it was loaded together with the pinned program that records flows. A release
    /// that has no such program renews entries unguarded, and leaves a later release's pin behind.
    pub fn open(tables_directory: &Path) -> Option<Self> {
        let program = SchedClassifier::from_pin(tables_directory.join(PROGRAM)).ok()?;
        let recorder = ProgramInfo::from_pin(tables_directory.join(Role::Stack.program())).ok()?;
        // The programs of one load share their BTF.
        (program.info().ok()?.btf_id() == recorder.btf_id()).then_some(Self(program))
    }

    /// Removes each of the flows whose stamp is still before `cutoff`.
    pub fn remove_if_before<A: Address>(&self, keys: &[FlowKey<A>], cutoff: u64) -> Result<()>
    where
        FlowKey<A>: Pod,
    {
        let request = Request {
            verb: match A::IS_V6 {
                true => Request::REMOVE_V6,
                false => Request::REMOVE_V4,
            },
            time: cutoff,
            ..Request::default()
        };
        keys.chunks(BATCH)
            .try_for_each(|batch| self.run(request, bytes_of(batch)))
    }

    /// Makes a slot of `spills` at least `time`.
    pub fn spill(&self, slot: u32, time: u64) -> Result<()> {
        let request = Request {
            verb: Request::SPILL,
            slot,
            time,
            ..Request::default()
        };
        self.run(request, &[])
    }

    fn run(&self, request: Request, keys: &[u8]) -> Result<()> {
        let input = [bytes_of(&[request]), keys].concat();
        let result = run(&self.0, PROGRAM, &input)?;
        ensure!(result == DONE, "{PROGRAM} refused {request:?}");
        Ok(())
    }
}

/// Runs a program on `input` in place of a packet.
pub(super) fn run(program: &SchedClassifier, name: &str, input: &[u8]) -> Result<u32> {
    let options = TestRunOptions {
        data_in: Some(input),
        ..TestRunOptions::new()
    };
    let result = program.test_run(options);
    Ok((result.with_context(|| format!("cannot run the eBPF program {name}"))?).return_value)
}

pub fn bytes_of<T: Pod>(values: &[T]) -> &[u8] {
    // SAFETY: the length is the slice's, and the types that go in maps have no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

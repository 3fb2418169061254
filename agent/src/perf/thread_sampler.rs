//! Takes an occasional sample of one running thread, wherever it runs.

use std::io;

use fleetprof_core::batch::Tid;
use fleetprof_core::plan::{SamplingOptions, StackMode};
use fleetprof_stacks::{Record, RecordKind, StackSample};
use perf_event::Sampler;

use super::denied::is_denial;
use super::events::EventEncoding;
use super::group::{EventAttr, SampleLayout, SamplePurpose, builder_for};
use super::records::{ParsedRecord, parse};

/// It holds one sample, and the kernel drops the later ones until that is taken.
const RING_BYTES: usize = 64 << 10;
const STACK_BYTES: u32 = 60 << 10;

/// Short enough to catch a thread that spends most of its time in the kernel, or gets little CPU.
const PERIOD_NS: u64 = 500_000;

pub struct ThreadSampler {
    ring: Sampler,
    layout: Option<SampleLayout>,
}

impl ThreadSampler {
    pub fn open(tid: Tid) -> io::Result<Self> {
        let open = |sees_kernel: bool| {
            let mut builder = builder_for(&EventEncoding::software(0));
            builder.exclude_kernel(!sees_kernel).sample_period(PERIOD_NS).enabled(true);
            let options = SamplingOptions {
                stacks: StackMode::Dwarf,
                stack_bytes: STACK_BYTES,
                ..Default::default()
            };
            let EventAttr { mut builder, layout, .. } =
                EventAttr::sampled(builder, SamplePurpose::Event(0), options);
            let event = builder.exclude_callchain_kernel(true).observe_pid(tid.0).build()?;
            io::Result::Ok((event, layout))
        };
        let (event, layout) =
            open(true).or_else(|error| if is_denial(&error) { open(false) } else { Err(error) })?;
        // The kernel's error for too much locked memory would read as a denial.
        let ring = event.sampled(RING_BYTES).map_err(|_| io::ErrorKind::OutOfMemory)?;
        Ok(Self { ring, layout })
    }

    /// The first sample since the last call. It has only the user stack.
    pub fn take(&mut self) -> Option<Box<StackSample>> {
        loop {
            let record = self.ring.next_record()?;
            let parsed =
                parse(record.ty(), record.misc(), &record.to_contiguous(), 0, |_| self.layout);
            if let Some(ParsedRecord::Record(Record {
                kind: RecordKind::Sample(mut sample), ..
            })) = parsed
            {
                sample.kernel_chain.clear();
                return Some(sample);
            }
        }
    }
}

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::batch::*;
use crate::time::Span;

fn batch(seed: u64) -> Batch {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut batch = Batch {
        events: vec!["cpu-clock".into()],
        modules: vec![Module::Opaque("[kernel]".into())],
        frames: vec![Frame { module: 0, offset: FileOffset(u64::MAX) }],
        stacks: StackStatus::ALL
            .map(Caller::None)
            .into_iter()
            .chain([u32::MAX, 0, 1].map(Caller::Node))
            .map(|caller| StackNode { caller, frame: 0 })
            .collect(),
        threads: vec![Thread {
            pid: Pid(1),
            tid: Tid(-1),
            process: Some("é".into()),
            name: None,
            container: None,
            pod: random.bool().then(|| "ns/pod".into()),
            rank: random.bool().then(|| random.u32(..)),
        }],
        ..Batch::default()
    };
    batch.account.covered.push(Span::new(NodeTime(1), NodeTime(2)));
    let (span, count) =
        (batch.account.covered[0], Count { value: 1, enabled_ns: 3, running_ns: 2 });
    batch.readings.push(Reading { event: 4, span, count, rank: random.bool().then_some(7) });
    batch.arrivals.push(Arrival { rank: Some(Rank { number: 7, size: None }), at: span.start });
    batch.vacated_at = random.bool().then_some(span.end);
    batch.occupancies.push(Occupancy { process: None, span, ns_by_threads: vec![0, 1] });
    batch.account.losses.push((Loss::Ring, 3));
    for _ in 0..random.usize(..300) {
        batch.samples.push(Sample {
            time: NodeTime(random.i64(0..1 << 55)),
            cpu: random.u16(..5),
            thread: random.u32(..),
            event: random.u32(..),
            weight: random.u64(..),
            stack: random.u32(..),
            running: random.u16(..) * (seed % 2) as u16,
        });
    }
    let markers = &mut batch.markers;
    for _ in 0..random.usize(..3) * 20 {
        let frame = random.bool().then(|| (random.u32(..), random.u64(..)));
        let task = random.bool().then(|| random.u32(..));
        markers.tags.push(Tag { is_resumed: random.bool(), frame, task });
        markers.regions.push(Region {
            label: random.u32(..),
            number: random.u64(..),
            pid: Pid(random.i32(..)),
            tid: Tid(random.i32(..)),
            span: Span::new(NodeTime(random.i64(..)), NodeTime(random.i64(..))),
            is_counted: random.bool(),
        });
        markers.labels.push(Label { kind: RegionKind::Task, domain: None, name: "é".into() });
        markers.buckets.push(Bucket { label: 1, durations: Durations::one(random.u64(..)) });
        markers.gating.standby.push(span);
    }
    batch
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn round_trips_but_for_the_stated_rounding(seed: u64) {
        let original = batch(seed);
        let mut decoded = Batch::decode(&original.encode().unwrap()).unwrap();
        for (got, sent) in decoded.samples.iter_mut().zip(&original.samples) {
            prop_assert!(got.time.0.abs_diff(sent.time.0) <= TIME_ROUNDING.as_nanos() as u64);
            got.time = sent.time;
        }
        prop_assert_eq!(decoded, original);
    }

    #[test]
    fn a_batch_with_any_one_section_replaced_is_refused_or_reads_back_the_same(
        seed: u64,
        place: prop::sample::Index,
        content in prop::collection::vec(0..4u8, 0..12),
    ) {
        let bytes = batch(seed).encode().unwrap();
        let mut sections = Sections::open(&bytes).unwrap();
        let (section, _) = sections.0.remove(place.index(sections.0.len()));
        sections.put_bytes(section, &content).unwrap();
        if let Ok(decoded) = Batch::decode(&sections.close()) {
            prop_assert_eq!(Batch::decode(&decoded.encode().unwrap()).unwrap(), decoded);
        }
    }
}

#[test]
fn a_small_batch_cannot_unpack_to_a_large_one() {
    let threads = [wire::encode(&5_000_000u64), vec![0; 25_000_000]].concat();
    let zeroes = vec![0; UNPACKED_BYTES / 2 + 1];
    let bombs: [&[_]; 2] = [
        &[(Section::Threads, &threads)],
        &[(Section::Events, &zeroes), (Section::Frames, &zeroes)],
    ];
    for bomb in bombs {
        let mut sections = Sections(Vec::new());
        bomb.iter().for_each(|(name, bytes)| sections.put_bytes(*name, bytes).unwrap());
        let bytes = sections.close();
        assert!(bytes.len() < 100_000);
        assert_eq!(Batch::decode(&bytes).unwrap_err().to_string(), too_large());
    }
}

#[test]
fn every_flipped_byte_and_every_cut_is_noticed() {
    let bytes = batch(7).encode().unwrap();
    for place in 0..bytes.len() {
        let mut damaged = bytes.clone();
        damaged[place] ^= 0x40;
        assert!(Batch::decode(&damaged).is_err());
        assert!(Batch::decode(&bytes[..place]).is_err());
    }
}

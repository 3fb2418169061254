//! One segment's dictionaries, and the batch that is being filled.

use fleetprof_shared::batch::{
    Batch, Caller, Frame, Sample, StackNode, StackStatus, Tag, Thread, Tid,
};
use rustc_hash::FxHashMap;

use super::address_space::Place;
use super::modules::{ModuleId, Modules};
use super::process::Process;

#[derive(Default)]
pub struct Interner {
    batch: Batch,
    events: FxHashMap<u32, u32>,
    modules: FxHashMap<ModuleId, u32>,
    frames: FxHashMap<Place, u32>,
    /// By caller and frame.
    nodes: FxHashMap<(Caller, u32), u32>,
    /// The node of each list of callers, by its fingerprint. It spares a cache miss at each frame.
    callers: FxHashMap<[u64; 2], u32>,
    keys: FingerprintKeys,
    threads: FxHashMap<Tid, (Thread, u32)>,
    thread_count: u32,
}

/// Random, so that no program can make two of its stacks collide.
struct FingerprintKeys([[u64; 2]; 2]);

impl Default for FingerprintKeys {
    fn default() -> Self {
        Self([(); 2].map(|()| [fastrand::u64(..), fastrand::u64(..)]))
    }
}

impl FingerprintKeys {
    /// Two independent hashes, each of which folds a 128-bit product at every frame.
    fn fingerprint(&self, places: &[Place], status: StackStatus) -> [u64; 2] {
        self.0.map(|[one, other]| {
            places.iter().fold((status as u64).wrapping_mul(other), |hash, place| {
                let product = u128::from(hash ^ place.offset.0 ^ one)
                    * u128::from(place.module.number() ^ other);
                product as u64 ^ (product >> 64) as u64
            })
        })
    }
}

impl Interner {
    pub fn event(&mut self, place: u32, name: &str) -> u32 {
        let next = self.events.len() as u32;
        *self.events.entry(place).or_insert_with(|| {
            self.batch.events.push(name.to_owned());
            next
        })
    }

    /// `name` is one that the program gave, and comes before the kernel's.
    pub fn thread(&mut self, tid: Tid, name: Option<&str>, process: &Process) -> u32 {
        let (residence, rank) = (process.residence.as_ref(), process.rank.map(|rank| rank.number));
        let names = [
            process.name.as_deref(),
            name.or_else(|| process.thread_name(tid)),
            residence.and_then(|it| it.container.as_deref()),
            residence.and_then(|it| it.pod.as_deref()),
        ];
        if let Some((known, id)) = self.threads.get(&tid)
            && (known.pid, known.rank) == (process.pid, rank)
            && [&known.process, &known.name, &known.container, &known.pod].map(Option::as_deref)
                == names
        {
            return *id;
        }
        let [process_name, name, container, pod] = names.map(|name| name.map(str::to_owned));
        let thread =
            Thread { pid: process.pid, tid, process: process_name, name, container, pod, rank };
        self.batch.threads.push(thread.clone());
        self.threads.insert(tid, (thread, self.thread_count));
        self.thread_count += 1;
        self.thread_count - 1
    }

    /// `places` run from the innermost frame outwards, and must not be empty.
    pub fn stack(&mut self, places: &[Place], status: StackStatus, modules: &mut Modules) -> u32 {
        let (leaf, callers) = places.split_first().expect("a stack has at least one frame");
        let fingerprint = self.keys.fingerprint(callers, status);
        let caller =
            self.callers.get(&fingerprint).copied().map(Caller::Node).unwrap_or_else(|| {
                let call = |caller, place: &Place| Caller::Node(self.node(caller, *place, modules));
                let caller = callers.iter().rev().fold(Caller::None(status), call);
                if let Caller::Node(id) = caller {
                    self.callers.insert(fingerprint, id);
                }
                caller
            });
        self.node(caller, *leaf, modules)
    }

    fn node(&mut self, caller: Caller, place: Place, modules: &mut Modules) -> u32 {
        let (next_node, next_frame, next_module) =
            (self.nodes.len(), self.frames.len(), self.modules.len());
        let frame = *self.frames.entry(place).or_insert_with(|| {
            let module = *self.modules.entry(place.module).or_insert_with(|| {
                self.batch.modules.push(modules.describe(place.module));
                next_module as u32
            });
            self.batch.frames.push(Frame { module, offset: place.offset });
            next_frame as u32
        });
        *self.nodes.entry((caller, frame)).or_insert_with(|| {
            self.batch.stacks.push(StackNode { caller, frame });
            next_node as u32
        })
    }

    pub fn add_sample(&mut self, sample: Sample, tag: Tag) {
        if tag != Tag::default() {
            self.batch.markers.tags.resize(self.batch.samples.len(), Tag::default());
            self.batch.markers.tags.push(tag);
        }
        self.batch.samples.push(sample);
    }

    pub fn waiting_samples(&self) -> usize {
        self.batch.samples.len()
    }

    pub fn entries(&self) -> usize {
        self.nodes.len() + self.frames.len() + self.thread_count as usize
    }

    pub fn take_batch(&mut self) -> Batch {
        std::mem::take(&mut self.batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stacks::modules::{KERNEL, UNKNOWN};

    #[test]
    fn each_stack_reads_back_as_it_was_given_and_has_one_id() {
        let (mut interner, mut modules) = (Interner::default(), Modules::default());
        let (mut random, mut ids) = (fastrand::Rng::with_seed(1), FxHashMap::default());
        for _ in 0..5000 {
            let status = StackStatus::ALL[random.usize(..3)];
            let places =
                Vec::from_iter((0..random.usize(1..5)).map(|_| {
                    Place::new([KERNEL, UNKNOWN][random.usize(..2)].module, random.u64(..3))
                }));
            let id = interner.stack(&places, status, &mut modules);
            let mut at = Caller::Node(id);
            for place in &places {
                let Caller::Node(node) = at else { panic!("{places:?} is cut short") };
                let StackNode { caller, frame } = interner.batch.stacks[node as usize];
                assert_eq!(frame, interner.frames[place]);
                at = caller;
            }
            assert_eq!(at, Caller::None(status));
            assert_eq!(*ids.entry((places, status)).or_insert(id), id);
        }
    }
}

//! Stacks as lists of functions, named so that they mean the same on every member.

use rustc_hash::{FxHashMap, FxHashSet};

use super::waiting::{Runtime, runtimes};
use crate::Text;
use crate::samples::{Names, Pattern, Stacks, is_system};
use crate::tables::{FrameRow, is_unnamed};

pub struct Function {
    /// `None` for code that has no name or lasting address.
    pub name: Option<Text>,
    pub module: Text,
    /// Named, not inlined, and not the kernel's, libc's or libm's: what a programmer would look for.
    pub is_own: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Work,
    Waiting(Runtime),
    Hidden,
}

pub struct Functions {
    pub all: Vec<Function>,
    /// By stack.
    pub activities: Vec<Activity>,
    /// Where each stack's functions begin in `listed`, and then where the last one's end.
    bounds: Vec<usize>,
    listed: Vec<u32>,
}

impl Functions {
    pub fn new(stacks: &Stacks, waiting: &[Pattern], hides_kernel: bool) -> Self {
        let mut builds = FxHashMap::<_, FxHashSet<_>>::default();
        for frame in &stacks.frames {
            builds.entry(&frame.module).or_default().insert(&frame.build_id);
        }
        let (mut names, mut all) = (Names::default(), Vec::<Function>::new());
        // A function is known by its name alone, since its binary's may differ between members.
        let of_frames = Vec::from_iter(stacks.frames.iter().map(|frame: &FrameRow| {
            // Offsets, and what was inlined, differ between builds.
            let is_one_build = builds[&frame.module].len() == 1;
            let is_opaque = frame.module.starts_with('[') && frame.function == frame.module;
            let is_named = !is_opaque && !is_unnamed(&frame.function, &frame.module);
            let lasts = is_named || (is_one_build && !frame.module.starts_with('['));
            (is_one_build || !frame.inlined).then(|| {
                let number = names.number(if lasts { &frame.function } else { &frame.module });
                if number == all.len() {
                    let name = lasts.then(|| frame.function.clone());
                    all.push(Function { name, module: frame.module.clone(), is_own: false });
                }
                all[number].is_own |= is_named && !frame.inlined && !is_common(frame);
                number as u32
            })
        }));
        let (mut bounds, mut listed) = (vec![0], Vec::new());
        let mut last_seen_in = vec![usize::MAX; all.len()];
        for stack in 0..stacks.count() {
            let functions = stacks.places(stack).iter().filter_map(|it| of_frames[*it as usize]);
            // A function that recurs counts once.
            listed.extend(
                functions.filter(|it| {
                    std::mem::replace(&mut last_seen_in[*it as usize], stack) != stack
                }),
            );
            bounds.push(listed.len());
        }
        let is_in_kernel =
            |stack| stacks.frames_of(stack).next().is_some_and(FrameRow::is_in_kernel);
        let activity = |(stack, runtime): (usize, Option<Runtime>)| match runtime {
            _ if hides_kernel && is_in_kernel(stack) => Activity::Hidden,
            Some(runtime) => Activity::Waiting(runtime),
            None => Activity::Work,
        };
        let activities = runtimes(stacks, waiting).into_iter().enumerate().map(activity).collect();
        Self { all, activities, bounds, listed }
    }

    /// Innermost first.
    #[inline]
    pub fn of(&self, stack: u32) -> &[u32] {
        &self.listed[self.bounds[stack as usize]..self.bounds[stack as usize + 1]]
    }

    /// The innermost of the program's own functions, or failing that of any.
    pub fn site(&self, stack: u32) -> Option<u32> {
        let all = self.of(stack);
        all.iter().find(|it| self.get(**it).is_own).or(all.first()).copied()
    }

    pub fn get(&self, function: u32) -> &Function {
        &self.all[function as usize]
    }

    /// Its name, or else its module's.
    pub fn title(&self, function: u32) -> Text {
        let function = self.get(function);
        function.name.clone().unwrap_or_else(|| function.module.clone())
    }
}

fn is_common(frame: &FrameRow) -> bool {
    is_system(frame)
        || &*frame.function == "_start"
        || ["libm.", "libm-", "libmvec"].iter().any(|it| frame.module.starts_with(it))
}

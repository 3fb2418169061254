//! Some thousands of samples, by column.

use std::ops::{Index, IndexMut};

/// A null, or the value of a column that the result is too old to have.
pub const NULL: i64 = i64::MIN;

macro_rules! fields {
    ($($(#[$doc:meta])* $field:ident = $column:literal $kind:ident,)*) => {
        /// A column of `samples`. Text comes as a number, for `Samples::text`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Field {
            $($(#[$doc])* $field,)*
        }

        const FIELDS: usize = [$($column),*].len();

        impl Field {
            pub const ALL: [Self; FIELDS] = [$(Self::$field),*];

            pub fn column(self) -> &'static str {
                [$($column),*][self as usize]
            }

            pub fn is_text(self) -> bool {
                [$(stringify!($kind)),*][self as usize] == "text"
            }
        }
    };
}

fields! {
    /// A place in `Samples::nodes`.
    Node = "node" text,
    Time = "time_ns" number,
    Pid = "pid" number,
    Tid = "tid" number,
    Cpu = "cpu" number,
    Process = "process" text,
    Thread = "thread" text,
    Rank = "rank" number,
    Container = "container" text,
    Pod = "pod" text,
    Event = "event" text,
    /// That of a wait is cut to the filter's time.
    Weight = "weight" number,
    /// A place in `Samples::stacks`, which need not be the `stack_id`.
    Stack = "stack_id" number,
    Function = "function" text,
    Module = "module" text,
    OuterFunction = "outer_function" text,
    Wait = "wait" text,
    RunningThreads = "running_threads" number,
    Frame = "frame" text,
    FrameRegion = "frame_region_id" number,
    Task = "task" text,
    TaskDomain = "task_domain" text,
}

/// A field that was not asked for may be empty.
#[derive(Default)]
pub struct Batch {
    pub(super) rows: usize,
    columns: [Vec<i64>; FIELDS],
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn retain(&mut self, kept: &[bool]) {
        if kept.contains(&false) {
            for column in &mut self.columns {
                let mut kept = kept.iter();
                column.retain(|_| kept.next() == Some(&true));
            }
            self.rows = kept.iter().filter(|is_kept| **is_kept).count();
        }
    }
}

impl Index<Field> for Batch {
    type Output = Vec<i64>;

    #[inline]
    fn index(&self, field: Field) -> &Vec<i64> {
        &self.columns[field as usize]
    }
}

impl IndexMut<Field> for Batch {
    fn index_mut(&mut self, field: Field) -> &mut Vec<i64> {
        &mut self.columns[field as usize]
    }
}

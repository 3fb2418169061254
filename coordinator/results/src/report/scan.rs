//! One pass over the samples, which adds them up in every way that the report needs.

use anyhow::Result;

use super::Inlined;
use crate::Text;
use crate::samples::{Field, NULL, Samples, Sum};
use crate::tables::{EventRow, OFF_CPU, WAIT_EVENTS};

pub struct Point {
    pub event: Text,
    /// The function, its module and the node.
    pub names: [Text; 3],
    /// Zero if that was not followed.
    pub running_threads: i64,
    pub sum: Sum,
}

pub struct Wait {
    pub node: Text,
    /// Time in the run queue is a kind here.
    pub kind: Text,
    /// A place in `Samples::stacks`.
    pub stack: usize,
    pub sum: Sum,
}

#[derive(Default)]
pub struct Sums {
    pub points: Vec<Point>,
    pub waits: Vec<Wait>,
}

impl Sums {
    pub fn of(samples: &Samples, inlined: Inlined, events: &[EventRow]) -> Result<Self> {
        let of_points =
            [Field::Event, Field::Node, inlined.field(), Field::Module, Field::RunningThreads];
        let has_waits = events.iter().any(|row| &*row.event == OFF_CPU);
        let of_waits: &[_] = if has_waits { &[Field::Wait, Field::Stack] } else { &[] };
        let waits = WAIT_EVENTS.map(|event| samples.number(event));
        let sums = samples.sum_scaled(&[&of_points, of_waits].concat(), |batch, row| {
            let key @ [event, node, ..] = of_points.map(|field| batch[field][row]);
            match waits.contains(&event) {
                true => has_waits
                    .then(|| [event, node, batch[Field::Wait][row], batch[Field::Stack][row], 0]),
                false => Some(key),
            }
        })?;
        let (mut this, text) = (Self::default(), |it| samples.text(it).unwrap_or_default());
        for ([event, node, first, second, threads], sum) in sums {
            let node = samples.nodes[node as usize].node.clone();
            if waits.contains(&event) {
                let kind = text(if first == NULL { event } else { first });
                this.waits.push(Wait { node, kind, stack: second as usize, sum });
            } else {
                let (event, names) = (text(event), [text(first), text(second), node]);
                this.points.push(Point { event, names, running_threads: threads.max(0), sum });
            }
        }
        Ok(this)
    }

    pub fn samples(&self) -> i64 {
        let sums = self.points.iter().map(|it| it.sum).chain(self.waits.iter().map(|it| it.sum));
        sums.map(|sum| sum.samples).sum()
    }
}

//! The events that are open on a recording's subjects.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use fleetprof_shared::batch::Count;
use fleetprof_shared::threads::lock;
use perf_event::events::Software;
use perf_event::{Builder, Counter, ReadFormat};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::{IntegerSetter, Opcode, ioctl, opcode};

use super::rings::Layouts;
use super::{Channel, Duty, EventGroup, Rings, Subject, descriptor, dummy};
use crate::events::Uprobes;

/// Far longer than a record stays in a ring.
const RETIREMENT: Duration = Duration::from_secs(60);

const SET_OUTPUT: Opcode = opcode::none(b'$', 5);

/// Which of the events that can be disabled are enabled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Setting {
    pub is_sampling: bool,
    pub gear: usize,
}

impl Setting {
    /// `None` for those that are never disabled.
    fn enables(self, duty: Duty) -> Option<bool> {
        match duty {
            Duty::Sideband | Duty::Count | Duty::CountPerCpu => None,
            Duty::WaitStacks { gear } => Some(self.is_sampling && gear == self.gear),
            Duty::Samples | Duty::Switches | Duty::Wakeups | Duty::AllWakeups => {
                Some(self.is_sampling)
            }
        }
    }
}

/// By the place of the event.
pub type Counts = BTreeMap<usize, Count>;

/// What the kernel has counted since the events were opened.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub counts: Counts,
    /// The same, by the rank of the process that the events were opened on.
    pub by_rank: BTreeMap<Option<u32>, Counts>,
    /// By CPU and ring.
    pub lost: BTreeMap<(u16, Channel), u64>,
}

/// What must outlive the events. It is dropped in this order.
#[derive(Default)]
pub struct Backing {
    /// Closing the last event of a tracepoint is slow, so these stay until the real ones are open.
    pub trials: Vec<Counter>,
    pub anchors: Vec<Counter>,
    pub uprobes: Option<Uprobes>,
}

/// One group on one subject, and perhaps one CPU.
struct Source {
    group: usize,
    cpu: Option<u16>,
    events: Vec<Counter>,
    owner: Owner,
}

#[derive(Clone, Copy, Default)]
struct Owner {
    rank: Option<u32>,
    /// Tells apart the events of several cgroups on one CPU.
    set: u32,
}

pub struct Sources {
    groups: Vec<EventGroup>,
    outlets: BTreeMap<(u16, Channel), OwnedFd>,
    layouts: Layouts,
    /// All of one thread, or of one CPU, beginning with sideband.
    open: Vec<Vec<Source>>,
    closed: Totals,
    /// The IDs of closed events, whose samples may still be in the rings.
    retired: VecDeque<(Instant, u64)>,
    setting: Setting,
    previous: Setting,
    /// Whether events pass to child processes. Before Linux 5.13 they do even if that is unwanted.
    pub reaches_children: bool,
    pub backing: Backing,
}

impl Sources {
    pub fn new(
        mut groups: Vec<EventGroup>,
        backing: Backing,
        rings: &Rings,
        follow_children: bool,
    ) -> io::Result<Self> {
        // It came with Linux 6.0.
        if dummy().read_format(ReadFormat::LOST).build().is_ok() {
            let format =
                ReadFormat::LOST | ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING;
            let members = groups.iter_mut().flat_map(|group| &mut group.members);
            members.for_each(|member| _ = member.builder.read_format(format));
        }
        Ok(Self {
            groups,
            outlets: rings.outlets()?,
            layouts: rings.layouts(),
            open: Vec::new(),
            closed: Totals::default(),
            retired: VecDeque::new(),
            setting: Setting::default(),
            previous: Setting::default(),
            reaches_children: follow_children
                || dummy().inherit(true).inherit_thread(true).build().is_err(),
            backing,
        })
    }

    /// Each group's place, with each CPU that it needs for a thread.
    fn placements(&self) -> Vec<(usize, Option<u16>)> {
        let cpus = || self.outlets.keys().filter(|key| key.1 == Channel::Sideband).map(|key| key.0);
        let place = |(index, group): (usize, &EventGroup)| match group.duty {
            Duty::Count => vec![(index, None)],
            Duty::AllWakeups => Vec::new(),
            _ => cpus().filter(|cpu| group.is_on(*cpu)).map(|cpu| (index, Some(cpu))).collect(),
        };
        self.groups.iter().enumerate().flat_map(place).collect()
    }

    /// What [`Self::add`] takes for one thread.
    pub fn descriptors_each(&self) -> usize {
        self.placements().iter().map(|(group, _)| self.groups[*group].members.len()).sum()
    }

    pub fn has_counters(&self) -> bool {
        self.groups.iter().any(|group| group.duty == Duty::Count)
    }

    /// For a thread or a command.
    pub fn add(&mut self, subject: Subject<'_>, rank: Option<u32>) -> io::Result<()> {
        let run = if let Subject::Command(_, run) = subject { run } else { 0 };
        let mut placements = self.placements();
        placements.retain(|(group, _)| self.groups[*group].run == run);
        self.add_all(subject, placements, Owner { rank, set: 0 })
    }

    /// For a target on threads: what is on CPUs all the same.
    pub fn add_node_wide(&mut self, cpus: &[u16]) -> io::Result<()> {
        let found = self.groups.iter().position(|group| group.duty == Duty::AllWakeups);
        let on_each = |group| cpus.iter().map(|cpu| (group, Some(*cpu))).collect();
        found.map_or(Ok(()), |group| {
            self.add_all(Subject::Machine, on_each(group), Owner::default())
        })
    }

    /// For a cgroup or the machine.
    pub fn add_on(&mut self, subject: Subject<'_>, set: u32, cpu: u16) -> io::Result<()> {
        let here = self.groups.iter().enumerate().filter(|(_, group)| group.is_on(cpu));
        let placements = here.map(|(group, _)| (group, Some(cpu))).collect();
        self.add_all(subject, placements, Owner { rank: None, set })
    }

    fn add_all(
        &mut self,
        subject: Subject<'_>,
        placements: Vec<(usize, Option<u16>)>,
        owner: Owner,
    ) -> io::Result<()> {
        let open = |(group, cpu)| {
            Ok(Source { group, cpu, events: self.open_events(subject, group, cpu)?, owner })
        };
        let sources = placements.into_iter().map(open).collect::<io::Result<_>>()?;
        self.open.push(sources);
        Ok(())
    }

    fn open_events(
        &self,
        subject: Subject<'_>,
        index: usize,
        cpu: Option<u16>,
    ) -> io::Result<Vec<Counter>> {
        let group = &self.groups[index];
        // So that a count is of the command alone, and not of our own last steps before it.
        let awaits_exec = matches!(subject, Subject::Command(..)) && group.duty.channel().is_none();
        let mut events = group.open(|builder| {
            let skips_idle = builder.attrs().exclude_idle() != 0
                || (group.duty == Duty::Samples && is_software(builder));
            match subject {
                Subject::Thread(tid) | Subject::Command(tid, _) => {
                    builder.observe_pid(tid.0).inherit(true).inherit_thread(!self.reaches_children)
                }
                _ if group.duty == Duty::AllWakeups => builder.any_pid(),
                Subject::Cgroup(folder) => builder.observe_cgroup(folder).exclude_idle(skips_idle),
                Subject::Machine => builder.any_pid().exclude_idle(skips_idle),
            };
            builder.enable_on_exec(awaits_exec);
            cpu.inspect(|cpu| _ = builder.one_cpu((*cpu).into()));
        })?;
        if let Some(key) = cpu.zip(group.duty.channel()) {
            let ring = self
                .outlets
                .get(&key)
                .ok_or_else(|| io::Error::other("it has no sample buffer"))?;
            for (event, member) in events.iter().zip(&group.members) {
                lock(&self.layouts).extend(member.layout.map(|layout| (event.id(), layout)));
                set_output(event, ring)?;
            }
        }
        if self.setting.enables(group.duty).unwrap_or(!awaits_exec) {
            events[0].enable()?;
        }
        Ok(events)
    }

    /// It repeats the last change too, for whatever a fork hid from that.
    pub fn set(&mut self, setting: Setting) -> io::Result<()> {
        let earlier = [self.previous, self.setting];
        (self.previous, self.setting) = (self.setting, setting);
        for source in self.open.iter_mut().flatten() {
            let duty = self.groups[source.group].duty;
            match setting.enables(duty) {
                wanted if earlier.iter().all(|it| it.enables(duty) == wanted) => {}
                Some(true) => source.events[0].enable()?,
                _ => source.events[0].disable()?,
            }
        }
        Ok(())
    }

    pub fn close_on(&mut self, set: u32, cpu: u16) {
        self.close_where(|first| (first.owner.set, first.cpu) == (set, Some(cpu)));
    }

    /// Whether any thread's events are still open.
    pub fn follows_threads(&self) -> bool {
        self.open.iter().flatten().any(|source| self.groups[source.group].duty != Duty::AllWakeups)
    }

    /// Closes the events of threads that have exited, once all that inherited them have too.
    pub fn close_finished(&mut self) {
        self.close_where(|first| {
            let mut polled =
                [PollFd::from_borrowed_fd(descriptor(&first.events[0]), PollFlags::IN)];
            poll(&mut polled, Some(&Timespec::default())).is_ok()
                && polled[0].revents().contains(PollFlags::HUP)
        });
    }

    fn close_where(&mut self, is_done: impl Fn(&Source) -> bool) {
        let done = self.open.extract_if(.., |sources| sources.first().is_some_and(&is_done));
        for mut source in done.flatten() {
            source.add_to(&mut self.closed, &self.groups);
            self.retired.extend(source.events.iter().map(|event| (Instant::now(), event.id())));
        }
        while let Some((_, id)) = self.retired.pop_front_if(|(at, _)| at.elapsed() > RETIREMENT) {
            lock(&self.layouts).remove(&id);
        }
    }

    /// For good. Open events go on costing the target, which may run long after the end.
    pub fn close(&mut self) {
        self.open.clear();
        self.groups.clear();
        self.backing = Backing::default();
    }

    /// A system call for each event of the groups that are `wanted`.
    pub fn totals(&mut self, wanted: impl Fn(&EventGroup) -> bool) -> Totals {
        let mut totals = self.closed.clone();
        for source in self.open.iter_mut().flatten().filter(|it| wanted(&self.groups[it.group])) {
            source.add_to(&mut totals, &self.groups);
        }
        totals
    }
}

impl Source {
    fn add_to(&mut self, totals: &mut Totals, groups: &[EventGroup]) {
        let group = &groups[self.group];
        for (event, member) in self.events.iter_mut().zip(&group.members) {
            let Ok(read) = event.read_full() else { continue };
            if let Some(slot) = member.slot {
                let [enabled_ns, running_ns] = [read.time_enabled(), read.time_running()]
                    .map(|time| time.unwrap_or_default().as_nanos() as u64);
                let count = Count { value: read.count(), enabled_ns, running_ns };
                totals.counts.entry(slot).or_default().add(count);
                totals
                    .by_rank
                    .entry(self.owner.rank)
                    .or_default()
                    .entry(slot)
                    .or_default()
                    .add(count);
            }
            if let Some(key) = self.cpu.zip(group.duty.channel()) {
                *totals.lost.entry(key).or_default() += read.lost().unwrap_or(0);
            }
        }
    }
}

/// Hardware cannot leave out the idle task, and on Arm refuses to try.
fn is_software(builder: &Builder<'_>) -> bool {
    builder.attrs().type_ == Builder::new(Software::DUMMY).attrs().type_
}

#[expect(unsafe_code)]
fn set_output(event: &Counter, ring: &OwnedFd) -> io::Result<()> {
    // SAFETY: this request takes a descriptor by value, and touches none of our memory.
    Ok(unsafe {
        ioctl(descriptor(event), IntegerSetter::<SET_OUTPUT>::new_usize(ring.as_raw_fd() as usize))
    }?)
}

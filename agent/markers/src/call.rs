//! A call as one to three words: kind (5 bits), name (18) and time (41), then its arguments.

pub(crate) const LONGEST_OFFSET: u64 = (1 << 41) - 1;

/// A place in an arena's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(pub u32);

impl Name {
    pub const NONE: Self = Self(0);
    /// There was no room for its text.
    pub const OVERFLOW: Self = Self(1);
    pub(crate) const FIRST: u32 = 2;
}

/// With what each has as its name, and then as its arguments. An ID is a hash, or zero for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Pause = 1,
    Resume,
    Detach,
    /// Name.
    ThreadName,
    /// Domain; ID.
    FrameBegin,
    FrameEnd,
    /// Domain; the times of its begin and end.
    FrameSubmit,
    /// Domain; name.
    TaskBegin,
    /// Domain.
    TaskEnd,
    /// Domain; ID, name.
    OverlappedBegin,
    /// Domain; ID.
    OverlappedEnd,
    /// Domain; ID, name.
    RegionBegin,
    /// Domain; ID.
    RegionEnd,
    /// Name.
    EventStart,
    EventEnd,
    /// Domain; name.
    Marker,
}

impl Kind {
    const ALL: [Self; 16] = {
        use Kind::*;
        [
            Pause,
            Resume,
            Detach,
            ThreadName,
            FrameBegin,
            FrameEnd,
            FrameSubmit,
            TaskBegin,
            TaskEnd,
            OverlappedBegin,
            OverlappedEnd,
            RegionBegin,
            RegionEnd,
            EventStart,
            EventEnd,
            Marker,
        ]
    };

    #[inline]
    pub fn words(self) -> usize {
        use Kind::*;
        match self {
            Pause | Resume | Detach | ThreadName | TaskEnd | EventStart | EventEnd => 1,
            FrameBegin | FrameEnd | TaskBegin | OverlappedEnd | RegionEnd | Marker => 2,
            FrameSubmit | OverlappedBegin | RegionBegin => 3,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub kind: Kind,
    pub name: Name,
    pub arguments: [u64; 2],
}

impl Call {
    pub fn new(kind: Kind, name: Name) -> Self {
        Self { kind, name, arguments: [0; 2] }
    }

    pub(crate) fn encode(self, offset: u64) -> [u64; 3] {
        let name = u64::from(self.name.0) % crate::NAME_WORDS as u64;
        [(self.kind as u64) << 59 | name << 41 | offset, self.arguments[0], self.arguments[1]]
    }

    /// The first call in `words`, and its time after its chunk's base.
    #[inline]
    pub fn decode(words: &[u64]) -> Option<(Self, u64)> {
        let first = *words.first()?;
        let kind = *Kind::ALL.get(((first >> 59) as usize).wrapping_sub(1))?;
        let arguments = match *words.get(1..kind.words())? {
            [one] => [one, 0],
            [one, two] => [one, two],
            _ => [0; 2],
        };
        let name = Name((first >> 41) as u32 % crate::NAME_WORDS as u32);
        Some((Self { kind, name, arguments }, first & LONGEST_OFFSET))
    }
}

/// What a process last asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Paused = 1,
    Resumed,
    Detached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switched {
    pub state: State,
    /// Zero if no agent was watching.
    pub at: u64,
}

impl Switched {
    pub fn pack(self) -> u64 {
        self.at << 2 | self.state as u64
    }

    pub fn unpack(word: u64) -> Option<Self> {
        let states = [None, Some(State::Paused), Some(State::Resumed), Some(State::Detached)];
        Some(Self { state: states[word as usize & 3]?, at: word >> 2 })
    }
}

//! Listening for signals, and those that ask a fleetprof process to wind up.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};

/// `timeout` and `sudo` signal both their child and its group, and that is one request, not two.
const ECHO: Duration = Duration::from_millis(20);

/// Once listened for, a signal no longer ends the process by itself.
pub struct Signals(Vec<(i32, Signal)>);

impl Signals {
    fn all_of(numbers: impl IntoIterator<Item = i32>) -> io::Result<Self> {
        let listen = |number| Ok((number, signal(SignalKind::from_raw(number))?));
        numbers.into_iter().map(listen).collect::<io::Result<_>>().map(Self)
    }

    /// What `nohup` or a shell has set to be ignored stays so, for the command's sake too.
    pub fn unless_ignored(numbers: &[i32]) -> io::Result<Self> {
        let status = procfs::process::Process::myself().and_then(|me| me.status());
        let ignored = status.map_or(0, |status| status.sigign);
        Self::all_of(numbers.iter().copied().filter(|number| ignored & (1 << (number - 1)) == 0))
    }

    /// The number of the next. Cancel-safe.
    pub async fn next(&mut self) -> i32 {
        poll_fn(|context| {
            let arrived = self.0.iter_mut().find_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

pub struct StopSignals {
    signals: Signals,
    last: Option<Instant>,
}

impl StopSignals {
    /// From now on these signals no longer end the process by themselves.
    pub fn install() -> io::Result<Self> {
        let mut signals = Signals::all_of([libc::SIGINT, libc::SIGTERM])?;
        signals.0.extend(Signals::unless_ignored(&[libc::SIGHUP, libc::SIGQUIT])?.0);
        Ok(Self { signals, last: None })
    }

    /// The number of the next signal. Cancel-safe.
    pub async fn next(&mut self) -> i32 {
        loop {
            let number = self.signals.next().await;
            if self.last.replace(Instant::now()).is_none_or(|last| last.elapsed() > ECHO) {
                return number;
            }
        }
    }
}

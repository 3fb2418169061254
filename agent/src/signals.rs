//! The signals that ask a fleetprof process to wind up.

use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};

/// `timeout` and `sudo` signal both their child and its group, and that is one request, not two.
const ECHO: Duration = Duration::from_millis(20);

pub struct StopSignals {
    signals: Vec<(i32, Signal)>,
    last: Option<Instant>,
}

impl StopSignals {
    /// From now on these signals no longer end the process by themselves.
    pub fn install() -> io::Result<Self> {
        let status = procfs::process::Process::myself().and_then(|me| me.status());
        let ignored = status.map_or(0, |status| status.sigign);
        // What `nohup` or a shell has set to be ignored stays so, for the command's sake too.
        let optional = [libc::SIGHUP, libc::SIGQUIT]
            .into_iter()
            .filter(|number| ignored & (1 << (number - 1)) == 0);
        let numbers = [libc::SIGINT, libc::SIGTERM].into_iter().chain(optional);
        let listen = |number| Ok((number, signal(SignalKind::from_raw(number))?));
        Ok(Self { signals: numbers.map(listen).collect::<io::Result<_>>()?, last: None })
    }

    /// The number of the next signal. Cancel-safe.
    pub async fn next(&mut self) -> i32 {
        loop {
            let number = self.receive().await;
            if self.last.replace(Instant::now()).is_none_or(|last| last.elapsed() > ECHO) {
                return number;
            }
        }
    }

    async fn receive(&mut self) -> i32 {
        poll_fn(|context| {
            let mut signals = self.signals.iter_mut();
            let arrived = signals.find_map(|(number, signal)| {
                signal.poll_recv(context).is_ready().then_some(*number)
            });
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

//! Which container a process is in, and what Docker calls it.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::problem::Problem;
use procfs::process::Process;
use rustc_hash::FxHashMap;
use serde_json::Value;

const ID_DIGITS: usize = 64;
const SHORT_ID_DIGITS: usize = 12;
const PATIENCE: Duration = Duration::from_secs(3);
const LARGEST_ANSWER: u64 = 4 << 20;

pub struct Container {
    pub id: String,
    pub name: String,
    /// Zero unless it is running.
    pub pid: Pid,
}

pub fn inspect(name: &str) -> Result<Container, Problem> {
    let unknown = || {
        Problem::usage(format!("Docker has no container {name:?}; `docker ps` shows those it has"))
    };
    // Docker allows no other names, and so nothing else gets into the request.
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
    if !name.starts_with(char::is_alphanumeric) || !name.bytes().all(is_plain) {
        return Err(unknown());
    }
    let socket = socket_path()?;
    let (status, body) = get(&socket, &format!("/containers/{name}/json")).map_err(|error| {
        let fix = match error.kind() {
            io::ErrorKind::PermissionDenied => "run as root",
            _ => "start it, set DOCKER_HOST, or use --cgroup",
        };
        Problem::failure(format!("cannot ask Docker at {} ({error}); {fix}", socket.display()))
    })?;
    let text = |field: &str| body[field].as_str().unwrap_or_default();
    match status {
        200 => Ok(Container {
            id: text("Id").to_owned(),
            name: text("Name").trim_start_matches('/').to_owned(),
            pid: Pid(body["State"]["Pid"].as_i64().unwrap_or(0) as i32),
        }),
        404 => Err(unknown()),
        _ => Err(Problem::failure(format!("Docker answers {status}: {}", text("message")))),
    }
}

fn socket_path() -> Result<PathBuf, Problem> {
    match std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty()) {
        None => Ok("/var/run/docker.sock".into()),
        Some(host) => host.strip_prefix("unix://").map(PathBuf::from).ok_or_else(|| {
            Problem::usage(format!(
                "DOCKER_HOST is {host}, but must be a unix:// socket on this node"
            ))
        }),
    }
}

/// HTTP/1.0, so that the answer is not chunked and ends with the connection.
fn get(socket: &PathBuf, path: &str) -> io::Result<(u16, Value)> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: docker\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    stream.take(LARGEST_ANSWER).read_to_string(&mut answer)?;
    let parts = answer.split_once("\r\n\r\n").and_then(|(head, body)| {
        Some((head.split(' ').nth(1)?.parse().ok()?, serde_json::from_str(body).ok()?))
    });
    parts.ok_or_else(|| io::Error::other("its answer makes no sense"))
}

/// The container's ID, and its cgroup, in the hierarchy of `controller` or else in any.
pub fn cgroup_of(pid: Pid, controller: Option<&str>) -> Option<(String, PathBuf)> {
    let groups = Process::new(pid.0).ok()?.cgroups().ok()?;
    let mut wanted = groups.into_iter().filter(|group| {
        controller.is_none_or(|controller| group.controllers.iter().any(|has| has == controller))
    });
    wanted.find_map(|group| container_in(&group.pathname))
}

/// Runtimes name a cgroup `ID`, or `docker-ID.scope` and the like. A container may make its own
/// cgroups under that.
fn container_in(cgroup: &str) -> Option<(String, PathBuf)> {
    std::path::Path::new(cgroup).ancestors().find_map(|path| {
        let mut words = path.file_name()?.to_str()?.split(|c: char| !c.is_ascii_hexdigit());
        Some((words.find(|word| word.len() == ID_DIGITS)?.to_owned(), path.to_owned()))
    })
}

/// Gives samples their container.
pub enum Containers {
    /// All samples are from this one, or from none.
    Fixed(Option<Rc<str>>),
    /// Names by ID.
    ByProcess(FxHashMap<String, Rc<str>>),
}

impl Containers {
    /// `None` if the process has gone. The inner `None` is for one outside any container.
    pub fn of(&mut self, pid: Pid) -> Option<Option<Rc<str>>> {
        let names = match self {
            Self::Fixed(name) => return Some(name.clone()),
            Self::ByProcess(names) => names,
        };
        let Some((id, _)) = cgroup_of(pid, None) else {
            return crate::proc::living(pid).map(|_| None);
        };
        let name = |id: &String| match inspect(id) {
            Ok(container) => container.name.into(),
            Err(_) => id[..SHORT_ID_DIGITS].into(),
        };
        Some(Some(names.entry(id).or_insert_with_key(name).clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_is_known_by_its_cgroup_under_either_driver() {
        let id = "0123456789abcdef".repeat(4);
        for own in [format!("/docker/{id}"), format!("/system.slice/docker-{id}.scope")] {
            let expected = Some((id.clone(), PathBuf::from(&own)));
            assert_eq!(container_in(&format!("{own}/init.scope")), expected);
        }
        assert_eq!(container_in("/user.slice/session-2.scope"), None);
    }
}

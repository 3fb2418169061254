//! Which container and pod a process is in, and what Docker or Kubernetes calls them.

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

use super::pods;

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

#[derive(Clone, Default)]
pub struct Residence {
    pub container: Option<Rc<str>>,
    pub pod: Option<Rc<str>>,
}

/// Gives samples their container and pod.
pub enum Containers {
    /// All samples are from here.
    Fixed(Residence),
    /// Names, by a container's ID or a pod's UID.
    ByProcess(FxHashMap<String, Rc<str>>),
}

impl Containers {
    /// `None` if the process has gone.
    pub fn of(&mut self, pid: Pid) -> Option<Residence> {
        let names = match self {
            Self::Fixed(residence) => return Some(residence.clone()),
            Self::ByProcess(names) => names,
        };
        let Some((id, cgroup)) = cgroup_of(pid, None) else {
            return crate::proc::living(pid).map(|_| Residence::default());
        };
        let short_id = || Rc::from(&id[..SHORT_ID_DIGITS]);
        let Some(uid) = cgroup.ancestors().find_map(pods::uid_of) else {
            let name = |id: &String| inspect(id).map_or_else(|_| short_id(), |it| it.name.into());
            let container = names.entry(id.clone()).or_insert_with_key(name).clone();
            return Some(Residence { container: Some(container), pod: None });
        };
        // The kubelet may not have written a name yet, so a lack is not remembered.
        let mut named = |key: &str, look_up: &dyn Fn() -> Option<String>| {
            let known = names.get(key).cloned();
            known.or_else(|| Some(names.entry(key.into()).or_insert(look_up()?.into()).clone()))
        };
        let find_pod =
            || Some(pods::on_this_node().ok()?.into_iter().find(|it| it.uid == uid)?.name);
        Some(Residence {
            container: Some(named(&id, &|| pods::container_name(&id)).unwrap_or_else(short_id)),
            pod: Some(named(&uid, &find_pod).unwrap_or_else(|| uid.as_str().into())),
        })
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

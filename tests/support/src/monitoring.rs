//! A coordinator with `--metrics`, and a bare HTTP client for it.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::fleet::serve;
use crate::process::Running;
use crate::sandbox::Sandbox;

pub struct Monitored {
    pub server: Running,
    pub address: String,
}

impl Monitored {
    pub fn start(sandbox: &Sandbox) -> Self {
        let server = serve(sandbox, "127.0.0.1:0 --metrics 127.0.0.1:0");
        let log = server.stderr();
        let address = log.split("http://").nth(1).unwrap().lines().next().unwrap().to_owned();
        Self { server, address }
    }

    pub fn send(&self, request: &str) -> String {
        let (mut stream, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut answer).unwrap();
        answer
    }

    pub fn get(&self, path: &str) -> String {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"))
    }

    #[track_caller]
    pub fn value(&self, series: &str) -> i64 {
        let (page, start) = (self.get("/metrics"), format!("fleetprof_{series} "));
        let found = page.lines().find_map(|line| line.strip_prefix(&start)?.parse().ok());
        found.unwrap_or_else(|| panic!("no {series} in {page}"))
    }
}

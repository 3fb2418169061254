//! Reads a host file, and tells from its content which kind it is.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::ansible::{self, Inventory};
use super::list::HostList;
use super::origin::Origin;
use super::plain;

const LARGEST: u64 = 64 << 20;

impl HostList {
    /// `-` is stdin. With `groups`, only their hosts are taken.
    pub fn add_file(&mut self, path: &Path, groups: &[String]) -> Result<(), String> {
        let Self { listed, struck_out, .. } = Self::read(path, groups)?;
        // Even beside other hosts, this is more likely a step that failed than what was meant.
        if listed.hosts.is_empty() && struck_out.hosts.is_empty() {
            let place = if groups.is_empty() { "it" } else { "that group" };
            let fault = format!("there is no host in {place}; write one on each line");
            return Err(origin_of(path).blame(fault));
        }
        self.listed.extend(listed.hosts)?;
        self.struck_out.extend(struck_out.hosts)
    }

    pub(super) fn read(path: &Path, groups: &[String]) -> Result<Self, String> {
        let origin = origin_of(path);
        let bytes = bytes_of(path).map_err(|error| {
            format!("cannot read {origin}: {error}; give a file that lists hosts, or - for stdin")
        })?;
        Self::parse(&bytes, groups, &origin)
    }

    pub(super) fn parse(bytes: &[u8], groups: &[String], origin: &Origin) -> Result<Self, String> {
        let text = text_of(bytes);
        if text.contains('\0') {
            return Err(origin.blame("it is not plain text; save it as UTF-8"));
        }
        let (bare, mut list) = (plain::without_comments(&text), Self::default());
        let inventory: Inventory = if ansible::is_yaml(&bare) {
            ansible::read_yaml(&text, origin)?
        } else if ansible::is_ini(&bare) {
            ansible::read_ini(&text, origin)?
        } else if groups.is_empty() {
            return plain::read(&text, origin);
        } else {
            return Err(origin.blame("only an Ansible inventory has groups; drop --group"));
        };
        list.listed.extend(inventory.hosts_of(groups).map_err(|cause| origin.blame(cause))?)?;
        Ok(list)
    }
}

fn origin_of(path: &Path) -> Origin {
    Origin::new(&if path == "-" { "stdin".into() } else { path.to_string_lossy() })
}

fn bytes_of(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    match source.take(LARGEST + 1).read_to_end(&mut bytes)? as u64 {
        0..=LARGEST => Ok(bytes),
        _ => Err(io::Error::other("it is over 64 MiB")),
    }
}

/// Names are ASCII, so a byte that is not UTF-8 is either in a comment or refused with its line.
fn text_of(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Files that were joined have a byte order mark at each seam.
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ").replace('\u{feff}', "")
}

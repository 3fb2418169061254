//! The value of `--nodes` or `--exclude`, as `srun -w`, `mpirun --host` and `pdsh -w` take it.

use std::path::Path;

use regex_lite::RegexBuilder;

use super::list::{Filter, HostList};
use super::origin::{Origin, quoted};
use super::ranges::items;
use super::word::{Suffix, Word};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Listed,
    StruckOut,
    Excluded,
}

impl HostList {
    pub fn add_nodes(&mut self, list: &str) -> Result<(), String> {
        let origin = Origin::new("--nodes");
        for item in items(list).map_err(|cause| origin.blame(cause))? {
            match item.strip_prefix('-').filter(|rest| !rest.is_empty()) {
                Some(rest) => self.add_item(rest, Role::StruckOut, &origin)?,
                None => self.add_item(item, Role::Listed, &origin)?,
            }
        }
        Ok(())
    }

    pub fn add_exclusions(&mut self, list: &str) -> Result<(), String> {
        let origin = Origin::new("--exclude");
        let items = items(list).map_err(|cause| origin.blame(cause))?;
        items.into_iter().try_for_each(|item| self.add_item(item, Role::Excluded, &origin))
    }

    fn add_item(&mut self, item: &str, role: Role, origin: &Origin) -> Result<(), String> {
        if let Some(pattern) = item.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            let regex =
                RegexBuilder::new(pattern).case_insensitive(true).build().map_err(|error| {
                    origin.blame(format!("{} is not a regular expression: {error}", quoted(item)))
                })?;
            self.filters.push(Filter { regex, keeps_matches: role == Role::Listed });
            return Ok(());
        }
        let file = item.strip_prefix('^').or((item == "-" || item.contains('/')).then_some(item));
        if let Some(name) = item.strip_prefix('^').filter(|name| is_no_file(name)) {
            return Err(origin.blame(format!(
                "{} reads a file, as in pdsh, and there is none of that name; to leave out a host, \
                 write --exclude {}",
                quoted(item),
                name.escape_debug()
            )));
        }
        let roll = match (role, file) {
            (Role::Listed, Some(file)) => return self.add_file(Path::new(file), &[]),
            (Role::Listed, None) => &mut self.listed,
            (Role::StruckOut, _) => &mut self.struck_out,
            (Role::Excluded, _) => &mut self.excluded,
        };
        match file {
            Some(file) => {
                let Self { listed, struck_out, .. } = Self::read(Path::new(file), &[])?;
                roll.extend(listed.hosts.into_iter().chain(struck_out.hosts))
            }
            None => roll.add(Word::parse(item, Suffix::Unknown, origin)?).map(drop),
        }
    }
}

fn is_no_file(name: &str) -> bool {
    name != "-" && !name.contains('/') && !Path::new(name).exists()
}

//! Which nodes a command is about.

use std::path::PathBuf;
use std::sync::OnceLock;

use clap::Args;
use fleetprof_shared::names::parse_label;
use fleetprof_shared::problem::Problem;

use crate::api::Selection;
use crate::fleet::hostlist::{Host, HostList};

#[derive(Args)]
#[command(next_help_heading = "Selection")]
pub struct SelectionArgs {
    /// Every node of the fleet
    #[arg(long, conflicts_with_all = ["nodes", "hostfile"])]
    all: bool,
    /// These nodes, in this order: cn01,cn02 or 'cn[01-16]'
    #[arg(long, alias = "node", value_name = "LIST")]
    nodes: Vec<String>,
    /// The nodes in a file of Slurm, Open MPI, MPICH, PBS, pdsh or Ansible; - is stdin
    #[arg(long, value_name = "FILE")]
    hostfile: Vec<PathBuf>,
    /// Only this group of an Ansible --hostfile; repeatable
    #[arg(long, value_name = "NAME", requires = "hostfile", value_delimiter = ',')]
    #[arg(conflicts_with = "all")]
    group: Vec<String>,
    /// Only nodes with this label; repeatable, and all must match
    #[arg(long, value_name = "K=V", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// Leave these nodes out: a list as for --nodes, or ^FILE
    #[arg(long, value_name = "LIST")]
    exclude: Vec<String>,
    /// A pipe can be read only once.
    #[arg(skip)]
    list: OnceLock<Box<Result<HostList, String>>>,
}

impl SelectionArgs {
    pub fn chooses_nodes(&self) -> bool {
        self.all || self.lists_nodes() || !self.label.is_empty()
    }

    pub fn to_selection(&self) -> Result<Selection, Problem> {
        let list = self.list()?;
        Ok(Selection {
            names: list.names(),
            labels: self.label.clone(),
            exclude: list.excluded_names(),
            skips_unknown: false,
        })
    }

    /// For `--ssh`, which has no fleet to choose from: each host once, in order, less those excluded.
    pub fn to_hosts(&self) -> Result<Vec<Host>, Problem> {
        self.refuse_labels()?;
        let hosts = self.list()?.to_hosts().map_err(Problem::usage)?;
        if hosts.is_empty() && self.lists_nodes() {
            return Err(Problem::usage("--exclude leaves none of the hosts; exclude fewer"));
        }
        Ok(hosts)
    }

    /// Where there is no standing fleet.
    pub fn refuse_labels(&self) -> Result<(), Problem> {
        match self.label.is_empty() {
            true => Ok(()),
            false => Err(Problem::usage("only a standing fleet has labels; drop --label")),
        }
    }

    fn lists_nodes(&self) -> bool {
        !self.nodes.is_empty() || !self.hostfile.is_empty()
    }

    fn list(&self) -> Result<&HostList, Problem> {
        (**self.list.get_or_init(|| self.read().into())).as_ref().map_err(Problem::usage)
    }

    fn read(&self) -> Result<HostList, String> {
        let mut list = HostList::default();
        self.nodes.iter().try_for_each(|nodes| list.add_nodes(nodes))?;
        self.hostfile.iter().try_for_each(|path| list.add_file(path, &self.group))?;
        self.exclude.iter().try_for_each(|nodes| list.add_exclusions(nodes))?;
        // To a coordinator, no names would mean every node.
        match list.names().is_empty() {
            true if list.has_filters() => {
                Err("no host is left; a /regex/ only filters the hosts of \
                                               --nodes and --hostfile, so list some that pass it"
                    .into())
            }
            true if self.lists_nodes() => Err("the list leaves out every host that it names; to \
                                               take all but some, give --all --exclude LIST"
                .into()),
            _ => Ok(list),
        }
    }
}

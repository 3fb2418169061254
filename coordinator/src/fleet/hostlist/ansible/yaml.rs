//! The YAML form of an inventory.

use super::super::login::Login;
use super::super::origin::{Origin, quoted};
use super::super::word::ipv6;
use super::yaml_tree::{Node, Value, documents};
use super::{Inventory, field_of};

const FORM: &str = "an inventory has groups, each with hosts:, children: or vars: under it, as \
                    `ansible-inventory --list --yaml` writes them";

/// `text` has no comments.
pub fn is_yaml(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or_default();
    // Hydra's `cn01: 4` is no group.
    let opens_group = first
        .split_once(": ")
        .is_some_and(|(_, rest)| !rest.trim_start().starts_with(|c: char| c.is_ascii_digit()));
    ["---", "%YAML", "{"].iter().any(|start| first.starts_with(start))
        || (first.ends_with(':') && ipv6(first).is_none())
        || (opens_group && !first.contains('='))
}

pub fn read_yaml(text: &str, file: &Origin) -> Result<Inventory, String> {
    let mut inventory = Inventory::default();
    for document in documents(text, file)? {
        for (name, group) in map(&document)? {
            read_group(name_in(name)?, group, &mut inventory)?;
        }
    }
    Ok(inventory)
}

fn read_group(name: &str, group: &Node, inventory: &mut Inventory) -> Result<(), String> {
    inventory.group(name);
    for (key, value) in map(group)? {
        match name_in(key)? {
            "hosts" => {
                for (host, variables) in members(value) {
                    let login = variables.map(login_in).transpose()?.unwrap_or_default();
                    inventory.add_hosts(name, name_in(host)?, &login, &host.origin)?;
                }
            }
            "children" => {
                for (child, group) in members(value) {
                    inventory.add_child(name, name_in(child)?);
                    if let Some(group) = group {
                        read_group(name_in(child)?, group, inventory)?;
                    }
                }
            }
            "vars" => inventory.group(name).login.merge(&login_in(value)?),
            other => return Err(misplaced(other, &key.origin)),
        }
    }
    Ok(())
}

/// People also write a list of names, or one name, where Ansible has a map.
fn members(node: &Node) -> Vec<(&Node, Option<&Node>)> {
    match &node.value {
        Value::Text(_) => vec![(node, None)],
        Value::List(names) => names.iter().map(|name| (&**name, None)).collect(),
        _ => node.pairs().into_iter().map(|(name, inner)| (name, Some(inner))).collect(),
    }
}

fn login_in(variables: &Node) -> Result<Login, String> {
    let mut login = Login::default();
    for (key, value) in map(variables)? {
        let field = key.text().and_then(field_of).filter(|field| !login.has(*field));
        if let Some((field, text)) = field.zip(value.text()) {
            login.set(field, text, &key.origin);
        }
    }
    Ok(login)
}

fn map(node: &Node) -> Result<Vec<(&Node, &Node)>, String> {
    match &node.value {
        Value::Text(text) => Err(misplaced(text, &node.origin)),
        Value::List(_) => Err(node.origin.blame(format!("a list does not belong here; {FORM}"))),
        _ => Ok(node.pairs()),
    }
}

fn name_in(node: &Node) -> Result<&str, String> {
    node.text().ok_or_else(|| node.origin.blame(format!("a name belongs here; {FORM}")))
}

fn misplaced(text: &str, origin: &Origin) -> String {
    origin.blame(format!("{} does not belong here; {FORM}", quoted(text)))
}

//! YAML with its line numbers, and with each scalar as it was typed, so that `010` and `no` stay names.

use std::collections::HashMap;
use std::rc::Rc;

use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::scanner::TScalarStyle;

use super::super::origin::Origin;

/// Both count what aliases stand for, by which a few lines can hold a billion values.
const DEEPEST: usize = 100;
const MOST_VALUES: usize = 5_000_000;

pub struct Node {
    pub value: Value,
    pub origin: Origin,
    depth: usize,
    values: usize,
}

pub enum Value {
    Nothing,
    Text(String),
    List(Vec<Rc<Node>>),
    /// Keys and values by turns.
    Map(Vec<Rc<Node>>),
}

impl Node {
    fn new(value: Value, origin: Origin) -> Result<Rc<Self>, String> {
        let inner = match &value {
            Value::List(inner) | Value::Map(inner) => &inner[..],
            _ => &[],
        };
        let depth = 1 + inner.iter().map(|node| node.depth).max().unwrap_or(0);
        let values = 1 + inner.iter().map(|node| node.values).sum::<usize>();
        if depth > DEEPEST || values > MOST_VALUES {
            return Err(
                origin.blame("this is too deep or too large; check its nesting and aliases")
            );
        }
        Ok(Rc::new(Self { value, origin, depth, values }))
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// A map's own pairs, then those that `<<` merges in. So the first of a key is the one that holds.
    pub fn pairs(&self) -> Vec<(&Node, &Node)> {
        let Value::Map(inner) = &self.value else { return Vec::new() };
        let pairs = inner.chunks_exact(2).map(|pair| (&*pair[0], &*pair[1]));
        let (merges, mut pairs): (Vec<_>, Vec<_>) =
            pairs.partition(|(key, _)| key.text() == Some("<<"));
        for (_, merged) in merges {
            match &merged.value {
                Value::List(maps) => pairs.extend(maps.iter().flat_map(|map| map.pairs())),
                _ => pairs.extend(merged.pairs()),
            }
        }
        pairs
    }
}

pub fn documents(text: &str, file: &Origin) -> Result<Vec<Rc<Node>>, String> {
    let (mut parser, mut anchors) = (Parser::new_from_str(text), HashMap::new());
    let (mut siblings, mut open) = (Vec::new(), Vec::new());
    loop {
        let (event, mark) = parser.next_token().map_err(|error| {
            let fault = format!("{}; check this YAML's indentation and quotes", error.info());
            file.at(error.marker().line()).blame(fault)
        })?;
        let origin = file.at(mark.line());
        let (node, anchor) = match event {
            Event::StreamEnd => return Ok(siblings),
            Event::Scalar(text, style, anchor, _) => {
                let is_null = style == TScalarStyle::Plain && matches!(&*text, "" | "~" | "null");
                (
                    Node::new(if is_null { Value::Nothing } else { Value::Text(text) }, origin)?,
                    anchor,
                )
            }
            Event::Alias(anchor) => {
                let endless =
                    || origin.blame("this alias is inside what it stands for; move it out");
                (anchors.get(&anchor).cloned().ok_or_else(endless)?, 0)
            }
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((std::mem::take(&mut siblings), anchor, origin));
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let (outer, anchor, origin) = open.pop().expect("the parser pairs them");
                let inner = std::mem::replace(&mut siblings, outer);
                let wrap = if event == Event::MappingEnd { Value::Map } else { Value::List };
                (Node::new(wrap(inner), origin)?, anchor)
            }
            _ => continue,
        };
        anchors.insert(anchor, node.clone());
        siblings.push(node);
    }
}

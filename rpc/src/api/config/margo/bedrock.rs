//! Finding an engine's settings in a file, which may be Bedrock's.
//!
//! Bedrock keeps Margo's settings under `margo`, or there a list with those of several engines. A
//! file may also be a list, with an item for each process.

use serde_json::{Map, Value};

use super::node::Node;
use crate::Result;
use crate::api::config::{invalid, json};

/// The settings of one Margo instance.
pub(super) struct Instance {
    pub settings: Node,
    pub argobots: Node,
}

/// The engine with that index, or the only one, and the paths of the other parts of the file.
pub(super) fn pick(file: Value, index: Option<usize>) -> Result<(Instance, Vec<String>)> {
    let (mut engines, mut rest) = (Vec::new(), Vec::new());
    for mut process in one_or_many(Node { value: file, path: String::new() })? {
        let mut keys = process.value.as_object().into_iter().flat_map(Map::keys);
        if keys.any(|key| is_margo_section(key)) {
            process.value = expand_dots(process.value);
            engines.extend(instances(process.remove("margo"))?);
            let others = process.children().into_iter().filter(|part| !part.value.is_null());
            rest.extend(others.map(|part| part.path));
        } else {
            engines.extend(instances(process)?);
        }
    }
    let picked = match index {
        None if engines.len() == 1 => engines.remove(0),
        Some(index) if index < engines.len() => engines.remove(index),
        Some(index) => {
            return Err(invalid(format_args!("there is no engine {index}: {}", list(&engines))));
        }
        None => {
            return Err(invalid(format_args!(
                "the file has {} engines: {}; pick one with `caloris config --from-margo --engine N`",
                engines.len(),
                list(&engines)
            )));
        }
    };
    rest.extend(engines.into_iter().map(|engine| engine.settings.path));
    Ok((picked, rest))
}

pub(super) fn is_margo_section(key: &str) -> bool {
    key.split('.').next() == Some("margo")
}

/// An object, or a list of them. Null stands for an empty object.
fn one_or_many(node: Node) -> Result<Vec<Node>> {
    let all = Some(node.children()).filter(|items| node.value.is_array() && !items.is_empty());
    let all = all.unwrap_or(vec![node]);
    match all.iter().find(|node| !node.value.is_object() && !node.value.is_null()) {
        Some(node) => Err(node.error(json::NOT_AN_OBJECT)),
        None => Ok(all),
    }
}

/// The engines of one process. The later ones use the first one's pools and xstreams.
fn instances(margo: Node) -> Result<Vec<Instance>> {
    let mut shared = None;
    let instance = |mut settings: Node| {
        let own = settings.remove("argobots");
        let first = shared.get_or_insert_with(|| own.clone());
        Instance { settings, argobots: if own.value.is_null() { first.clone() } else { own } }
    };
    Ok(one_or_many(margo)?.into_iter().map(instance).collect())
}

/// Bedrock reads `{"a.b": 1}` as `{"a": {"b": 1}}`.
fn expand_dots(value: Value) -> Value {
    fn merge(into: &mut Value, value: Value) {
        let Value::Object(fields) = value else { return *into = value };
        for (key, value) in fields {
            // The limit keeps the tree shallow enough to recurse over.
            let place = key.splitn(4, '.').fold(&mut *into, |parent, key| {
                if !parent.is_object() {
                    *parent = Value::Null;
                }
                &mut parent[key]
            });
            merge(place, value);
        }
    }
    let mut expanded = Value::Null;
    merge(&mut expanded, value);
    expanded
}

fn list(engines: &[Instance]) -> String {
    let describe = |(index, Instance { settings, .. }): (usize, &Instance)| {
        let address = settings.value["mercury"]["address"].as_str();
        let address = address.map(|address| format!(" ({address})")).unwrap_or_default();
        match settings.path.as_str() {
            "" => format!("{index} is the whole file"),
            path => format!("{index} is `{path}`{address}"),
        }
    };
    engines.iter().enumerate().map(describe).collect::<Vec<_>>().join(", ")
}

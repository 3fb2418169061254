//! Reading `compare --format json`.

use serde_json::Value;

use crate::process::column;

/// Each as `MEMBER KIND FUNCTION`.
pub fn findings(comparison: &Value) -> Vec<String> {
    let [members, kinds, functions] =
        ["member", "kind", "function"].map(|it| column(&comparison["outliers"], it));
    members.iter().zip(kinds).zip(functions).map(|((a, b), c)| format!("{a} {b} {c}")).collect()
}

pub fn seconds(value: &Value) -> f64 {
    value.as_f64().unwrap() / 1e9
}

//! Prometheus's text format.

use std::fmt::Display;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Default)]
pub struct Page(pub String);

/// The series of one metric, which must stand together.
pub struct Family<'a> {
    page: &'a mut String,
    name: &'static str,
}

impl Page {
    pub fn gauge(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "gauge", help)
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> Family<'_> {
        self.family(name, "counter", help)
    }

    fn family(&mut self, name: &'static str, kind: &str, help: &str) -> Family<'_> {
        self.0 += &format!("# HELP fleetprof_{name} {help}\n# TYPE fleetprof_{name} {kind}\n");
        Family { page: &mut self.0, name }
    }
}

impl Family<'_> {
    pub fn add(&mut self, labels: &[(&str, &str)], value: impl Display) {
        let pair = |(name, text): &(&str, &str)| {
            let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{escaped}\"")
        };
        let labels = match labels {
            [] => String::new(),
            _ => format!("{{{}}}", Vec::from_iter(labels.iter().map(pair)).join(",")),
        };
        *self.page += &format!("fleetprof_{}{labels} {value}\n", self.name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_value_or_its_line() {
        let mut page = Page::default();
        page.gauge("x", "An x.").add(&[("a", "\\\"} 1\nü"), ("b", "")], 2);
        assert_eq!(page.0.lines().last(), Some(r#"fleetprof_x{a="\\\"} 1\nü",b=""} 2"#));
    }
}

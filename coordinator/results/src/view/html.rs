//! Puts the style, the scripts and the data into one file, under a policy that lets it load nothing else.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::digest::{SHA256, digest};

const TEMPLATE: &str = include_str!("page/page.html");
const STYLE: &str = include_str!("page/page.css");

macro_rules! scripts {
    ($($name:literal)*) => { &[$(include_str!(concat!("page/", $name, ".js"))),*] };
}

/// Each comes after those that it imports.
const SCRIPTS: &[&str] = scripts! {
    "data" "dom" "sums" "difference" "format" "state" "paint" "verdict" "toolbar" "heat-data" "heat-paint"
    "heat" "matrix-data" "matrix" "flame-data" "flame" "quality" "main"
};

/// The modules as one, since an inline module can import nothing. So an import must be on one
/// line, and no two modules may have the same name at their top level.
fn script() -> String {
    let lines = SCRIPTS.iter().flat_map(|script| script.split_inclusive('\n'));
    let lines = lines.filter(|line| !line.starts_with("import "));
    lines.map(|line| line.strip_prefix("export ").unwrap_or(line)).collect()
}

/// The verdict is also there as plain text, for a mail preview that runs no script.
pub fn assemble(recording: &str, verdict: &str, blocks: &[(String, Vec<u8>)]) -> String {
    let script = script();
    let hash = |text: &str| BASE64.encode(digest(&SHA256, text.as_bytes()));
    let policy = format!(
        "default-src 'none'; script-src 'sha256-{}'; style-src 'sha256-{}'; img-src data:; \
         base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
        hash(&script),
        hash(STYLE)
    );
    let data = String::from_iter(blocks.iter().map(|(name, bytes)| {
        format!(
            "<script type=\"text/plain\" id=\"data-{name}\">{}</script>\n",
            BASE64.encode(bytes)
        )
    }));
    let values = [
        ("policy", &*policy),
        ("recording", &escaped(recording)),
        ("style", STYLE),
        ("verdict", &escaped(verdict)),
        ("data", &data),
        ("script", &script),
    ];
    // In one pass, so that nothing in a value is taken for a blank to fill.
    let pieces = TEMPLATE.split("{{").flat_map(|piece| {
        let (name, rest) = piece.split_once("}}").unwrap_or(("", piece));
        [values.iter().find(|(known, _)| *known == name).map_or("", |(_, value)| value), rest]
    });
    pieces.collect()
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_in_the_markup_stay_text() {
        let page = assemble("</title>", "<script>a&b</script> {{data}}", &[]);
        assert!(page.contains("<title>fleetprof &lt;/title&gt;</title>"));
        assert!(page.contains("<p>&lt;script&gt;a&amp;b&lt;/script&gt; {{data}}</p>"));
        assert_eq!(page.matches("</script").count(), 1);
    }
}

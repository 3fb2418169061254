//! `serve --publish`, as far as it goes without a bucket.

use std::fs;

use support::process::Finished;
use support::sandbox::Sandbox;

const HIDDEN: &str = "hunter2";

#[track_caller]
fn assert_refused(outcome: Finished, fix: &str) {
    let said = outcome.exits(2).says(fix).stderr;
    assert!(!said.contains(HIDDEN), "{said}");
}

#[test]
fn a_bad_url_is_refused_without_repeating_a_key() {
    let sandbox = Sandbox::new();
    for (url, fix, fix_in_file) in [
        ("bucket/prefix", "write s3://BUCKET/PREFIX", "serve.toml, line 1"),
        (&format!("s3://key:{HIDDEN}@bucket"), "AWS_SECRET_ACCESS_KEY", "publish in --config"),
    ] {
        fs::write(sandbox.path("serve.toml"), format!("publish = '{url}'")).unwrap();
        let serve =
            |options| sandbox.run(&format!("serve --state s --listen 127.0.0.1:0 {options}"));
        assert_refused(serve(format!("--publish {url}")), fix);
        assert_refused(serve("--config serve.toml".into()), fix_in_file);
    }
}

#[test]
#[cfg(not(feature = "s3"))]
fn a_build_without_the_feature_says_how_to_get_it() {
    let refused = Sandbox::new().run("serve --state s --listen 127.0.0.1:0 --publish s3://b/p");
    assert_refused(refused, "--features fleetprof/s3");
}

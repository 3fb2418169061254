//! The recipes of `docs/querying.md`, taken from the page itself and run over real recordings.

use std::collections::BTreeSet;
use std::fs;

use fleetprof_results::tables::{CPU_CLOCK, NAMES};
use serde_json::Value;

use crate::publishing::server::S3Server;
use crate::publishing::{credentials, serve, wait_for_publish_state};
use crate::support::fleet::{TICKET, join};
use crate::support::machine_has;
use crate::support::process::column;
use crate::support::readers::{
    has_python_readers, python, reported_by_recording, totals, totals_of_rows,
};
use crate::support::sandbox::{Sandbox, project};
use crate::support::synthetic::Fleet;

/// They differ in their stacks, and one has a second event.
const RECORDINGS: [&str; 3] = [
    "-- ./split 0.2",
    "--collect hotspots,waits -- sh -c 'sleep 0.1; ./named 0.1'",
    "-- ./split 0.1",
];

const POLARS_ROWS: &str = "answer = [own.collect().rows(), under.collect().rows()]";
const PANDAS_ROWS: &str = "answer = [it.values.tolist() for it in (own, under)]";

fn page() -> String {
    fs::read_to_string(project().join("docs/querying.md")).unwrap()
}

/// The code under a heading of the third level.
fn blocks(heading: &str) -> Vec<String> {
    let page = page();
    let section =
        page.split_once(&format!("\n### {heading}\n")).unwrap().1.split("\n##").next().unwrap();
    let code = section.split("```").skip(1).step_by(2);
    code.map(|block| block.split_once('\n').unwrap().1.to_owned()).collect()
}

fn with_programs() -> Sandbox {
    let sandbox = Sandbox::new();
    ["split", "named"].iter().for_each(|program| sandbox.build(program, &[]));
    sandbox
}

fn recorded() -> Sandbox {
    let sandbox = with_programs();
    fs::create_dir(sandbox.path("results")).unwrap();
    for (place, (options, nodes)) in RECORDINGS.iter().zip([2, 2, 1]).enumerate() {
        sandbox.run(&format!("record --local-nodes {nodes} -o results/{place} {options}")).exits(0);
    }
    sandbox
}

/// `answer` has the rows of a recipe's `own` and `under`.
#[track_caller]
fn check(sandbox: &Sandbox, answer: &Value, results: &[&str]) {
    assert_eq!(totals_of_rows(&answer[0]), reported_by_recording(sandbox, results));
    let mut under = Vec::new();
    for result in results {
        let (id, tables) =
            (sandbox.json(&format!("report {result}"))["recording"].take(), sandbox.tables(result));
        for sample in tables.samples.iter().filter(|row| &*row.event == CPU_CLOCK) {
            let callers = BTreeSet::from_iter(&tables.stacks[&sample.stack_id].functions);
            let key = |caller| [id.as_str().unwrap().to_owned(), format!("{caller}")];
            under.extend(callers.into_iter().map(|caller| (key(caller), sample.weight)));
        }
    }
    assert_eq!(totals_of_rows(&answer[1]), totals(under));
}

fn check_python_recipe(heading: &str, rows: &str) {
    if has_python_readers() {
        let sandbox = recorded();
        let answer = python(&sandbox, "", &(blocks(heading).concat() + rows));
        check(&sandbox, &answer, &["results/0", "results/1", "results/2"]);
    }
}

#[test]
fn the_polars_recipe_gives_the_reports_totals() {
    check_python_recipe("Polars", POLARS_ROWS);
}

#[test]
fn the_pandas_recipe_gives_the_reports_totals() {
    check_python_recipe("pandas", PANDAS_ROWS);
}

#[test]
fn the_spark_recipe_gives_the_reports_totals() {
    if machine_has("Java", "java -version") {
        check_python_recipe("Spark", "answer = [own.collect(), under.collect()]; spark.stop()");
    }
}

#[test]
fn the_duckdb_recipes_give_the_reports_totals_and_can_leave_out_a_partial_copy() {
    if !has_python_readers() {
        return;
    }
    let sandbox = recorded();
    let run = |sql: String, rows: &str| {
        fs::write(sandbox.path("recipe.sql"), sql).unwrap();
        let start = "import duckdb; duckdb.sql(open('recipe.sql').read())";
        python(
            &sandbox,
            "",
            &format!("{start}\nanswer = [duckdb.sql('from ' + it).fetchall() for it in {rows}]"),
        )
    };
    let (recipe, results) = (blocks("DuckDB"), ["results/0", "results/1", "results/2"]);
    let answer = run(
        recipe.concat() + &blocks("Recordings of different sizes")[0],
        "['own', 'under', 'busy']",
    );
    check(&sandbox, &answer, &results);
    let covered: i64 = results.iter().map(|it| sandbox.tables(it).recording.covered_node_ns).sum();
    let cpu: i64 = reported_by_recording(&sandbox, &results).values().sum();
    let cpus: f64 = answer[2].as_array().unwrap().iter().map(|row| row[1].as_f64().unwrap()).sum();
    crate::support::assert_near(cpus, cpu as f64 / covered as f64, 1e-9);

    fs::remove_file(sandbox.path("results/2/manifest.json")).unwrap();
    let whole = [&*recipe[0], &blocks("Only whole results")[0], &recipe[1]].concat();
    check(&sandbox, &run(whole, "['own', 'under']"), &results[..2]);
}

#[test]
#[ignore = "it needs the static release build; .ci/run runs it"]
fn polars_and_pandas_read_what_was_published() {
    let sandbox = with_programs();
    let Some(s3) = S3Server::start(&sandbox).filter(|_| has_python_readers()) else { return };
    let variables = credentials(&format!("http://{}", s3.address));
    let _server = serve(&sandbox, &variables);
    let _agent = join(&sandbox, "", "n1", "--allow-launch");
    for (place, options) in RECORDINGS.iter().enumerate() {
        sandbox.run(&format!("record {TICKET} --all -o {place} {options}")).exits(0);
    }
    for id in column(&sandbox.json(&format!("list {TICKET}")), "recording") {
        wait_for_publish_state(&sandbox, &id, "published");
    }
    let variables = format!("{variables} AWS_REGION=us-east-1 AWS_ALLOW_HTTP=true");
    for (reader, rows) in [("Polars", POLARS_ROWS), ("pandas", PANDAS_ROWS)] {
        let program = [&*blocks(&format!("{reader} on S3"))[0], &blocks(reader)[1], rows].concat();
        check(&sandbox, &python(&sandbox, &variables, &program), &["0", "1", "2"]);
    }
}

#[test]
fn the_page_describes_every_column() {
    let (sandbox, page) = (Sandbox::new(), page());
    Fleet::new(1, 1, 1).write(&sandbox.path("out"));
    for table in NAMES {
        let section =
            page.split_once(&format!("\n### {table}\n")).and_then(|it| it.1.split("\n##").next());
        let row = || {
            page.lines().find(|line| {
                line.starts_with(&format!("| `{table}` | ")) && line.matches(" | ").count() == 2
            })
        };
        let described = section.or_else(row).unwrap();
        let csv = sandbox.run(&format!("export out --to csv --table {table}")).exits(0).stdout;
        for column in csv.lines().next().unwrap().split(',').skip(1) {
            assert!(described.contains(&format!("`{column}`")), "{table}.{column}");
        }
    }
}

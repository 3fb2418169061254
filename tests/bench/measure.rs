//! Repeats a measurement.

const RUNS: usize = 5;

/// Prints the median and the range of each figure that `run` gives.
pub fn measure<const N: usize>(title: &str, names: [&str; N], run: impl Fn() -> [f64; N]) {
    println!("{title}");
    let runs = [(); RUNS].map(|()| run());
    for (place, name) in names.iter().enumerate() {
        let mut all = runs.map(|figures| figures[place]);
        all.sort_by(f64::total_cmp);
        println!("  {name}: {:.2} ({:.2} to {:.2})", all[RUNS / 2], all[0], all[RUNS - 1]);
    }
}

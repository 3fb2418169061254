mod solver {
    #[inline(never)]
    pub fn relax() {
        for turn in 0..300_000_000u64 {
            std::hint::black_box(turn);
        }
    }
}

fn main() {
    solver::relax();
}

fn main() -> std::process::ExitCode {
    fleetprof::cli::main()
}

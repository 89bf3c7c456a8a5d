//! The `corecast` binary.

fn main() -> std::process::ExitCode {
    corecast::cli::main()
}

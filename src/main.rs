fn main() -> std::process::ExitCode {
    flexkube::run()
}

fn main() -> std::process::ExitCode {
    overlay_agent::cni::main()
}

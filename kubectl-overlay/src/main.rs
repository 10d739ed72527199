fn main() -> std::process::ExitCode {
    kubectl_overlay::main()
}

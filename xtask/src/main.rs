//! `cargo xtask`: sets up, builds, tests and measures overlay.

mod bench;
mod build;
mod build_ebpf;
mod compat;
mod demo;
mod dist;
mod fixtures;
mod manifests;
mod process;
mod publish;
#[path = "../../overlay-ebpf/recipe.rs"]
mod recipe;
mod released;
mod scratch;
mod setup;
mod soak;
mod suites;
mod test;
#[path = "../../tests/src/tools.rs"]
mod tools;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Each command first installs what it needs and this machine lacks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install every tool that the other commands need, but for the compilers of a release
    Setup,
    /// Build the eBPF object alone
    BuildEbpf,
    /// Build overlay-agent, overlay-cni, overlayctl and kubectl-overlay into target/release
    Build,
    /// Build a release for amd64 and arm64 into target/dist: the image, tarballs, chart and manifests
    ///
    /// With OVERLAY_BIN_DIR set, it packages the binaries in that directory and builds none.
    Dist(dist::Options),
    /// Push the release's image and chart to a registry, and make its other files name them
    Publish(publish::Options),
    /// Render deploy/overlay.yaml and deploy/uninstall.yaml from the chart
    Manifests,
    /// Build the images that the tests of installation need; `test` does this itself
    Fixtures,
    /// Run the lints and every test
    Test(test::Options),
    /// Check that programs written against the last release's libraries still build
    Compat,
    /// Run a three-node network in namespaces; `--keep` leaves it running
    #[command(disable_help_flag = true)]
    Demo {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Cause seeded faults in a three-node network, under checksummed traffic
    Soak(soak::Options),
    /// Measure each datapath beside a flannel-shaped set-up; `--help` lists the options
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> anyhow::Result<()> {
    match task {
        Task::Setup => setup::ensure(&[setup::FOR_TESTS, &[setup::Need::SemverChecks]].concat()),
        Task::BuildEbpf => build_ebpf::run(),
        Task::Build => build::run(),
        Task::Dist(options) => dist::run(&options),
        Task::Publish(options) => publish::run(&options),
        Task::Fixtures => fixtures::run(),
        Task::Manifests => manifests::run(),
        Task::Test(options) => test::run(&options),
        Task::Compat => compat::run(),
        Task::Demo { options } => demo::run(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Bench { options } => bench::run(&options),
    }
}

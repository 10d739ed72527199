//! Runs the sections that need another kernel or other devices in an emulated Linux 6.12.

use std::env;

use anyhow::{Result, ensure};
use overlay_tests::Guest;

use crate::devices;
use crate::options::Options;

pub const EMULATED: &str =
    "The timing is emulated: a second stands for 10^9 instructions of the guest's one core.";

pub fn run(options: &Options) -> Result<()> {
    const DONE: &str = "The guest's benchmark is done.";
    let own = env::current_exe()?.display().to_string();
    let given = env::args().skip(1).filter(|word| word != "--guest");
    let usual = (options.sections.is_empty()).then(|| "--sections=encryption,virtio,netkit".into());
    let words = [own].into_iter().chain(given).chain(usual);
    let command =
        String::from_iter(words.map(|word| format!("'{}' ", word.replace('\'', r"'\''"))));
    let mut guest = Guest::new("6.12");
    // With the vector instructions that a real processor would encrypt with.
    (guest.cpu, guest.wires) = ("max", devices::WIRES);
    eprintln!("measuring in a guest, which takes some minutes");
    let console = guest.run(&format!("{command}; echo \"{DONE}\""));
    print!("{console}");
    ensure!(console.contains(DONE), "the benchmark failed in the guest");
    Ok(())
}

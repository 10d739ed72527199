//! Runs other programs, each with a deadline.

use std::io;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::runtime;

/// For nft and iptables, which answer in milliseconds.
pub const DEADLINE: Duration = Duration::from_secs(10);

/// Blocks until `command` has ended. At the deadline it is killed with all that it started, and the
/// error's kind is `TimedOut`.
pub fn run(command: Command, input: &[u8], deadline: Duration) -> io::Result<Output> {
    runtime::block_on_own_thread(async || output(command.into(), input, deadline).await)
        .map_err(io::Error::other)?
}

async fn output(
    mut command: tokio::process::Command,
    input: &[u8],
    deadline: Duration,
) -> io::Result<Output> {
    let mut child = (command.process_group(0).kill_on_drop(true))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let (group, stdin) = (child.id(), child.stdin.take());
    let feed = async {
        // A program that exits without reading says why by its status.
        if let Some(mut stdin) = stdin {
            let _ = stdin.write_all(input).await;
        }
    };
    let mut ended = std::pin::pin!(async { tokio::join!(feed, child.wait_with_output()).1 });
    if let Ok(output) = timeout(deadline, &mut ended).await {
        return output;
    }
    if let Some(group) = group {
        let _ = killpg(Pid::from_raw(group.cast_signed()), Signal::SIGKILL);
    }
    // Reaps it, unless it is stuck in the kernel.
    let _ = timeout(Duration::from_secs(1), ended).await;
    let message = format!("it did not finish in {deadline:.0?}, and was killed");
    Err(io::Error::new(io::ErrorKind::TimedOut, message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn input_and_output_larger_than_a_pipe_pass_whole() {
        let input = vec![b'x'; 1 << 20];
        let output = run(shell("cat; exit 3"), &input, DEADLINE * 6).unwrap();
        assert_eq!((output.stdout, output.status.code()), (input, Some(3)));
    }

    #[test]
    fn a_program_that_neither_reads_nor_ends_times_out() {
        let deadline = Duration::from_millis(50);
        let error = run(shell("sleep 600 & wait"), &[0; 1 << 20], deadline).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }
}

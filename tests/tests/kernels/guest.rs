//! A virtual machine with no network device, whose root is this machine's, read-only.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs};

use overlay_tests::{Daemon, Namespace, product_binary, tools, wait_for};

/// Tells the guest's tests how its kernel must attach programs.
pub const ATTACHMENT_VARIABLE: &str = "OVERLAY_EXPECTED_ATTACHMENT";
/// What it takes to mount the root.
const BOOT_MODULES: [&str; 3] = ["virtio_pci", "9pnet_virtio", "9p"];
/// The last four only save time. Without `norandmaps`, QEMU translates a program anew at each run.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests";
const PROPERTY_CASES: u32 = 100;
const TIME_LIMIT: Duration = Duration::from_mins(25);
const PASSED: &str = "The guest's tests passed.";

pub struct Guest {
    series: &'static str,
    attachment: &'static str,
    kernel: PathBuf,
}

impl Guest {
    pub fn new(series: &'static str, attachment: &'static str) -> Self {
        let kernel = tools::cache_dir().join("guests").join(series);
        let kernel = (kernel.canonicalize())
            .unwrap_or_else(|error| panic!("{kernel:?}: {error}; `cargo xtask setup` fetches it"));
        Self {
            series,
            attachment,
            kernel,
        }
    }

    pub fn run_tests(&self) {
        let start = Instant::now();
        let console = self.boot(&self.job());
        println!("{console}\nThe guest took {:.0?}.", start.elapsed());
        assert!(console.contains(&format!("Linux {}.", self.series)));
        assert!(console.contains(PASSED), "the guest's console is above");
        assert!(console.matches("ok. 0 passed").count() < 2, "no test ran");
    }

    fn job(&self) -> String {
        let agent = product_binary("overlay-agent");
        let binaries = agent.parent().expect("a directory").display();
        let (path, cache) = (tools::search_path(), tools::cache_dir());
        let (path, cache, attachment) = (path.display(), cache.display(), self.attachment);
        let own = env::current_exe().expect("this program's path");
        let datapath = datapath_tests(&own);
        let (own, datapath) = (own.display(), datapath.display());
        let filter = env::var("OVERLAY_GUEST_TEST").unwrap_or_default();
        // These are slow, and need a guest for its modules and not for its version, so one runs each.
        let skipped = if self.attachment == "tcx" {
            "--skip ipsec:: --skip underlays::"
        } else {
            "--skip ipvs::"
        };
        // The inspection tests spend a minute in bpftool, and tell little about a kernel.
        // Linux 6.1 lacks the flag that `nic_sums` needs.
        // The taint flags 128 and 512 tell of an oops and of a warning.
        format!(
            r#"export PATH='{path}' OVERLAY_CACHE_DIR='{cache}' OVERLAY_BIN_DIR='{binaries}'
            export TMPDIR=/dev/shm TERM=dumb PROPTEST_CASES={PROPERTY_CASES}
            export {ATTACHMENT_VARIABLE}={attachment}
            uname -sr
            '{datapath}' --skip inspection:: --skip nic_sums:: {filter} || failed=yes
            '{own}' --ignored --nocapture {skipped} {filter} || failed=yes
            echo Modules: $(cut -d ' ' -f 1 /proc/modules | sort)
            [ $(($(cat /proc/sys/kernel/tainted) & 640)) = 0 ] || {{ dmesg; failed=yes; }}
            [ "$failed" ] || echo "{PASSED}"
            "#
        )
    }

    /// Returns all that the guest printed.
    fn boot(&self, job: &str) -> String {
        let machine = Namespace::new("hypervisor");
        let scratch = tempfile::tempdir().expect("a temporary directory");
        let (root, archive) = (scratch.path().join("root"), scratch.path().join("initrd"));
        self.fill_initramfs(&root, job).expect("the initramfs");
        machine.sh(&format!(
            "cd '{}'; find . | busybox cpio -o -H newc > '{}'",
            root.display(),
            archive.display()
        ));

        let mut command = machine.command("qemu-system-x86_64");
        // KVM is missing or hangs on many virtual machines, and this is quick enough without.
        command
            .args(["-accel", "tcg", "-cpu", "qemu64", "-m", "1536"])
            // The guest's clock counts its instructions, so a busy machine expires no deadline.
            .args(["-icount", "shift=0", "-no-reboot"])
            .args(["-nodefaults", "-nic", "none", "-display", "none"])
            .args(["-serial", "stdio", "-virtfs"])
            .arg("local,path=/,mount_tag=machine,readonly=on,security_model=none,multidevs=remap")
            .args(["-append", KERNEL_ARGUMENTS])
            .arg("-kernel")
            .arg(self.kernel.join("vmlinuz"))
            .arg("-initrd")
            .arg(archive);
        let mut qemu = Daemon::spawn(&format!("Linux {}", self.series), command);
        wait_for("the guest to power off", TIME_LIMIT, || {
            qemu.exit_status().ok_or("still running")
        });
        qemu.log().replace('\r', "")
    }

    fn fill_initramfs(&self, root: &Path, job: &str) -> anyhow::Result<()> {
        let release = fs::read_dir(self.kernel.join("lib/modules"))?.next();
        let modules = release.expect("a directory of modules")?.path();
        let copies = root.join(modules.strip_prefix(&self.kernel)?);
        let index = fs::read_to_string(modules.join("modules.dep"))?;
        let is_for_boot = |line: &&str| {
            let mut names = BOOT_MODULES.iter();
            names.any(|name| line.contains(&format!("/{name}.ko:")))
        };
        let needed = index.lines().filter(is_for_boot);
        let files = needed.flat_map(|line| line.split([':', ' ']));
        for file in files.chain(["modules.dep", "modules.builtin"]) {
            if !file.is_empty() {
                fs::create_dir_all(copies.join(file).parent().expect("a directory"))?;
                fs::copy(modules.join(file), copies.join(file))?;
            }
        }
        let busybox = tools::find_program("busybox").expect("`cargo xtask setup` fetches busybox");
        fs::copy(busybox, root.join("busybox"))?;
        fs::write(root.join("kernel"), self.kernel.display().to_string())?;
        fs::write(root.join("job"), job)?;
        fs::write(root.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(root.join("init"), PermissionsExt::from_mode(0o755))?;
        Ok(())
    }
}

/// Cargo builds test programs into one directory, and names each with a hash.
fn datapath_tests(own: &Path) -> PathBuf {
    let siblings = fs::read_dir(own.with_file_name("")).expect("this program's directory");
    let programs = siblings.flatten().filter(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.starts_with("datapath-") && !name.contains('.')
    });
    let newest = programs.max_by_key(|entry| entry.metadata().and_then(|m| m.modified()).ok());
    (newest.expect("`cargo xtask test` builds the datapath tests")).path()
}

//! A virtual machine with no way out, whose root is this machine's, read-only. Its clock
//! counts a nanosecond for each instruction.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use crate::{Daemon, Namespace, product_binary, tools, wait_for};

const SERIES_VARIABLE: &str = "OVERLAY_GUEST_KERNEL";
/// What it takes to mount the root.
const BOOT_MODULES: [&str; 3] = ["virtio_pci", "9pnet_virtio", "9p"];
/// The last four only save time. Without `norandmaps`, QEMU translates a program anew at each run.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 norandmaps mitigations=off init_on_alloc=0 cryptomgr.notests";
const TIME_LIMIT: Duration = Duration::from_mins(60);

pub struct Guest {
    /// QEMU's name for it. The plainest is the quickest to emulate.
    pub cpu: &'static str,
    /// Pairs of virtio-net devices, from eth0 on. Each is joined to the other of its pair alone.
    pub wires: usize,
    series: &'static str,
    kernel: PathBuf,
}

impl Guest {
    pub fn new(series: &'static str) -> Self {
        let kernel = tools::cache_dir().join("guests").join(series);
        let kernel = (kernel.canonicalize())
            .unwrap_or_else(|error| panic!("{kernel:?}: {error}; `cargo xtask setup` fetches it"));
        Self {
            cpu: "qemu64",
            wires: 0,
            series,
            kernel,
        }
    }

    pub fn is_this_machine() -> bool {
        env::var_os(SERIES_VARIABLE).is_some()
    }

    /// Runs a shell script, which finds the lab's tools and binaries. Returns all that the guest printed.
    pub fn run(&self, script: &str) -> String {
        let agent = product_binary("overlay-agent");
        let variables = [
            ("PATH", tools::search_path()),
            ("OVERLAY_CACHE_DIR", tools::cache_dir().into()),
            ("OVERLAY_BIN_DIR", agent.with_file_name("").into()),
            (
                "OVERLAY_RELEASED_DIR",
                env::var_os("OVERLAY_RELEASED_DIR").unwrap_or_default(),
            ),
            ("TMPDIR", "/dev/shm".into()),
            ("TERM", "dumb".into()),
            (SERIES_VARIABLE, self.series.into()),
        ];
        let exports =
            variables.map(|(name, value)| format!("export {name}='{}'\n", value.display()));
        let driver = match self.wires {
            0 => "",
            // The kernel loads no driver for a device by itself.
            _ => "nsenter --target 1 --mount --root /bin/modprobe virtio_net\n",
        };
        let job = &(exports.concat() + driver + script);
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
            .args(["-accel", "tcg", "-cpu", self.cpu, "-m", "1536"])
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
        for end in 0..2 * self.wires {
            command.args(["-netdev", &format!("hubport,id=end{end},hubid={}", end / 2)]);
            command.args([
                "-device",
                &format!("virtio-net-pci,netdev=end{end},romfile="),
            ]);
        }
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
        fs::write(root.join("init"), include_str!("guest-init.sh"))?;
        fs::set_permissions(root.join("init"), PermissionsExt::from_mode(0o755))?;
        Ok(())
    }
}

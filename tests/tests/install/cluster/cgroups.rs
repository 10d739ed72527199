//! A cgroup of its own for each node, so that kubelets neither meet nor touch the machine's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::{Duration, Instant};

const ROOT: &str = "/sys/fs/cgroup";

/// One directory in each hierarchy. Drop it after the processes in it.
pub struct Cgroups {
    directories: Vec<PathBuf>,
    /// Shell commands that mount the hierarchies inside the node's cgroup namespace.
    pub mount_script: String,
}

impl Cgroups {
    pub fn new() -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let name = format!("overlay-lab-{}-{serial}", std::process::id());
        match Path::new(ROOT).join("cgroup.controllers").exists() {
            true => Self::version_2(&name),
            false => Self::version_1(&name),
        }
    }

    /// Only a group without processes can hand controllers down, so ours goes under the root, and
    /// the node's processes move into a leaf.
    fn version_2(name: &str) -> Self {
        let directory = Path::new(ROOT).join(name);
        fs::create_dir(&directory).expect("root may make a cgroup");
        let mount_script = format!(
            "mount -t cgroup2 cgroup2 {ROOT}
             mkdir {ROOT}/init
             echo 0 > {ROOT}/init/cgroup.procs
             sed 's/[a-z_]\\+/+&/g' {ROOT}/cgroup.controllers > {ROOT}/cgroup.subtree_control"
        );
        Self {
            directories: vec![directory],
            mount_script,
        }
    }

    /// Ours go under the test's own, whose limits then still apply.
    fn version_1(name: &str) -> Self {
        let mut groups = Self {
            directories: Vec::new(),
            mount_script: format!("mount -t tmpfs tmpfs {ROOT}\n"),
        };
        let memberships = fs::read_to_string("/proc/self/cgroup").expect("the kernel has cgroups");
        for line in memberships.lines() {
            let [_, controllers, own] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                panic!("{line:?} is no cgroup membership");
            };
            let hierarchy = Path::new(ROOT).join(controllers.trim_start_matches("name="));
            if controllers.is_empty() || !hierarchy.exists() {
                continue;
            }
            let parent = hierarchy.join(own.trim_start_matches('/'));
            let directory = parent.join(name);
            fs::create_dir(&directory).expect("root may make a cgroup");
            groups.directories.push(directory.clone());
            // A new cpuset is empty, and takes no process.
            for setting in ["cpuset.cpus", "cpuset.mems"] {
                if let Ok(value) = fs::read(parent.join(setting)) {
                    fs::write(directory.join(setting), value)
                        .expect("a child may match its parent");
                }
            }
            let at = hierarchy.display();
            groups.mount_script +=
                &format!("mkdir {at}; mount -t cgroup -o {controllers} cgroup {at}\n");
        }
        groups
    }

    /// Makes the command start in these groups.
    pub fn adopt(&self, command: &mut Command) {
        let open = |directory: &PathBuf| {
            let file = File::options()
                .write(true)
                .open(directory.join("cgroup.procs"));
            file.expect("a cgroup has a list of processes")
        };
        let lists: Vec<File> = self.directories.iter().map(open).collect();
        let join = move || lists.iter().try_for_each(|mut list| list.write_all(b"0"));
        // SAFETY: the closure only writes to open files; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(join) };
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        // The node's processes take a moment to die.
        let deadline = Instant::now() + Duration::from_secs(30);
        for directory in &self.directories {
            while let Err(error) = remove_depth_first(directory) {
                if Instant::now() > deadline {
                    eprintln!("cannot remove the cgroup {}: {error}", directory.display());
                    break;
                }
                thread::sleep(Duration::from_millis(50));
            }
        }
    }
}

fn remove_depth_first(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_depth_first(&entry.path())?;
        }
    }
    fs::remove_dir(directory)
}

# The first process of a node, in new PID, mount, IPC and cgroup namespaces. Its end is that of
# every container. The arguments are the kubelet's.
set -eu

# Mounts are shared with the lab's view of the node, except these, which suit only our namespaces.
mount --make-rprivate /proc
mount -t proc proc /proc
mount -t tmpfs tmpfs /sys/fs/cgroup
mount --make-private /sys/fs/cgroup
. /run/node/mount-cgroups.sh

# The kubelet insists on these machine-wide settings, so it gets files that already hold them.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run/node)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

containerd --config /run/node/containerd.toml --log-level warn &
until [ -S /run/containerd/containerd.sock ]; do
    kill -0 $!
    sleep 0.1
done
kubelet "$@" &
# The shell stays, to reap orphans.
wait $!

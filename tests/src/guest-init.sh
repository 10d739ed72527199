#!/busybox sh
# The guest's first process. It runs /job on the machine's own files, which it can only read.
set -e
/busybox mkdir -p /bin /sbin /proc /dev /machine
/busybox --install -s /bin
ln -s /busybox /sbin/modprobe
export PATH=/bin
mount -t proc proc /proc
mount -t devtmpfs dev /dev
modprobe -a virtio_pci 9pnet_virtio 9p
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 machine /machine

# The kernel runs modprobe in this root, so every later module loads on demand, as on a real node.
rm -r /lib/modules
ln -s "/machine$(cat /kernel)/lib/modules" /lib/modules
# There is no udev to make /dev/net/tun beforehand.
modprobe tun
# flannel needs it, and nothing asks for it by itself.
modprobe br_netfilter

mount -t proc proc /machine/proc
mount -t sysfs sys /machine/sys
mount -t devtmpfs dev /machine/dev
mkdir /machine/dev/shm
mount -t tmpfs shm /machine/dev/shm

# Joining a mount namespace undoes a chroot, so the job's root must be the namespace's own.
job=$(cat /job) unshare -m sh -c 'cd /machine; mount --move . /; exec chroot . /bin/sh -ec "$job"' || true
poweroff -f

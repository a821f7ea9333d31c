#!/busybox sh
# The guest's first process. It lays a throw-away layer over the machine's files, which it sees
# read-only, runs /run/job/command and powers off. Loopback is its only network.
b=/busybox
share=trans=virtio,version=9p2000.L,msize=512000
trap '$b reboot -f' EXIT
set -e
$b mkdir -p /lower /scratch /new
$b mount -t 9p -o $share,ro,cache=loose root /lower
$b mount -t tmpfs scratch /scratch
$b mkdir /scratch/upper /scratch/work
$b mount -t overlay -o lowerdir=/lower,upperdir=/scratch/upper,workdir=/scratch/work root /new
$b mount -t proc proc /new/proc
$b mount -t sysfs sys /new/sys
$b mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
$b mount -t devtmpfs dev /new/dev
$b mount -t tmpfs -o mode=755 run /new/run
$b mkdir -p /new/dev/pts /new/dev/shm /new/run/job
$b mount -t devpts devpts /new/dev/pts
$b mount -t tmpfs shm /new/dev/shm
$b ln -s /proc/self/fd /new/dev/fd
$b mount -t 9p -o $share job /new/run/job
$b cp $b /new/run/busybox
$b ip link set lo up
$b hostname smt-guest
exec $b switch_root /new /run/busybox sh -c '
	/bin/sh /run/job/command </dev/null >>/run/job/output 2>&1
	/run/busybox reboot -f'

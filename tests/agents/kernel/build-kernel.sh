#!/usr/bin/env bash
# build-kernel.sh OUTPUT: a small x86-64 kernel with core scheduling, from Debian's source package.
# It takes about 11 CPU-minutes, and needs gcc make flex bison bc libelf-dev xz-utils.
set -euo pipefail
output=$(realpath -m "$1")
source=linux-source-6.12
directory=$(mktemp -d)
trap 'rm -rf "$directory"' EXIT
cd "$directory"
apt-get download "$source"
dpkg --fsys-tarfile "$source"_*.deb | tar -xO "./usr/src/$source.tar.xz" | xz -dT0 |
  tar -x --exclude='*/drivers/gpu/drm/amd/include' --exclude='*/arch/*/boot/dts'
cd "$source"

enabled=(
  64BIT SMP SCHED_SMT SCHED_MC SCHED_CORE CPU_MITIGATIONS SCHED_DEBUG SCHEDSTATS DEBUG_KERNEL DEBUG_FS
  PRINTK TTY SERIAL_8250 SERIAL_8250_CONSOLE BINFMT_ELF BINFMT_SCRIPT MULTIUSER FUTEX EPOLL EVENTFD
  SIGNALFD TIMERFD SHMEM TMPFS TMPFS_XATTR AIO POSIX_TIMERS FILE_LOCKING ADVISE_SYSCALLS MEMBARRIER
  RSEQ INOTIFY_USER PROC_FS PROC_SYSCTL SYSFS DEVTMPFS BLK_DEV_INITRD HIGH_RES_TIMERS NO_HZ_IDLE ACPI
  PCI PCI_MSI VIRTIO_MENU VIRTIO_PCI VIRTIO_CONSOLE NET UNIX INET NET_9P NET_9P_VIRTIO
  NETWORK_FILESYSTEMS 9P_FS OVERLAY_FS CGROUPS CGROUP_SCHED FAIR_GROUP_SCHED CFS_BANDWIDTH CPUSETS
  CGROUP_CPUACCT NAMESPACES PID_NS VHOST_MENU VHOST_NET KERNEL_GZIP UNWINDER_GUESS
)
# These slow the build or the emulated guest, and no test needs them.
disabled=(
  KERNEL_XZ VT IPV6 WIRELESS ETHTOOL_NETLINK INET_DIAG NET_9P_FD SLUB_TINY DEBUG_MISC INPUT
  MITIGATION_RETPOLINE MITIGATION_RETHUNK MITIGATION_PAGE_TABLE_ISOLATION MITIGATION_SLS
  RD_BZIP2 RD_LZMA RD_XZ RD_LZO RD_LZ4 RD_ZSTD ACPI_AC ACPI_BATTERY ACPI_FAN ACPI_THERMAL
  ACPI_PROCESSOR SCHED_MC_PRIO PCI_QUIRKS PTP_1588_CLOCK
)
make -s tinyconfig >/dev/null
for option in "${enabled[@]}"; do scripts/config -e "$option"; done
for option in "${disabled[@]}"; do scripts/config -d "$option"; done
scripts/config --set-val NR_CPUS 16 --set-str SYSTEM_TRUSTED_KEYS ""
make -s olddefconfig
grep -q '^CONFIG_SCHED_CORE=y' .config
make -s -j"$(nproc)" bzImage
install -D -m 644 arch/x86/boot/bzImage "$output"

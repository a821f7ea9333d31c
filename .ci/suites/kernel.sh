# An emulated guest with SMT and core scheduling, and the libvirt that runs inside it.
apt_install qemu-system-x86 busybox-static libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients systemd openssl
if [ -z "${COREPAIR_TEST_KERNEL:-}" ] && [ ! -e "$COREPAIR_SHARED/labs/kernel/bzImage" ]; then
  apt_install gcc make flex bison bc libelf-dev xz-utils
fi

# The real databases behind the service.
apt_install postgresql redis-server

# The tests start their own PgBouncer. Installing the package would start a system service, so
# only its libraries are installed, and the program is unpacked into the cache.
apt_install libc-ares2 libevent-2.1-7
if [ ! -x "$CI_CACHE/pgbouncer/usr/sbin/pgbouncer" ]; then
  apt-get update -qq
  mkdir -p "$CI_CACHE/pgbouncer"
  (cd "$CI_CACHE/pgbouncer" && apt-get download -qq pgbouncer && dpkg -x pgbouncer_*.deb . && rm pgbouncer_*.deb)
fi
export PATH="$PATH:$CI_CACHE/pgbouncer/usr/sbin"

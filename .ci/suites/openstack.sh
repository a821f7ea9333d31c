# Real Keystone, Placement and Nova, and an older Nova that runs on eventlet. Each has its own
# environment, because Placement owns the import name `placement` and Nova pins its libraries.
apt_install postgresql uwsgi-core uwsgi-plugin-python3

# openstack_environment NAME PYTHON REQUIREMENT...
openstack_environment() {
  local home="$CI_CACHE/$1" constraints=.ci/suites/openstack-constraints.txt uv="$CI_CACHE/uv/bin/uv"
  local expected
  expected="${*:2} $(sha256sum <"$constraints")"
  [ "$(cat "$home/installed" 2>/dev/null)" != "$expected" ] || return 0
  [ -x "$uv" ] || python3 -m pip install --quiet --target "$CI_CACHE/uv" uv==0.14.0
  "$uv" venv --quiet --clear --no-project --python "$2" "$home"
  "$uv" pip install --quiet --cache-dir "$CI_CACHE/uv-cache" --python "$home/bin/python" \
    --constraint "$constraints" "${@:3}"
  echo "$expected" >"$home/installed"
}

# uWSGI's plugin embeds Debian's Python, so this environment must be built for that one.
openstack_environment nova /usr/bin/python3 nova==34.0.0 openstack-placement==16.0.0 \
  keystone==30.0.0 cheroot psycopg2-binary
openstack_environment nova-eventlet "$(command -v python3)" nova==31.3.1
if [ ! -x "$CI_CACHE/nova/bin/haproxy" ]; then
  # Unpacked and not installed, because Debian's package would also start a system service.
  [ -n "${apt_updated:-}" ] || { apt-get update -qq; apt_updated=1; }
  (
    cd "$(mktemp -d)"
    apt-get download -qq haproxy 2>/dev/null
    DEBIAN_FRONTEND=noninteractive apt-get satisfy -y -qq --no-install-recommends \
      "$(dpkg-deb --field haproxy_*.deb Depends)" >/dev/null
    dpkg-deb --extract haproxy_*.deb .
    install usr/sbin/haproxy "$CI_CACHE/nova/bin/"
    rm -r "$PWD"
  )
fi
export COREPAIR_NOVA_PYTHON="$CI_CACHE/nova/bin/python"
export COREPAIR_EVENTLET_NOVA_PYTHON="$CI_CACHE/nova-eventlet/bin/python"

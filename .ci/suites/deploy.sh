# Helm, a kube-apiserver, Compose and promtool, for the tests marked `deploy`.
deploy_tools="$CI_CACHE/deploy"
if [ ! -x "$deploy_tools/bin/kube-apiserver" ]; then
  micromamba create --yes --quiet --prefix "$deploy_tools" --override-channels --channel conda-forge \
    kubernetes-helm kubernetes-server kubernetes-client etcd docker-compose
fi
if [ ! -x "$deploy_tools/bin/promtool" ]; then
  # Unpacked and not installed, because Debian's package would also start a Prometheus server.
  [ -n "${apt_updated:-}" ] || { apt-get update -qq; apt_updated=1; }
  (
    cd "$(mktemp -d)"
    apt-get download -qq prometheus 2>/dev/null
    dpkg-deb --extract prometheus_*.deb .
    install usr/bin/promtool "$deploy_tools/bin/"
    rm -r "$PWD"
  )
fi
export PATH="$deploy_tools/bin:$PATH"

"""The chart, with real Helm against a real kube-apiserver. No pod runs."""

import json
import subprocess
import sys

import pytest
import yaml

from corepair import __version__
from corepair.agents.node.main import main as agent
from support.deployment import assert_command_parses, list_setting_names
from support.job_fixtures import Process
from support.prerequisites import REPOSITORY, find_free_port, find_program

pytestmark = pytest.mark.deploy

CHART = REPOSITORY / "helm"
INGRESS = {
    "enabled": True,
    "host": "corepair.example.org",
    "tlsSecret": "tls",
    "className": "nginx",
}
EVERYTHING = {
    "image": {"repository": "registry.example.org/corepair", "pullSecrets": [{"name": "pull"}]},
    "settings": {"openstack_cloud": "a", "max_queued_jobs": 10**7, "audit_goals": ["repair"]},
    "openstack": {"cloudsSecret": "clouds"},
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
    "extraVolumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    "extraVolumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
    "ingress": INGRESS | {"annotations": {"a.example.org/b": "c"}},
    "agent": {"enabled": True, "caSecret": "ca", "nodeSelector": {"hypervisor": "true"}},
    "monitoring": {"dashboard": True},
}


def run_command(*command, text=None, **options):
    done = subprocess.run(command, input=text, capture_output=True, text=True, **options)
    return done.returncode, done.stdout, done.stderr


def run_helm(*arguments, values):
    tool = find_program("helm", "kubernetes-helm")
    return run_command(tool, *arguments, CHART, "--values", "-", text=json.dumps(values))


def render_chart(values, release="prod"):
    status, text, errors = run_helm("template", release, "--namespace", "corepair", values=values)
    assert status == 0, errors
    return [manifest for manifest in yaml.safe_load_all(text) if manifest]


def index_containers(manifests):
    pods = [
        manifest["spec"]["template"]["spec"]
        for manifest in manifests
        if "template" in manifest.get("spec", {})
    ]
    return {c["name"]: c for pod in pods for c in pod.get("initContainers", []) + pod["containers"]}


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("kubernetes"), find_free_port()
    store, peers = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    etcd = [find_program("etcd", "etcd"), "--data-dir=etcd", f"--listen-peer-urls={peers}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    etcd += [f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}"]
    apiserver = [
        find_program("kube-apiserver", "kubernetes-server"),
        f"--etcd-servers={store}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--cert-dir=certificates",
        "--token-auth-file=tokens.csv",
        "--service-account-issuer=test",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
    ]
    run_command(
        find_program("openssl", "openssl"), "genrsa", "-out", directory / "accounts.key", check=True
    )
    (directory / "tokens.csv").write_text("test,test,test,system:masters\n")
    authority = directory / "certificates/apiserver.crt"
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority)}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (path := directory / "kubeconfig").write_text(json.dumps(config))
    processes = [
        Process(etcd, directory / "etcd.log"),
        Process(apiserver, directory / "apiserver.log"),
    ]
    try:
        processes[1].wait_until(lambda: run_kubectl(path, "get", "--raw", "/readyz")[0] == 0)
        assert run_kubectl(path, "create", "namespace", "corepair")[0] == 0
        yield path
    finally:
        for process in processes:
            process.kill()


def run_kubectl(kubeconfig, *arguments, text=None):
    options = ["--kubeconfig", kubeconfig, "--cache-dir", kubeconfig.parent / "cache"]
    return run_command(
        find_program("kubectl", "kubernetes-client"), *options, *arguments, text=text
    )


def dry_run(kubeconfig, manifests, level):
    """Also enforces the Pod Security Standard `level`."""
    label = f"pod-security.kubernetes.io/warn={level}"
    assert run_kubectl(kubeconfig, "label", "--overwrite", "namespace", "corepair", label)[0] == 0
    options = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    status, _, errors = run_kubectl(
        kubeconfig, "apply", *options, text=yaml.safe_dump_all(manifests)
    )
    return errors if status else None


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_lints(values):
    status, report, errors = run_helm("lint", "--strict", values=values)
    assert status == 0, report + errors


def test_kubernetes_accepts_every_manifest_and_only_the_agent_needs_privileges(kubeconfig):
    manifests = render_chart(EVERYTHING, release="x" * 53)
    assert dry_run(kubeconfig, manifests, "privileged") is None
    assert "hostPID=true" in dry_run(kubeconfig, manifests, "restricted")
    service = [manifest for manifest in manifests if manifest["kind"] != "DaemonSet"]
    assert dry_run(kubeconfig, service, "restricted") is None
    index_containers(service)["api"]["readynessProbe"] = {}
    assert "unknown field" in dry_run(kubeconfig, service, "restricted")


def test_a_release_is_installed_and_upgraded(kubeconfig):
    # The migration's hook would wait for a pod.
    upgrade = ["upgrade", "--install", "--no-hooks", "--kubeconfig", kubeconfig, "corepair"]
    for values in ({}, {"image": {"tag": "next"}, "ingress": INGRESS}):
        status, notes, errors = run_helm(*upgrade, values=values)
        assert status == 0, errors
    assert "COREPAIR_SERVER=https://corepair.example.org" in notes
    deployments = json.loads(run_kubectl(kubeconfig, "get", "deployments", "--output=json")[1])[
        "items"
    ]
    images = {name: container["image"] for name, container in index_containers(deployments).items()}
    assert images == dict.fromkeys(["api", "scheduler", "worker"], "corepair:next")


def test_every_container_runs_a_real_command_with_real_settings_and_no_plaintext_secret():
    manifests = render_chart(EVERYTHING)
    found = index_containers(manifests)
    assert set(found) == {"api", "worker", "scheduler", "migration", "enrol", "hook", "agent"}
    for container in found.values():
        assert container["image"].endswith(f":{__version__}")
        assert_command_parses([*container.get("command", ["corepair"]), *container["args"]])
    values = {variable["name"]: variable.get("value") for variable in found["api"]["env"]}
    assert set(values) - {"TZ"} <= list_setting_names()
    assert [values[f"COREPAIR_{name}"] for name in ("DATABASE", "BROKER", "ADMIN_TOKEN")] == [
        None
    ] * 3
    assert values["COREPAIR_MAX_QUEUED_JOBS"] == "10000000"
    assert values["COREPAIR_AUDIT_GOALS"] == '["repair"]'
    assert "Secret" not in {manifest["kind"] for manifest in manifests}


def test_the_agents_pod_installs_a_hook_that_runs_without_the_image(tmp_path):
    own = {"stateDir": str(tmp_path / "state"), "hookPython": sys.executable}
    found = index_containers(render_chart(EVERYTHING | {"agent": EVERYTHING["agent"] | own}))
    writable = {
        name: [
            mount["mountPath"] for mount in found[name]["volumeMounts"] if not mount.get("readOnly")
        ]
        for name in ("hook", "agent")
    }
    assert writable == {"hook": [own["stateDir"], "/host/etc/libvirt"], "agent": [own["stateDir"]]}
    (tmp_path / "proc/1").mkdir(parents=True)
    (tmp_path / "proc/1/root").symlink_to("/")
    assert (
        agent([str(tmp_path) if word == "/host" else word for word in found["hook"]["args"]]) == 0
    )
    hook = tmp_path / "etc/libvirt/hooks/qemu.d/corepair"
    assert run_command(hook, "vm", "prepare", "begin", text="<domain/>", cwd=tmp_path) == (
        0,
        "",
        "",
    )
    without = EVERYTHING | {"agent": EVERYTHING["agent"] | {"hookPython": ""}}
    assert "hook" not in index_containers(render_chart(without))


def test_the_monitoring_objects_carry_the_files_and_select_the_api():
    switches = dict.fromkeys(["serviceMonitor", "alerts", "dashboard"], True)
    manifests = render_chart({"monitoring": switches | {"labels": {"release": "prometheus"}}})
    kinds = {manifest["kind"]: manifest for manifest in manifests}
    rules = yaml.safe_load((CHART / "monitoring/alerts.yaml").read_text())
    assert kinds["PrometheusRule"]["spec"] == rules
    assert kinds["PrometheusRule"]["metadata"]["labels"]["release"] == "prometheus"
    assert json.loads(kinds["ConfigMap"]["data"]["corepair.json"])["panels"]
    monitor, labels = kinds["ServiceMonitor"]["spec"], kinds["Service"]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    assert labels[monitor["jobLabel"]] == "corepair"
    (endpoint,), (port,) = monitor["endpoints"], kinds["Service"]["spec"]["ports"]
    assert (endpoint["port"], endpoint["path"]) == (port["name"], "/metrics")
    assert endpoint["authorization"]["credentials"] == {"name": "corepair-metrics", "key": "token"}
    assert port["targetPort"] == index_containers(manifests)["api"]["ports"][0]["name"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"api": {"replica": 3}}, "replica"),
        ({"settings": {"admin_token": "in the clear"}}, "admin_token"),
        ({"ingress": INGRESS | {"tlsSecret": ""}}, "tlsSecret is needed"),
        ({"agent": {"enabled": True, "server": "https://a"}}, "must select the hypervisors"),
        ({"agent": EVERYTHING["agent"]}, "agent.server is needed"),
    ],
)
def test_values_that_are_misspelt_or_unsafe_are_refused(values, complaint):
    status, _, errors = run_helm("template", values=values)
    assert status != 0 and complaint in errors

"""Real Keystone, Placement and Nova on loopback, with fake hypervisors and corepair's filter.

Each API is served by uWSGI behind HAProxy, with the options that kolla-ansible sets.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psycopg
import pytest

from support.prerequisites import REPOSITORY, find_free_port
from support.servers import Postgres, wait_until

HOSTS = ["cmp1", "cmp2", "cmp3", "cmp4"]
SERVICES = ("keystone", "placement", "nova")
PLUGIN = "corepair.agents.nova.scheduler"


def get_nova_python(variable="COREPAIR_NOVA_PYTHON"):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to an interpreter with Nova, as .ci/suites/openstack.sh does")
    return os.environ[variable]


def format_plugin_settings(weigher=True):
    """The lines of nova.conf that docs/openstack.md gives."""
    filters = "ComputeFilter,ComputeCapabilitiesFilter,ImagePropertiesFilter,"
    filters += "ServerGroupAntiAffinityFilter,ServerGroupAffinityFilter,CorepairFilter"
    weighers = "nova.scheduler.weights.all_weighers" + f",{PLUGIN}.CorepairWeigher" * weigher
    return f"""[filter_scheduler]
available_filters = nova.scheduler.filters.all_filters
available_filters = {PLUGIN}.CorepairFilter
enabled_filters = {filters}
weight_classes = {weighers}
"""


class CloudDeployment:
    """A cloud that runs in a directory. It reserves a port for corepair."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.ports = json.loads((self.directory / "plan.json").read_text())["ports"]
        self.urls = {name: f"http://127.0.0.1:{port}" for name, port in self.ports.items()}
        self.clouds_file = self.directory / "clouds.yaml"
        self.token_file = self.directory / "corepair.token"
        self.cache_file = self.directory / "corepair/policy.json"
        self.break_glass_file = self.directory / "corepair/break-glass"
        self.nova_log = self.directory / "nova.log"

    def get_credentials(self, user="admin", project="admin"):
        return {
            "auth_url": self.urls["keystone"] + "/v3",
            "username": user,
            "password": "lab",
            "user_domain_id": "default",
        } | ({"project_name": project, "project_domain_id": "default"} if project else {})

    def restart_compute(self, host):
        (request := self.directory / f"{host}.restart").touch()
        wait_until(lambda: not request.exists(), f"{host} to restart")

    def set_vm_state(self, server, state):
        """For a state that only another nova.conf would lead to."""
        with psycopg.connect((self.directory / "nova.url").read_text()) as database:
            database.execute("UPDATE instances SET vm_state = %s WHERE uuid = %s", (state, server))

    @contextlib.contextmanager
    def unmap_host(self, host):
        """The state of a host before `nova-manage cell_v2 discover_hosts`."""
        statement = "UPDATE host_mappings SET host = %s WHERE host = %s"
        url = (self.directory / "nova.url").read_text() + "_api"
        with psycopg.connect(url, autocommit=True) as database:
            database.execute(statement, ("unmapped", host))
            try:
                yield
            finally:
                database.execute(statement, (host, "unmapped"))

    def open_connection(self, user="admin", project="admin", **overrides):
        import openstack

        credentials = self.get_credentials(user, project) | overrides
        return openstack.connect(load_yaml_config=False, load_envvars=False, **credentials)


def _configure_services(site, python, databases):
    directory = site.directory
    account = "auth_type = password\n"
    account += "".join(f"{key} = {value}\n" for key, value in site.get_credentials().items())
    tokens = f"[keystone_authtoken]\nwww_authenticate_uri = {site.urls['keystone']}\n{account}"
    site.clouds_file.write_text(json.dumps({"clouds": {"lab": {"auth": site.get_credentials()}}}))
    shutil.copy(Path(python).parents[1] / "etc/nova/api-paste.ini", directory)
    (directory / "keystone.conf").write_text(f"""[DEFAULT]
transport_url = fake:/
[database]
connection = {databases}keystone
[identity]
password_hash_rounds = 4
[cache]
enabled = true
backend = dogpile.cache.memory
[token]
expiration = 86400
[fernet_tokens]
key_repository = {directory}/fernet
[fernet_receipts]
key_repository = {directory}/fernet
""")
    (directory / "placement.conf").write_text(f"""[placement_database]
connection = {databases}placement
sync_on_startup = true
{tokens}""")
    (directory / "nova.conf").write_text(f"""[DEFAULT]
host = controller
my_ip = 127.0.0.1
transport_url = fake:/
state_path = {directory}
compute_driver = fake.Hypervisor
allow_resize_to_same_host = true
cpu_allocation_ratio = 1.0
service_down_time = 3600
report_interval = 5
rpc_response_timeout = 300
[api]
# Every list takes several pages.
max_limit = 3
response_validation = ignore
[compute]
# One test's failed build would steer the next test's boots.
consecutive_build_service_disable_threshold = 0
[oslo_concurrency]
lock_path = {directory}/locks
[database]
connection = {databases}nova
[api_database]
connection = {databases}nova_api
[vnc]
enabled = false
[quota]
driver = nova.quota.NoopQuotaDriver
[oslo_messaging_notifications]
driver = noop
{format_plugin_settings()}
[corepair]
url = {site.urls["corepair"]}
token_file = {site.token_file}
timeout_seconds = 60
retry_seconds = 0
cache_refresh_seconds = 1
[placement]
{account}[neutron]
{account}[service_user]
{account}{tokens}""")


def _configure_uwsgi(site, python, service):
    """Returns the command. One process with threads stands in for kolla-ansible's several."""
    (site_packages,) = Path(python).parents[1].glob("lib/python*/site-packages")
    # Concurrent claims on one provider make Placement 16.0 overfill it or, with retries off,
    # reject a claim that fits. Nova's scheduler threads still call the filter concurrently.
    thread_count = 1 if service == "placement" else 12
    (path := site.directory / f"{service}-uwsgi.ini").write_text(f"""[uwsgi]
plugins = http,python3
http = 127.0.0.1:{site.ports[f"{service}-backend"]}
http-timeout = 300
add-header = Connection: close
buffer-size = 65535
master = true
lazy-apps = true
thunder-lock = true
enable-threads = true
threads = {thread_count}
need-app = true
no-orphans = true
disable-logging = true
pythonpath = {site_packages}
pythonpath = {REPOSITORY / "src"}
env = LAB_ROLE={service}
env = LAB_DIRECTORY={site.directory}
wsgi-file = {Path(__file__).with_name("cloud_roles.py")}
""")
    return ["uwsgi-core", "--ini", path]


def _configure_haproxy(site, python):
    """Returns the command."""
    text = """global
  maxconn 200
defaults
  mode http
  option redispatch
  option forwardfor
  retries 3
  timeout http-request 10s
  timeout http-keep-alive 10s
  timeout connect 10s
  timeout client 5m
  timeout server 5m
"""
    for service in SERVICES:
        text += f"""listen {service}
  bind 127.0.0.1:{site.ports[service]}
  http-request del-header X-Forwarded-Proto
  server controller 127.0.0.1:{site.ports[f"{service}-backend"]}
"""
    (path := site.directory / "haproxy.cfg").write_text(text)
    return [Path(python).with_name("haproxy"), "-db", "-f", path]


def _kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _has_conductor_heartbeat(connection):
    services = connection.compute.get("/os-services?binary=nova-conductor").json()["services"]
    return services[0]["updated_at"]


@contextlib.contextmanager
def deploy_cloud(directory):
    python, directory = get_nova_python(), Path(directory)
    names = (*SERVICES, *(f"{name}-backend" for name in SERVICES), "stubs", "corepair")
    plan = {"hosts": HOSTS, "ports": {name: find_free_port() for name in names}}
    (directory / "plan.json").write_text(json.dumps(plan))
    site, processes = CloudDeployment(directory), {}
    environment = os.environ | {
        f"OS_{name.upper()}_CONFIG_DIR": str(directory) for name in SERVICES
    }
    environment |= {"PYTHONPATH": "", "PYTHONWARNINGS": "ignore"}

    def is_ready(role):
        for name, process in processes.items():
            assert process.poll() is None, (directory / f"{name}.log").read_text()[-5000:]
        return (directory / f"{role}.ready").exists()

    with Postgres(durable=False) as postgres, contextlib.ExitStack() as stack:
        for name in ("keystone", "placement", "nova", "nova_api", "nova_cell0"):
            postgres.create_database(name)
        (directory / "nova.url").write_text(postgres.get_url("nova"))
        _configure_services(
            site, python, postgres.get_url("").replace("postgresql:", "postgresql+psycopg2:")
        )
        commands = {service: _configure_uwsgi(site, python, service) for service in SERVICES}
        for role, command in ({"haproxy": _configure_haproxy(site, python)} | commands).items():
            with (directory / f"{role}.log").open("w") as log:
                processes[role] = subprocess.Popen(
                    ["setpriv", "--pdeathsig", "KILL", *command],
                    env=environment,
                    cwd=directory,
                    stdout=log,
                    stderr=log,
                    process_group=0,
                )
            stack.callback(_kill_process_group, processes[role])
        wait_until(lambda: is_ready("keystone") and is_ready("placement"), "Keystone", 500)
        identity = site.open_connection().identity
        for kind, url in {
            "compute": site.urls["nova"] + "/v2.1",
            "placement": site.urls["placement"],
            "image": site.urls["stubs"] + "/image",
            "network": site.urls["stubs"] + "/network",
        }.items():
            service = identity.create_service(type=kind, name=kind)
            for interface in ("public", "internal"):
                identity.create_endpoint(
                    service_id=service.id, interface=interface, url=url, region_id="R1"
                )
        (directory / "catalog.ready").touch()
        wait_until(lambda: is_ready("nova"), "Nova", 500)
        with site.open_connection() as connection:
            wait_until(lambda: _has_conductor_heartbeat(connection), "nova-conductor's heartbeat")
        yield site

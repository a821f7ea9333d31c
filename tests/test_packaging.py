"""The package works when it is installed outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile

import httpx
import pytest

from support.prerequisites import REPOSITORY, find_free_port, find_program
from support.servers import wait_until

pytestmark = pytest.mark.packaging

FLEET = {
    "hosts": [{"name": "h", "cores": 2, "memory_mb": 4096, "boundary": "vm"}],
    "vms": [{"name": "v", "tenant": "t", "vcpus": 3, "memory_mb": 512}],
}
CLEAN = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
PARTS = (
    "agents",
    "api",
    "cli",
    "control",
    "formats",
    "migrations",
    "placement",
    "reports",
    "solver",
)


def run_command(*words, **options):
    done = subprocess.run(words, env=CLEAN, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    if not (REPOSITORY / ".git").exists():
        pytest.skip("run this from a git checkout")
    directory = tmp_path_factory.mktemp("clone")
    run_command(find_program("git", "git"), "clone", "--quiet", REPOSITORY, directory)
    return directory


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from the source distribution, as an installer would."""
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--outdir", directory, clone, cwd=directory)
    return next(directory.glob("*.whl"))


def test_the_wheel_holds_every_file_under_one_import_name(clone, wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    tracked = run_command("git", "ls-files", *PARTS, cwd=clone).split()
    assert packed == {f"corepair/{name}" for name in (*tracked, "__init__.py", "py.typed")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_places_and_serves_beside_openstack_placement(
    source, clone, wheel, tmp_path
):
    venv.create(tmp_path / "venv")
    python, corepair = (tmp_path / "venv/bin" / name for name in ("python", "corepair"))
    requirement = wheel if source == "wheel" else f"git+{clone.as_uri()}"
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"
    run_command(*pip, "--no-deps", requirement, "openstack-placement", cwd=tmp_path)
    # Reuses this environment's libraries, without its .pth files.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    script = (
        "import placement, corepair.placement as ours; print(placement.__file__, ours.__file__)"
    )
    assert run_command(python, "-c", script, cwd=tmp_path).split() == [
        str(packages / "placement/__init__.py"),
        str(packages / "corepair/placement/__init__.py"),
    ]

    (tmp_path / "fleet.json").write_text(json.dumps(FLEET))
    placed = json.loads(run_command(corepair, "place", "fleet.json", "--json", cwd=tmp_path))
    assert placed["placements"] == {"v": "h"}

    port, token = find_free_port(), "a-token-that-is-long-enough-for-this-test"
    environment = CLEAN | {"COREPAIR_ADMIN_TOKEN": token}
    server = subprocess.Popen(
        [corepair, "serve", "--port", str(port)], cwd=tmp_path, env=environment
    )
    headers = {"Authorization": f"Bearer {token}"}
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers) as api:

            def is_ready():
                try:
                    return api.get("/readyz").is_success
                except httpx.TransportError:
                    return False

            wait_until(is_ready)
            api.post("/v1/fleet", json={"hosts": FLEET["hosts"]}).raise_for_status()
            assert api.post("/v1/vms", json=FLEET["vms"][0]).json()["host"] == "h"
    finally:
        server.terminate()
        server.wait()

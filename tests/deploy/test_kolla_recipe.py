"""The kolla-ansible recipe in docs/openstack.md, as far as it runs without a container engine."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml
from jinja2 import Environment, StrictUndefined
from jinja2.nativetypes import NativeEnvironment

from corepair.agents.node.install import HOOK_PATH
from corepair.agents.node.libvirt import read_sched_core_setting
from support.prerequisites import REPOSITORY

MANUAL = (REPOSITORY / "docs/openstack.md").read_text()
RECIPE = MANUAL.split("\n## kolla-ansible\n")[1].split("\n## ")[0]
SITE_VOLUME = "/site:/site"


def get_snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", RECIPE, re.DOTALL)


def render_volumes(service, group_names):
    variables = yaml.safe_load(get_snippets("yaml")[0])
    template = NativeEnvironment(undefined=StrictUndefined).from_string(
        variables[f"nova_{service}_extra_volumes"]
    )
    return template.render(variables, nova_extra_volumes=[SITE_VOLUME], group_names=group_names)


def run_host_commands(root, docker_status):
    """Run the hypervisor's snippet with its paths under `root`. Returns the calls of docker."""
    script = re.sub(r"(?<=\s)/(etc|var)/", rf"{root}/\1/", get_snippets("console")[0])
    stub = f'docker() {{ echo "$*"; return {docker_status}; }}\n'
    result = subprocess.run(["sh", "-c", stub + script], capture_output=True, text=True)
    assert result.stderr == ""
    return [line.split() for line in result.stdout.splitlines()]


def test_volumes_keep_the_sites_own_and_reach_only_prepared_hosts():
    assert render_volumes("libvirt", ["compute"]) == [SITE_VOLUME]
    site, *added = render_volumes("libvirt", ["compute", "corepair"])
    targets = [volume.split(":")[1] for volume in added]
    assert (site, targets) == (
        SITE_VOLUME,
        [f"/{Path(HOOK_PATH).parent}", "/var/lib/corepair-agent"],
    )


def test_break_glass_commands_write_to_the_schedulers_volume():
    site, volume = render_volumes("scheduler", ["control"])
    # kolla sets state_path to /var/lib/nova.
    default = re.search(r"`break_glass_file` \| `\$state_path(.*?)`", MANUAL)[1]
    path = f"/var/lib/nova{default}"
    assert (site, volume.split(":")[1]) == (SITE_VOLUME, str(Path(path).parent))
    assert get_snippets("console")[1].splitlines() == [
        f"docker exec nova_scheduler {program} {path}" for program in ("touch", "rm")
    ]


@pytest.mark.parametrize("has_sched_core", [True, False])
def test_agent_reads_the_qemu_conf_that_kolla_renders(tmp_path, has_sched_core):
    calls = run_host_commands(tmp_path, docker_status=0)
    assert [call[call.index("corepair:latest") + 1] for call in calls] == [
        "install",
        "enrol",
        "run",
    ]
    text = (
        Environment(trim_blocks=True)
        .from_string(get_snippets("jinja")[0])
        .render(
            lookup=lambda *_: 'user = "nova"\n',
            role_path="nova-cell",
            group_names=["corepair_sched_core"] if has_sched_core else [],
        )
    )
    assert text.startswith('user = "nova"\n')
    (tmp_path / "etc/kolla/nova-libvirt").mkdir(parents=True)
    (tmp_path / "etc/kolla/nova-libvirt/qemu.conf").write_text(text)
    assert f"{tmp_path}/etc/corepair/libvirt:/etc/libvirt" in calls[-1]
    (tmp_path / "etc/libvirt").symlink_to(tmp_path / "etc/corepair/libvirt")
    assert (read_sched_core_setting(tmp_path) == "full") == has_sched_core


def test_a_failed_install_starts_no_agent(tmp_path):
    assert len(run_host_commands(tmp_path, docker_status=2)) == 1

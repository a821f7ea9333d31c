"""Usage: clients.py {agent,filter} SERVER_URL TOKEN DIRECTORY. Runs on the released code.

Runs the released agent or Nova filter against a service, and prints the results as JSON.
"""

import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from corepair.agents.node.daemon import Daemon
from corepair.agents.node.main import main
from corepair.agents.node.node import Node
from corepair.agents.node.state import State
from corepair.agents.nova.adviser import Adviser, Options
from corepair.agents.nova.protocol import Question, ServerGroup
from support.hypervisor import Hypervisor, TableKernel


def create_daemon(root, kernel=None):
    return Daemon(Node(root, kernel or TableKernel()), State(root / "state"))


def create_adviser(url, token, cache_file):
    return Adviser(Options(url, token, None, None, 60, 0, str(cache_file), 60, 3600, ""))


def run_agent_command(root, *arguments):
    with redirect_stdout(sys.stderr):
        assert main([*arguments, "--sysroot", str(root), "--state-dir", str(root / "state")]) == 0


def run_agent(url, enrolment_token, directory):
    """The agent of edge-2 rotates its token, enforces and delivers. Then edge-3 enrols."""
    hypervisor = Hypervisor(directory / "edge-2-running", TableKernel())
    hypervisor.state_folder.rmdir()
    hypervisor.state_folder.symlink_to(directory / "edge-2/state")
    try:
        hypervisor.start_vm("instance-1", 1, id="sampled-2")
        run_agent_command(hypervisor.root, "rotate")
        daemon = create_daemon(hypervisor.root, hypervisor.kernel)
        daemon.policy = None
        daemon.link.fetch_policy(wait_s=0)
        daemon.link.send_report(daemon.run_pass())
        daemon.link.send_samples()
    finally:
        hypervisor.close()
    os.environ["COREPAIR_ENROLMENT_TOKEN"] = enrolment_token
    new_root = Hypervisor(directory / "edge-3", TableKernel()).root
    run_agent_command(new_root, "enrol", "--server", url, "--host", "edge-3")
    return asdict(daemon.policy)


def run_filter(url, token, directory):
    adviser = create_adviser(url, token, directory / "new-filter-cache.json")
    adviser.cache.refresh(adviser._client(), 60, 0)
    candidates, group = {"cell": ["nova-1", "nova-2"]}, ServerGroup("group-1", "anti-affinity")
    question = Question("new-server", "acme", 2, 1024, candidates, "m2", group=group)
    return {
        "from_service": asdict(adviser.answer(question)),
        "from_cache": asdict(adviser.cache.read().answer(question)),
    }


if __name__ == "__main__":
    run_client = {"agent": run_agent, "filter": run_filter}[sys.argv[1]]
    print(json.dumps(run_client(sys.argv[2], sys.argv[3], Path(sys.argv[4]))))

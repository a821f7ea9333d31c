"""Runs Nova's real scheduling loop with the plugin, on hosts in memory, under Nova's interpreter.

It reads one JSON request a line, and answers each with the hosts that Nova selected for every
server (its alternates included) and the lines that the plugin logged. Only Placement is left out.
"""

import collections
import json
import logging
import os
import runpy
import sys
import uuid
from pathlib import Path
from unittest import mock

peer = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/peers/nova_pipeline.py"))
peer["load_nova"]()

from nova import exception, objects  # noqa: E402
from nova.scheduler import manager  # noqa: E402

manager.SchedulerManager.placement_client = mock.Mock()
scheduler = object.__new__(manager.SchedulerManager)
logged = []


class CollectingHandler(logging.Handler):
    def emit(self, record):
        logged.append(self.format(record))


def schedule_request(request):
    hosts = peer["build_host_states"](request["hosts"])
    for host in hosts:
        host.cell_uuid = str(uuid.UUID(int=1))
        host.failed_builds = int(host.host in request.get("failing", ()))
    servers = [str(uuid.uuid4()) for _ in range(request.get("servers", 1))]
    spec = peer["build_request_spec"](
        request.get("vcpus", 1), "acme", request.get("specs"), num_instances=len(servers)
    )
    if "policy" in request:
        spec.instance_group = objects.InstanceGroup(
            uuid=str(uuid.uuid4()), policy=request["policy"], members=servers, hosts=[]
        )
        spec.instance_group.policies = [request["policy"]]
    scheduler._get_all_host_states = lambda *_: iter(hosts)
    candidates = collections.defaultdict(lambda: [{"mappings": {}}])
    candidates["any"] = []
    try:
        with mock.patch.object(manager.utils, "claim_resources", return_value=True):
            chosen = scheduler._schedule(spec._context, spec, servers, candidates, {}, "1.36", True)
    except exception.NoValidHost:
        chosen = []
    selected = [[selection.service_host for selection in selections] for selections in chosen]
    return dict(zip(servers, selected, strict=False))


def handle_request(request):
    logged.clear()
    selected = schedule_request(request)
    print(json.dumps({"selected": selected, "log": "\n".join(logged)}), flush=True)


logging.getLogger("corepair").addHandler(CollectingHandler())
for line in sys.stdin:
    request = json.loads(line)
    if "config" in request:
        scheduler.host_manager = peer["build_host_manager"]([request["config"]])
    if not request.get("fork"):
        handle_request(request)
    elif child := os.fork():
        os.waitpid(child, 0)
    else:
        if "eventlet" in sys.modules:
            sys.modules["eventlet"].hubs.use_hub()  # As oslo.service does in its workers.
        handle_request(request)
        os._exit(0)

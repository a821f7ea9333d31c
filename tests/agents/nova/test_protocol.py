import json
from dataclasses import replace

import pytest

from corepair.agents.nova.protocol import (
    FilterPolicy,
    SchedulingRequest,
    decode_policy,
    encode_policy,
)
from corepair.placement.model import BUILT_IN_TIERS, Tier
from support.fleets import make_host

ADOPTED = [
    make_host("isolating"),
    make_host("gold", traits=["ssd", "unused"]),
    make_host("plain", boundary="host"),
    make_host("silent"),
    make_host("drained", state="maintenance"),
]
POLICY = FilterPolicy(
    "vm",
    {**BUILT_IN_TIERS, "gold": Tier("gold", "vm", frozenset({"ssd"}))},
    {"premium": "gold", "basic": "host"},
    {adopted_host.name: adopted_host for adopted_host in ADOPTED},
    frozenset({"silent"}),
)
REQUEST = SchedulingRequest("s", "acme", 1, 1024, {"cell": [*POLICY.adopted, "not-adopted"]})


@pytest.mark.parametrize(
    ("changes", "hosts"),
    [
        ({}, ["isolating", "gold", "not-adopted"]),
        ({"boundary": "tenant"}, ["isolating", "gold"]),
        ({"project": "premium"}, ["gold"]),
        ({"project": "basic"}, ["isolating", "gold", "plain", "silent"]),
        ({"project": "basic", "boundary": "process"}, []),
    ],
)
def test_stored_policy_passes_only_hosts_that_serve(changes, hosts):
    stored = decode_policy(json.loads(json.dumps(encode_policy(POLICY))))
    response = stored.select_hosts(replace(REQUEST, **changes))
    assert (response.hosts, response.held, bool(response.reason)) == (hosts, False, not hosts)


@pytest.mark.parametrize("document", [None, [], {}, {"version": 1}, {"version": 2}])
def test_decode_policy_rejects_invalid_documents(document):
    with pytest.raises(ValueError, match=r"^policy "):
        decode_policy(document)


def test_fields_of_a_newer_service_are_ignored():
    document = encode_policy(POLICY)
    document["adopted"][0]["later"] = document["later"] = 1
    assert decode_policy(document).adopted["isolating"] == ADOPTED[0]

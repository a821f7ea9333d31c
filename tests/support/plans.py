"""Random fleets and plan requests, and an executor that interleaves a wave's moves at random."""

import random
from dataclasses import replace

from corepair.placement.checker import find_violations
from corepair.placement.occupancy import Occupancy
from corepair.placement.plan import WaveLimits
from corepair.solver.planners.rebalance import plan_rebalance
from corepair.solver.planners.request import RebalanceRequest
from support.fleets import generate_random_fleet


def make_plan(fleet, goal, **options):
    """Uses a long time limit, so that the plan does not depend on machine load."""
    return plan_rebalance(fleet, RebalanceRequest(goal, **{"time_limit": 500, **options}))


def list_move_routes(plan):
    return [(move.vm, move.source, move.target) for move in plan.moves]


def generate_irregular_fleet(seed, hosts=6, vms=22):
    """Half of them break rules. Some VMs are pinned or migrating, and some hosts are down."""
    rng = random.Random(seed)
    fleet = generate_random_fleet(seed, hosts, vms, placed=0.95, legal=seed % 2 == 0)
    domains = ["a", "a", "b"] if rng.random() < 0.2 else [None]
    changed = {
        name: replace(
            host,
            migration_domain=rng.choice(domains),
            state="down" if rng.random() < 0.03 else host.state,
        )
        for name, host in fleet.hosts.items()
    }
    guests = {}
    for name, vm in fleet.vms.items():
        target = rng.choice(list(changed))
        migrates = rng.random() < 0.02 and vm.host not in (None, target)
        guests[name] = replace(
            vm,
            movable=rng.random() > 0.06,
            migrating_to=target if migrates else None,
            utilization=rng.choice([None, rng.random()]),
        )
    return replace(fleet, hosts=changed, vms=guests)


def generate_plan_options(seed, fleet):
    rng, hosts = random.Random(-seed), list(fleet.hosts)
    choices = {
        "hosts": (rng.choice(hosts),),
        "max_moves": rng.randint(0, len(fleet.vms) // 3),
        "limits": WaveLimits(rng.randint(1, 9), rng.randint(1, 30)),
        "headroom": 0.2,
        "n_plus_one": True,
        "evacuate": False,
        "closed_hosts": frozenset([rng.choice(hosts)]),
        "frozen_hosts": frozenset([rng.choice(hosts)]),
        "unobserved_hosts": frozenset([rng.choice(hosts)]),
        "forbidden": frozenset((vm, rng.choice(hosts)) for vm in fleet.vms),
    }
    return {key: value for key, value in choices.items() if rng.random() < 0.2}


def execute_in_random_order(fleet, plan, rng):
    """Start and complete each wave's moves in a random interleaving, validating each start."""
    occupancy = Occupancy(fleet)
    for wave in plan.waves:
        events = [*wave, *wave]
        rng.shuffle(events)
        started = set()
        for move in events:
            vm = fleet.vms[move.vm]
            if move in started:
                occupancy.remove_vm(vm, move.source)
            else:
                assert move.vm in occupancy.residents[move.source]
                assert occupancy.get_rejection_cause(vm, move.target) is None, move
                occupancy.add_vm(vm, move.target)
                started.add(move)
    return occupancy


def measure_violations(occupancy):
    """The excess of each violation, per host and per group."""
    found = {}
    for violation in find_violations(occupancy):
        key = violation.group or (violation.host, violation.rule.replace("threads", "cores"))
        found[key] = found.get(key, 0) + (1 if "threads" in violation.rule else violation.excess)
    return found

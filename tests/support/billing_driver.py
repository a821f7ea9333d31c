"""Drives a service with a settable clock: starts VMs, sends samples and reads reports."""

import itertools
from dataclasses import replace
from datetime import UTC, datetime

from corepair.agents.protocol import Sample, SampleBatch, SampleDelivery
from corepair.control.billing.ingest import ingest_samples
from corepair.control.billing.report import build_statement
from corepair.control.billing.roll_up import roll_up_samples
from corepair.control.billing.times import HOUR_MS, Period
from corepair.control.db.tables import from_ms, to_ms
from support.api_requests import build_host_entry, place_vm, post_fleet

MARCH = to_ms(datetime(2026, 3, 1, tzinfo=UTC))
PRICES = {"host": "0.01", "tenant": "0.02", "vm": "0.03", "process": "0.05"}


def get_time_at_hour(count):
    """The timestamp `count` hours after 1 March 2026."""
    return MARCH + round(count * HOUR_MS)


def build_sample(
    vm, start, end, isolation="enforced", boundary="vm", cpu=None, wait=None, idle=None
):
    """Counters are in hours too."""
    counters = (None if n is None else round(n * 3600e9) for n in (cpu, wait, idle))
    return Sample(
        vm,
        get_time_at_hour(start) / 1000,
        get_time_at_hour(end) / 1000,
        isolation,
        boundary,
        False,
        *counters,
    )


class BillingDriver:
    def __init__(self, service, api):
        self.service, self.api = service, api
        self._sequence = itertools.count(1)
        self._ids = {}
        self.set_clock(0)

    def set_clock(self, hours):
        self.now = get_time_at_hour(hours)
        self.service.store.clock = lambda: from_ms(self.now)
        return self

    def call_api(self, method, path, body=None, **query):
        response = self.api.request(method, path, json=body, params=query)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def load_hosts_and_tiers(self, *hosts):
        tiers = [{"name": name, "boundary": name, "price": float(p)} for name, p in PRICES.items()]
        usual = [build_host_entry(name, 16, smt_leaks=False) for name in ("cmp-1", "cmp-2")]
        post_fleet(self.api, hosts=list(hosts) or usual, tiers=tiers)
        return self

    def put_tier(self, name, boundary, price):
        self.call_api("PUT", f"/v1/tiers/{name}", {"boundary": boundary, "price": price})

    def put_tenant(self, name, tier):
        self.call_api("PUT", f"/v1/tenants/{name}", {"tier": tier})

    def start_vm(self, name, vcpus=1, tenant="acme", on="cmp-1", **overrides):
        """Samples of `name` are then about the first VM that had it."""
        vm = place_vm(self.api, name, vcpus, tenant, candidates=[on], **overrides)
        self._ids.setdefault(name, vm["id"])

    def delete_vm(self, name, **query):
        self.call_api("DELETE", f"/v1/vms/{name}", **query)

    def set_vm_state(self, name, state):
        self.call_api("PUT", f"/v1/vms/{name}/state", {"state": state})

    def observe_vm(self, name, since, vcpus=1, tenant="acme", on="cmp-1", vm_id=None):
        """As a sync does, record that a VM has been running since an earlier time."""
        from corepair.control.inventory.observations import VMObservation, record_observations
        from corepair.control.state.records import VMSpec

        spec = VMSpec(name, tenant, vcpus, 1024)
        with self.service.store.open_transaction("test") as change:
            observation = VMObservation(
                vm_id or name, spec, "running", on, from_ms(get_time_at_hour(since))
            )
            record_observations(change, [observation], change.now, "nova")

    def send_samples(self, *samples, host="cmp-1", sequence=None, stream="s", skew_hours=0):
        """`skew_hours` is how far ahead the agent's clock is."""
        samples = tuple(
            replace(sample, vm=self._ids.get(sample.vm, sample.vm)) for sample in samples
        )
        batch = SampleBatch(stream, sequence or next(self._sequence), samples)
        delivery = SampleDelivery(self.now / 1000 + skew_hours * 3600, (batch,))
        with self.service.database.write() as connection:
            return ingest_samples(connection, host, delivery, self.now)

    def roll_up(self):
        return roll_up_samples(self.service.database, self.now)

    def get_report(self, start=0, end=744, **options):
        options = {"for_operator": True, "with_vms": True} | options
        return build_statement(
            self.service, Period(get_time_at_hour(start), get_time_at_hour(end)), **options
        )

    def get_vm_figures(self, start=0, end=744):
        return {line.vm: line.figures for line in self.get_report(start, end).vms}

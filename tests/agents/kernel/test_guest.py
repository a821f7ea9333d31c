"""All that needs the guest is in this file, so that parallel runs boot it once."""

import json

import pytest

from support.guest import TIMEOUT_S, list_check_names

pytestmark = [pytest.mark.kernel, pytest.mark.timeout(2 * TIMEOUT_S)]


@pytest.mark.parametrize("check", list_check_names())
def test_guest_check_passes(check, guest_results):
    if failure := guest_results.failures[check]:
        pytest.fail(failure, pytrace=False)


def test_real_forced_idle_appears_in_billing_report(guest_results, billing_driver, client_as):
    """The agent in the guest metered two busy VMs of different domains on one core."""
    delivery = json.loads((guest_results.directory / "delivery.json").read_text())
    samples = [sample for batch in delivery["batches"] for sample in batch["samples"]]
    names = {sample["vm"] for sample in samples}
    for name in names:
        billing_driver.observe_vm(name, since=0)
    agent = client_as("agent", host="cmp-1")
    billing_driver.set_clock(1)
    stored = [agent.post("/v1/agent/samples", json=delivery).json()["samples"] for _ in range(2)]
    assert stored == [len(samples), 0]
    billing_driver.set_clock(3).roll_up()

    lines = billing_driver.call_api("GET", "/v1/reports/billing", vms=True)["vms"]
    assert {line["vm"] for line in lines} == names
    for line in lines:
        vm_samples, figures = (
            [sample for sample in samples if sample["vm"] == line["vm"]],
            line["figures"],
        )
        counted = sum(sample["forced_idle_ns"] or 0 for sample in vm_samples) / 1e9
        assert figures["forced_idle_hours"] * 3600 == pytest.approx(counted, abs=1e-5)
        observed_seconds = sum(sample["end"] - sample["start"] for sample in vm_samples)
        assert figures["verified_hours"] * 3600 == pytest.approx(observed_seconds, abs=0.01)
    total = billing_driver.get_report().total
    assert total.forced_idle_hours * 3600 > 0.2
    assert total.delivered_share < 0.75

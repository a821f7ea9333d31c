"""The bill for VMs on a host with a CPU finding that restricts only promised VMs."""

from corepair.control.agents.reports import record_report
from corepair.placement.leaks import Leak
from support.agent_reports import build_report
from support.billing_driver import build_sample


def test_only_a_promised_vm_is_billed_as_violated(empty_billing_driver):
    driver = empty_billing_driver.load_hosts_and_tiers()
    driver.start_vm("unpromised")
    driver.start_vm("promised", boundary="vm")
    leak = Leak("retbleed", "Vulnerable", mitigated=False, promised_only=True)
    record_report(driver.service, "cmp-1", build_report(mitigated=False, leaks=(leak,)))
    driver.set_clock(1).send_samples(
        build_sample("unpromised", 0, 1, "unprotected"), build_sample("promised", 0, 1, "violated")
    )
    hours = {
        name: (vm.violated_hours, vm.unprotected_hours)
        for name, vm in driver.get_vm_figures().items()
    }
    assert hours == {"unpromised": (0, 1), "promised": (1, 0)}

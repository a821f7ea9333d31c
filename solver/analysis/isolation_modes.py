"""The fleet-wide isolation modes that the analyses compare."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from corepair.placement.model import VM, Boundary, Host, HostBoundary, replace_vm


@dataclass(frozen=True, slots=True)
class IsolationMode:
    title: str
    host_boundary: HostBoundary
    vm_boundary: Boundary

    def convert_host(self, host: Host) -> Host:
        # Only Linux lets several VMs share a cookie. Without isolation, all schedulers are equal.
        scheduler = "linux" if self.vm_boundary in ("host", "tenant") else host.scheduler
        return replace(
            host,
            boundary=self.host_boundary,
            scheduler=scheduler,
            mitigated=True,
            awaits_measurement=False,
        )

    def convert_vm(self, vm: VM) -> VM:
        paired = vm.paired and self.host_boundary == "vm"
        return replace_vm(
            vm, boundary=self.vm_boundary, paired=paired, host=None, migrating_to=None
        )


ISOLATION_MODES: Mapping[str, IsolationMode] = {
    "unprotected": IsolationMode("Unprotected", "host", "host"),
    "smt_off": IsolationMode("SMT off (SCAv1)", "process", "process"),
    "cookie_per_vm": IsolationMode("Cookie per VM (SCAv2)", "vm", "vm"),
    "tenant_pairing": IsolationMode("Tenant pairing", "vm", "tenant"),
}

"""The VM list and VM pages. A tenant's pages contain no host data."""

from typing import Any, get_args

from starlette.responses import Response

from corepair.api.dashboard.context import DashboardRequestContext
from corepair.api.dashboard.host_cards import build_host_card
from corepair.api.routes.vms import list_vms
from corepair.api.tenancy import find_vm
from corepair.api.vm_schemas import build_vm_view
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import Isolation, VMRecord, VMState
from corepair.placement.model import BOUNDARIES
from corepair.placement.rejections import describe_cause
from corepair.solver.filters import get_agent_exclusions, summarize_rejections


def show_vms(context: DashboardRequestContext) -> Response:
    if name := context.get_optional_name("name"):
        return context.redirect_to("vm", name=name, tenant=context.get_optional_name("tenant"))
    keys = ("tenant", "host", "state", "tier", "boundary", "isolation")
    filters: dict[str, Any] = {key: context.get_optional_name(key) for key in keys}
    return context.render_page(
        "vms.html",
        page=list_vms(context.service, context.caller, context.get_page_request(), **filters),
        choices={
            "isolation": get_args(Isolation),
            "boundary": BOUNDARIES,
            "state": get_args(VMState),
        },
    )


def show_vm(context: DashboardRequestContext) -> Response:
    with context.service.store.open_view() as cache:
        record = find_vm(
            cache, context.caller, context.get_name(), context.get_optional_name("tenant")
        )
        placement = _describe_placement(cache, record) if context.can_call("read_host") else None
    return context.render_page(
        "vm.html", vm=build_vm_view(record, context.caller), placement=placement
    )


def _describe_placement(cache: FleetCache, record: VMRecord) -> dict[str, Any]:
    """Return the VM's host card, its trust-domain peers, and the other hosts' rejection counts."""
    state, vm = cache.cluster_state, record.vm
    rejections = summarize_rejections(state, vm, excluded=get_agent_exclusions(state, vm))
    card = None if record.host is None else build_host_card(cache, record.host)
    domains = () if card is None else (domain.vms for domain in card.core_map.domains)
    domain_vms = next((vms for vms in domains if any(peer.name == vm.name for peer in vms)), ())
    return {
        "card": card,
        "domain_peers": [
            cache.vms_by_key[peer.name] for peer in domain_vms if peer.name != vm.name
        ],
        "feasible_host_count": len(cache.hosts) - len(record.hosts) - rejections.host_count,
        "rejection_counts": [
            (host_count, describe_cause(cause, host_count))
            for cause, host_count in rejections.causes.items()
        ],
    }

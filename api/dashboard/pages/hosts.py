"""The host list and host pages, with core maps."""

import re
from collections.abc import Callable

from starlette.responses import Response

from corepair.api.dashboard.context import DashboardRequestContext
from corepair.api.dashboard.host_cards import HOST_SORT_KEYS, build_host_card
from corepair.api.routes.hosts import build_host_view, end_maintenance, start_maintenance
from corepair.control.agents.posture import build_host_posture
from corepair.control.agents.repository import read_agents
from corepair.control.inventory.hosts import get_host_record
from corepair.control.state.cache import FleetCache
from corepair.placement.checker import find_host_violations

HOSTS_PER_PAGE = 24

_FILTERS: dict[str, Callable[[FleetCache, str], object]] = {
    "in use": lambda cache, name: cache.vms_by_host[name],
    "overfull": lambda cache, name: cache.cluster_state.occupancy.loads[
        name
    ].list_exceeded_limits(),
    "not active": lambda cache, name: cache.get_host(name).state != "active",
    "not adopted": lambda cache, name: not cache.hosts[name].adopted,
    "agent silent": lambda cache, name: cache.hosts[name].agent == "silent",
    "no agent": lambda cache, name: cache.hosts[name].agent == "none",
    "hypervisor exposed": lambda cache, name: (
        build_host_posture(cache, name, None).hypervisor_exposed
    ),
}


def _get_natural_sort_key(name: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"([0-9]+)", name)]


def show_hosts(context: DashboardRequestContext) -> Response:
    search_text = (context.get_text("search") or "").casefold()
    host_filter, sort_key = (
        _FILTERS.get(context.get_text("only") or ""),
        HOST_SORT_KEYS.get(context.get_text("order") or ""),
    )
    offset = max(context.get_integer("offset") or 0, 0)
    with context.service.store.open_view() as cache:
        loads = cache.cluster_state.occupancy.loads
        names = [
            name
            for name, host in cache.cluster_state.occupancy.hosts.items()
            if search_text in f"{name}\n{host.rack or ''}\n{host.zone or ''}".casefold()
            and (host_filter is None or host_filter(cache, name))
        ]
        names.sort(key=(lambda name: sort_key(loads[name])) if sort_key else _get_natural_sort_key)
        cards = [build_host_card(cache, name) for name in names[offset : offset + HOSTS_PER_PAGE]]
    return context.render_page(
        "hosts.html",
        cards=cards,
        total_count=len(names),
        offset=offset,
        page_size=HOSTS_PER_PAGE,
        filters=_FILTERS,
        orders=HOST_SORT_KEYS,
    )


def show_host(context: DashboardRequestContext) -> Response:
    with context.service.database.read() as connection:
        agent = read_agents(connection, [context.get_name()]).get(context.get_name())
    with context.service.store.open_view() as cache:
        name = get_host_record(cache, context.get_name()).name
        template_values = {
            "host": build_host_view(cache, name),
            "card": build_host_card(cache, name),
            "posture": build_host_posture(cache, name, agent),
            "vms_by_key": {vm.key: vm for vm in cache.vms_by_host[name].values()},
            "violations": list(find_host_violations(cache.cluster_state.occupancy, name)),
        }
    return context.render_page("host.html", **template_values)


def set_maintenance(context: DashboardRequestContext) -> Response:
    route_function = start_maintenance if context.get_text("on") else end_maintenance
    route_function(context.get_name(), context.service, context.caller)
    return context.redirect_to("host", name=context.get_name())

"""Renders core maps for a terminal. Color is redundant with the letters and symbols."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from corepair.placement.formatting import format_truncated_list
from corepair.placement.occupancy import Occupancy
from corepair.reports.core_map import (
    THREAD_SYMBOLS,
    Core,
    CoreMap,
    build_core_map,
    get_domain_letter,
)

MAX_RENDERED_HOSTS = 12

_COLORS = ("cyan", "yellow", "magenta", "green", "bright_blue", "orange3", "medium_purple1")
_STYLED_SYMBOLS = {
    thread: (symbol, "bold reverse red" if thread == "stranded" else "dim")
    for thread, symbol in THREAD_SYMBOLS.items()
}
_MAX_LISTED_VMS = 6


def render_core_maps(occupancy: Occupancy, width: int, hosts: Sequence[str] | None = None) -> Text:
    """Render `hosts` or, by default, the occupied hosts with the most stranded threads.

    The VMs of each domain are listed if `hosts` is given or there are at most 20 domains.
    """
    occupied = [name for name, residents in occupancy.residents.items() if residents]
    names = list(hosts or occupied or occupancy.hosts)
    title = "Cores"
    if hosts is None and len(names) > MAX_RENDERED_HOSTS:
        title = (
            f"Cores of the {MAX_RENDERED_HOSTS} hosts that strand the most, "
            f"of {len(occupied):,} in use"
        )
        names.sort(key=lambda name: -occupancy.loads[name].stranded_threads)
        del names[MAX_RENDERED_HOSTS:]
    core_maps = [
        build_core_map(occupancy.hosts[name], occupancy.residents[name].values()) for name in names
    ]
    list_domains = hosts is not None or sum(len(core_map.domains) for core_map in core_maps) <= 20
    lines = [Text.assemble((title, "bold"), " (accounting, not pinning)")]
    for core_map in core_maps:
        load = occupancy.loads[core_map.host.name]
        usage_text = (
            f"  {load.shared.cores} of {load.capacity.shared.cores} cores,"
            f" {load.memory_mb / 1024:,.0f} of {load.capacity.memory_mb / 1024:,.0f} GB,"
            f" {load.stranded_threads} stranded"
        )
        state = "" if core_map.host.state == "active" else f", {core_map.host.state}"
        warning = ("" if core_map.isolates else ", no isolation", "yellow")
        lines.append(
            Text.assemble((core_map.host.name, "bold"), (usage_text + state, "dim"), warning)
        )
        lines += _render_core_lines(core_map, width)
        if list_domains:
            lines += _render_domain_lines(core_map)
    lines.append(Text("AA one core, a letter for each trust domain   A! stranded thread"))
    lines.append(Text("A- sibling paid for by a process vCPU   .. free   ## reserved"))
    return Text("\n").join(lines)


def _get_styled_letter(domain_index: int) -> tuple[str, str]:
    return get_domain_letter(domain_index), _COLORS[domain_index % len(_COLORS)]


def _render_core(core: Core) -> Text:
    symbols = (
        _STYLED_SYMBOLS.get(thread) or _get_styled_letter(core.domain or 0)
        for thread in core.threads
    )
    return Text.assemble(*symbols)


def _render_core_lines(core_map: CoreMap, width: int) -> Iterator[Text]:
    line = Text(" ")
    for section, cores in groupby(core_map.cores, key=lambda core: core.section):
        style = "bold red" if section == "overfull" else "dim"
        label = [] if section in ("physical", "reserved") else [Text(f"| {section}:", style)]
        for token in (*label, *map(_render_core, cores)):
            if len(line) + 1 + len(token) > width:
                yield line
                line = Text(" ")
            line.append(" ").append_text(token)
    yield line


def _render_domain_lines(core_map: CoreMap) -> Iterator[Text]:
    for domain_index, domain in enumerate(core_map.domains):
        vms = domain.vms
        if not domain.shared:
            detail = f" ({domain.boundary}{', paired' * vms[0].paired})"
        else:
            detail = ": " + format_truncated_list([vm.name for vm in vms], _MAX_LISTED_VMS)
        yield Text.assemble("    ", _get_styled_letter(domain_index), f" {domain.label}{detail}")

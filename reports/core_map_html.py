"""Renders core maps as HTML. Color is redundant with the letters and symbols."""

from collections import Counter
from itertools import groupby
from zlib import crc32

from markupsafe import Markup

from corepair.reports.core_map import THREAD_SYMBOLS, Core, CoreMap, get_domain_letter
from corepair.reports.markup import build_element

COLOR_COUNT = 12
"""The number of CSS classes (d0, d1, ...) that the stylesheet must define."""
MAX_RENDERED_CORES = 1024


def assign_color_classes(core_map: CoreMap) -> list[str]:
    """Hash each domain's label to a CSS class. No class repeats until all are in use."""
    color_indexes: list[int] = []
    for domain in core_map.domains:
        color_index, recent = (
            crc32(domain.label.encode()) % COLOR_COUNT,
            color_indexes[1 - COLOR_COUNT :],
        )
        while color_index in recent:
            color_index = (color_index + 1) % COLOR_COUNT
        color_indexes.append(color_index)
    return [f"d{color_index}" for color_index in color_indexes]


def render_core_map(core_map: CoreMap, highlight: str | None = None) -> Markup:
    """`highlight` names a VM whose domain is outlined."""
    colors = assign_color_classes(core_map)

    def render_core(core: Core) -> Markup:
        letter = "" if core.domain is None else get_domain_letter(core.domain)
        threads = Markup(
            "".join(
                f'<i class="{thread}">{THREAD_SYMBOLS.get(thread, letter)}</i>'
                for thread in core.threads
            )
        )
        if core.domain is None:
            return build_element("span", threads, class_="core", title=core.threads[0])
        domain = core_map.domains[core.domain]
        highlight_class = " chosen" * any(vm.name == highlight for vm in domain.vms)
        return build_element(
            "span",
            threads,
            class_=f"core {colors[core.domain]}{highlight_class}",
            title=domain.label,
        )

    parts = []
    for section, cores in groupby(core_map.cores[:MAX_RENDERED_CORES], lambda core: core.section):
        if section not in ("physical", "reserved"):
            parts.append(build_element("span", section, class_=f"section {section}"))
        parts += [
            render_core(core) * len(list(equal_cores)) for core, equal_cores in groupby(cores)
        ]
    if (hidden_count := len(core_map.cores) - MAX_RENDERED_CORES) > 0:
        parts.append(build_element("span", f"and {hidden_count:,} more cores", class_="section"))
    threads = Counter(thread for core in core_map.cores for thread in core.threads)
    summary = (
        f"Cores of {core_map.host.name}: {len(core_map.domains)} trust domains, "
        f"{threads['busy']} threads in use, {threads['stranded']} stranded, {threads['free']} free"
    )
    return build_element("div", *parts, class_="cores", role="img", aria_label=summary)

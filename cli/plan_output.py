"""Prints a plan, whether it was computed for a file or stored by the service."""

from corepair.cli.output import build_table, get_console, print_omitted_count
from corepair.placement.plan import Plan

_MAX_LISTED_ROWS = 60
_STATUS_MESSAGES = {
    "optimal": "No plan does better.",
    "feasible": "The search stopped gaining.",
    "move_limit": "The limit on moves ended the search.",
    "time_limit": "The time limit ended the search.",
    "interrupted": "The search was interrupted; this is its best plan so far.",
}


def print_plan(plan: Plan) -> None:
    console = get_console()
    rows = [
        (wave_number, move.vm, move.source, move.target, move.reason)
        for wave_number, wave in enumerate(plan.waves, 1)
        for move in wave
    ]
    if rows:
        console.print(build_table(("Wave", "VM", "From", "To", "Reason"), rows[:_MAX_LISTED_ROWS]))
        print_omitted_count(len(rows) - _MAX_LISTED_ROWS)
        console.print()
    before, after = plan.before, plan.after
    metric_rows = [
        ("Hosts in use", before.hosts_used, after.hosts_used),
        ("Stranded threads", before.stranded_threads, after.stranded_threads),
        ("Violations", before.violations, after.violations),
        ("Peak demand per core", before.peak_demand, after.peak_demand),
    ]
    console.print(build_table(("", "Before", "After"), metric_rows))
    console.print(f"\nMoves: {len(rows):,}. Waves: {len(plan.waves):,}.")
    bound = f"{plan.bound:.2f}" if plan.objective == "peak_demand" else f"{plan.bound:,.0f}"
    console.print(
        f"Bound on {plan.objective.replace('_', ' ')}: {bound}; gap {plan.gap:.1%}. "
        + _STATUS_MESSAGES[plan.status]
    )
    for title, hosts in ("Emptied", plan.emptied), ("Spares, to stay on", plan.spares):
        if hosts:
            console.print(f"{title} ({len(hosts):,}): {', '.join(hosts[:_MAX_LISTED_ROWS])}")
            print_omitted_count(len(hosts) - _MAX_LISTED_ROWS)
    for note in plan.notes:
        console.print(note, style="yellow")
    if plan.blocked:
        console.print(f"Blocked: {len(plan.blocked):,}", style="red")
        for vm, cause in list(plan.blocked.items())[:_MAX_LISTED_ROWS]:
            console.print(f"  {vm}: {cause}", soft_wrap=True)
        print_omitted_count(len(plan.blocked) - _MAX_LISTED_ROWS)

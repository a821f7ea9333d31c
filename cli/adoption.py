"""Previews the cost of isolation on hosts, and adopts them."""

from collections.abc import Sequence

from corepair.cli.client import RequestError
from corepair.cli.output import EXIT_INCOMPLETE, EXIT_SUCCESS, build_table, get_console, print_json
from corepair.cli.records import Record
from corepair.cli.service_group import ServiceContext

_HEADERS = ("host", "boundary", "VMs", "cores", "used now", "used isolated", "throughput")
_PREVIEW_KEYS = ("host", "boundary", "vms", "cores", "cores_before", "cores_after")


def adopt_hosts(
    service: ServiceContext, hosts: Sequence[str], dry_run: bool, override: bool
) -> int:
    body = {"hosts": list(hosts), "dry_run": dry_run, "override": override}
    try:
        result = service.client.post("/v1/adoptions", body)
    except RequestError as error:
        if error.document.get("code") != "adoption_refused":
            raise
        result = {"adopted": False, "previews": error.document["previews"]}
    is_refused = not override and any(
        preview["refusals"] and not preview["adopted"] for preview in result["previews"]
    )
    if service.json_output:
        print_json(result)
    else:
        _print_previews(result["previews"])
        if is_refused:
            print("No host was adopted. Fix the above, or pass --override.")
        else:
            print("Adopted." if result["adopted"] else "Nothing was changed.")
    return EXIT_INCOMPLETE if is_refused else EXIT_SUCCESS


def _print_previews(previews: Sequence[Record]) -> None:
    console = get_console()
    rows = [
        [preview[key] for key in _PREVIEW_KEYS]
        + ["{1:.0%} ({0:.0%} to {2:.0%})".format(*preview["throughput"])]
        for preview in previews
    ]
    console.print(build_table(_HEADERS, rows))
    console.print(
        "Throughput is modelled with every vCPU busy, as a share of that without isolation."
    )
    for preview in previews:
        for refusal in preview["refusals"]:
            console.print(f"{preview['host']}: {refusal}")

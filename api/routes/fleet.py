"""Fleet import, export and summary, and pausing placements."""

from typing import Annotated, Any

import msgspec
from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool

from corepair.api.fields import Name, RequestBody, build_examples_config
from corepair.api.routing import Admin, Operator, ServiceDependency, allow_roles, create_router
from corepair.control.auth.tokens import Principal
from corepair.control.inventory.fleet_import.importer import ImportResult, import_fleet
from corepair.control.state.summary import FleetTotals, summarize_fleet
from corepair.formats.fleet_file import serialize_fleet

router = create_router("Fleet")

_EXAMPLE_FLEET = {
    "hosts": [{"name": "cmp", "count": 2, "cores": 32, "memory_mb": 262144, "boundary": "vm"}],
    "vms": [{"name": "mail", "tenant": "acme", "vcpus": 3, "memory_mb": 4096, "host": "cmp-1"}],
}
_SECTION_SCHEMA = {"type": ["array", "null"], "items": {"type": "object"}}
_FLEET_FILE_CONTENT = {
    "schema": {
        "type": "object",
        "description": "A fleet file, as JSON or YAML.",
        "properties": dict.fromkeys(
            ("hosts", "groups", "tiers", "tenants", "vms"), _SECTION_SCHEMA
        ),
        "examples": [_EXAMPLE_FLEET],
    }
}
_FLEET_REQUEST_BODY = {
    "required": True,
    "content": dict.fromkeys(("application/json", "application/yaml"), _FLEET_FILE_CONTENT),
}


@router.post("/v1/fleet", openapi_extra={"requestBody": _FLEET_REQUEST_BODY})
async def load_fleet(
    request: Request,
    service: ServiceDependency,
    caller: Annotated[Principal, allow_roles("admin", large_body=True)],
    overwrite: bool = False,
    dry_run: bool = False,
) -> ImportResult:
    """Add or update the entries of a fleet file in one transaction.

    It deletes nothing and lowers no boundary. VMs without a host are stored as `unplaced`. Values
    that would revert a change made through the service are listed in `conflicts`, and applied only
    with `overwrite`. With `dry_run`, the response is the same and nothing is stored.
    """
    data = await request.body()
    return await run_in_threadpool(
        import_fleet, service.store, caller.actor, data, overwrite=overwrite, dry_run=dry_run
    )


@router.get("/v1/fleet", response_model=dict[str, Any])
def export_fleet(service: ServiceDependency, caller: Operator) -> Response:
    """Export the live fleet as a fleet file. VMs are named by `key`; shelved VMs are omitted."""
    document = serialize_fleet(service.store.read_fleet(), explicit_state=True)
    return Response(msgspec.json.encode(document), media_type="application/json")


@router.get("/v1/fleet/summary")
def read_summary(service: ServiceDependency, caller: Operator) -> FleetTotals:
    return summarize_fleet(service.store)


class PauseIn(RequestBody):
    model_config = build_examples_config({"reason": "restored from a backup"})

    reason: Name


@router.put("/v1/fleet/pause", status_code=204)
def pause_placements(body: PauseIn, service: ServiceDependency, caller: Admin) -> None:
    """Placements and moves return 409 `awaiting_sync` until this is deleted or a sync completes."""
    with service.store.open_transaction(caller.actor) as transaction:
        transaction.paused = body.reason
        transaction.add_audit_entry("fleet.pause", "fleet", reason=body.reason)


@router.delete("/v1/fleet/pause", status_code=204)
def resume_placements(service: ServiceDependency, caller: Admin) -> None:
    with service.store.open_transaction(caller.actor) as transaction:
        transaction.paused = None
        transaction.add_audit_entry("fleet.resume", "fleet")

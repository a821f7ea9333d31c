"""Routes to place one VM, a batch of VMs, or a dry run."""

from typing import Annotated

from fastapi import Response
from pydantic import BaseModel, Field

from corepair.api.auth import RequestAuthenticator
from corepair.api.etags import set_etag
from corepair.api.fields import RequestBody, build_examples_config
from corepair.api.routing import Operator, ServiceDependency, commit_transaction, create_router
from corepair.api.tenancy import Placer, redact_capacity_errors, require_quota, resolve_tenant
from corepair.api.vm_schemas import EXAMPLE_VM, HostSelectionIn, VMIn, VMOut, build_vm_view
from corepair.control.auth.tokens import Principal
from corepair.control.errors import Problem
from corepair.control.scheduling.claims import (
    Claim,
    ClaimRequest,
    claim_batch,
    claim_vm,
    generate_unique_key,
    generate_vm_id,
)
from corepair.control.scheduling.host_selection import NoHostFitsError, select_host
from corepair.control.settings import Settings
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import Origin, build_vm
from corepair.control.state.transaction import FleetTransaction
from corepair.control.tiers.effective_policy import resolve_policy, validate_request
from corepair.placement.model import Boundary
from corepair.solver.host_selector import PlacementExplanation

router = create_router("VMs")

MAX_BATCH_SIZE = 1000
_OPERATOR_ONLY_KEYS = frozenset({*HostSelectionIn.model_fields, "id", "movable"})
_REPEATED_REQUEST_DESCRIPTION = "An identical request has already succeeded."


def _build_claim_request(
    body: VMIn, caller: Principal, cache: FleetCache, settings: Settings
) -> ClaimRequest:
    spec = body.to_spec()
    if caller.tenant is not None:
        resolve_tenant(caller, spec.tenant)
        if keys := sorted(body.model_fields_set & _OPERATOR_ONLY_KEYS):
            raise Problem("forbidden", f"a tenant's token may not set {', '.join(keys)}")
        for group in spec.groups:
            if group not in cache.groups or cache.groups[group].tenant != caller.tenant:
                raise Problem("unknown_reference", f'there is no group "{group}"')
        if (
            existing_record := cache.find_vm_by_name(spec.tenant, spec.name)
        ) and existing_record.origin != "tenant":
            raise Problem("name_taken", f'there is already a VM "{spec.name}"')
    origin: Origin = "api" if caller.tenant is None else "tenant"
    return ClaimRequest(
        spec, body.to_selection_options(), body.get_hold_seconds(settings), body.id, origin
    )


@router.post(
    "/v1/vms",
    status_code=201,
    responses={200: {"model": VMOut, "description": _REPEATED_REQUEST_DESCRIPTION}},
    response_model_exclude_unset=True,
)
async def place_vm(
    body: VMIn, response: Response, service: ServiceDependency, caller: Placer
) -> VMOut:
    """Select a host and commit the VM. Idempotent. 409 `no_host_fits` has the rejection causes."""

    def create_claim(transaction: FleetTransaction) -> Claim:
        request = _build_claim_request(body, caller, transaction.cache, service.settings)
        require_quota(transaction.cache, service, caller, [request.spec])
        with redact_capacity_errors(caller):
            return claim_vm(transaction, request)

    claim = await commit_transaction(service, caller, create_claim)
    response.status_code = 201 if claim.selection else 200
    set_etag(response, claim.vm.version)
    return build_vm_view(claim.vm, caller, claim.alternates)


class BatchIn(RequestBody):
    model_config = build_examples_config(
        {"vms": [EXAMPLE_VM | {"name": "db-1"}, EXAMPLE_VM | {"name": "db-2"}]}
    )

    vms: Annotated[list[VMIn], Field(min_length=1, max_length=MAX_BATCH_SIZE)]


class BatchOut(BaseModel):
    vms: list[VMOut]


@router.post(
    "/v1/batches",
    status_code=201,
    responses={200: {"model": BatchOut, "description": _REPEATED_REQUEST_DESCRIPTION}},
    response_model_exclude_unset=True,
)
async def place_batch(
    body: BatchIn, response: Response, service: ServiceDependency, caller: Placer
) -> BatchOut:
    """Place all of these VMs atomically. Idempotent."""

    def create_claims(transaction: FleetTransaction) -> list[Claim]:
        requests = [
            _build_claim_request(vm, caller, transaction.cache, service.settings) for vm in body.vms
        ]
        require_quota(transaction.cache, service, caller, [request.spec for request in requests])
        with redact_capacity_errors(caller):
            return claim_batch(transaction, requests)

    service.get_singleton(RequestAuthenticator).charge_vms_to_rate_limit(caller, len(body.vms))
    claims = await commit_transaction(service, caller, create_claims)
    response.status_code = 201 if any(claim.selection for claim in claims) else 200
    return BatchOut(vms=[build_vm_view(claim.vm, caller, claim.alternates) for claim in claims])


class DryRunOut(BaseModel):
    host: str | None
    boundary: Boundary
    explanation: str
    reasons: PlacementExplanation | None = None
    alternates: list[str] = []
    causes: dict[str, int] = {}


@router.post("/v1/dry-runs")
def dry_run(body: VMIn, service: ServiceDependency, caller: Operator) -> DryRunOut:
    """Return the selected host and the reasons, or a null `host` and the rejection causes.

    No capacity is reserved.
    """
    spec = body.to_spec()
    with service.store.open_view() as cache:
        validate_request(cache, spec)
        policy = resolve_policy(cache, spec)
        vm = build_vm(generate_unique_key(cache, spec.name, generate_vm_id()), spec, policy)
        try:
            selection = select_host(
                cache, vm, policy, body.to_selection_options(), service.settings.strategy
            )
        except NoHostFitsError as refused:
            causes = refused.members["causes"]
            return DryRunOut(
                host=None, boundary=vm.boundary, explanation=str(refused), causes=causes
            )
    return DryRunOut(
        host=selection.host,
        boundary=vm.boundary,
        explanation=str(selection.reasons),
        reasons=selection.reasons,
        alternates=list(selection.alternates),
    )

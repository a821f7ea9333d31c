"""Tiers and tenants. An operator must preview a change before saving it.

A form carries the versions of the records that it shows, and a digest of the previewed values.
A save is refused unless both still match.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel
from starlette.datastructures import ImmutableMultiDict
from starlette.responses import Response

from corepair.api.dashboard.context import (
    CLIENT_ERRORS,
    DashboardRequestContext,
    describe_client_error,
)
from corepair.api.pagination import MAX_PAGE_SIZE, PageRequest
from corepair.api.routes import tenants as tenant_routes
from corepair.api.routes import tiers as tier_routes
from corepair.control.errors import Problem
from corepair.control.state.cache import FleetCache
from corepair.control.tiers.impact import BoundaryImpact
from corepair.placement.model import BOUNDARIES, BOUNDARY_STRENGTH


def _list_tiers(context: DashboardRequestContext) -> list[tier_routes.TierOut]:
    page = tier_routes.list_tiers(context.service, context.caller, PageRequest(MAX_PAGE_SIZE, None))
    return sorted(page.items, key=lambda tier: (BOUNDARY_STRENGTH[tier.boundary], tier.name))


def show_tiers_and_tenants(context: DashboardRequestContext) -> Response:
    if context.caller.tenant is not None:
        return context.redirect_to("tenant", name=context.caller.tenant)
    with context.service.store.open_view() as cache:
        vm_counts: Counter[str] = Counter()
        for tenant, tenant_vms in cache.vms_by_tenant.items():
            vm_counts[cache.get_tenant_tier(tenant).name] += len(tenant_vms)
    tier = context.get_optional_name("tier")
    page = tenant_routes.list_tenants(
        context.service, context.caller, context.get_page_request(), tier
    )
    return context.render_page(
        "tiers.html", tiers=_list_tiers(context), vm_counts=vm_counts, page=page
    )


def _hash_form(name: str, body: BaseModel) -> str:
    return hashlib.sha256(f"{name}\n{body.model_dump_json()}".encode()).hexdigest()


def _build_stale_error(subject: str) -> Problem:
    detail = f"{subject} changed after this form was loaded. Nothing was saved; reload the form."
    return Problem("stale_etag", detail)


def _render_form(
    context: DashboardRequestContext,
    template: str,
    compute_preview: Callable[[], tuple[BoundaryImpact, str]],
    **values: Any,
) -> Response:
    """`preview` returns the effect of the form's values, and their digest."""
    status, error_message, impact, digest = 200, None, None, None
    if "preview" in context.fields:
        try:
            impact, digest = compute_preview()
        except CLIENT_ERRORS as error:
            status, error_message = describe_client_error(error)
    return context.render_page(
        template,
        status,
        impact=impact,
        digest=digest,
        error_message=error_message,
        is_stale=status == 412,
        **values,
    )


def _build_preview_context(context: DashboardRequestContext) -> DashboardRequestContext:
    """Turn the save of a form that was edited after its preview into a new preview request.

    The preview is rendered directly, because the fields may be too large for a Location header.
    """
    fields = {**context.fields, "preview": "1", "edited": "1"}
    return replace(context, fields=ImmutableMultiDict(fields))


def _parse_tier_form(context: DashboardRequestContext) -> tier_routes.TierIn:
    boundary = context.fields.get("boundary")
    stronger_boundaries = (
        BOUNDARIES[BOUNDARY_STRENGTH[boundary] + 1 :] if boundary in BOUNDARIES else ()
    )
    return tier_routes.TierIn.model_validate(
        {
            "boundary": boundary,
            "traits": context.get_names("traits"),
            "price": context.get_text("price"),
            "description": context.get_text("description") or "",
            "upgrades": [
                name for name in stronger_boundaries if f"offers_{name}" in context.fields
            ],
            **{
                flag: flag in context.fields
                for flag in ("paired", "public", "retired", "lower_vms")
            },
        }
    )


def _quote_trait(trait: str) -> str:
    """Quotes `trait` where `get_names` would otherwise split or unquote it."""
    return '"' + trait.replace('"', '""') + '"' if "," in trait or '"' in trait else trait


def _build_tier_form_fields(tier: tier_routes.TierOut | None) -> dict[str, Any]:
    if tier is None:
        return {"boundary": "vm"} | {f"offers_{name}": True for name in BOUNDARIES}
    offers = {f"offers_{name}": True for name in tier.upgrades}
    return dict(tier) | offers | {"traits": ", ".join(map(_quote_trait, tier.traits))}


def _require_tier_version(context: DashboardRequestContext, cache: FleetCache) -> None:
    """A form without `etag` creates a tier."""
    name, etag = context.get_name(), context.get_text("etag")
    record = cache.tiers.get(name)
    if etag is None and record is not None:
        detail = f'tier "{name}" already exists; choose another name, or edit it from the tier list'
        raise Problem("name_taken", detail)
    if etag is not None and (record is None or etag != f'"{record.version}"'):
        raise _build_stale_error(f'Tier "{name}"')


def show_tier_form(context: DashboardRequestContext) -> Response:
    name, service, caller, etag_response = (
        context.get_optional_name("name"),
        context.service,
        context.caller,
        Response(),
    )
    is_preview = "preview" in context.fields
    with service.store.open_view() as cache:
        is_edit = name in cache.tiers and not (is_preview and context.get_text("etag") is None)
    stored_tier = (
        tier_routes.read_tier(context.get_name(), etag_response, service, caller)
        if is_edit
        else None
    )

    def compute_preview() -> tuple[BoundaryImpact, str]:
        with service.store.open_view() as cache:
            _require_tier_version(context, cache)
        body = _parse_tier_form(context)
        impact = tier_routes.preview_tier(context.get_name(), body, service, caller)
        return impact, _hash_form(context.get_name(), body)

    return _render_form(
        context,
        "tier.html",
        compute_preview,
        tier=stored_tier,
        form=dict(context.fields) if is_preview else _build_tier_form_fields(stored_tier),
        etag=context.get_text("etag") if is_preview else etag_response.headers.get("etag"),
        boundaries=BOUNDARIES,
    )


def save_tier(context: DashboardRequestContext) -> Response:
    name, body = context.get_name(), _parse_tier_form(context)
    if context.get_text("digest") != _hash_form(name, body):
        return show_tier_form(_build_preview_context(context))
    with context.service.store.open_transaction(context.caller.actor) as transaction:
        _require_tier_version(context, transaction.cache)
        saved = tier_routes.update_tier(transaction, name, body)
    return (
        context.redirect_to("job", id=saved.repair_job)
        if saved.repair_job
        else context.redirect_to("tiers")
    )


def _parse_tenant_form(context: DashboardRequestContext) -> tenant_routes.TenantIn:
    return tenant_routes.TenantIn(
        tier=context.get_text("tier"), lower_vms="lower_vms" in context.fields
    )


def _format_tier_versions(cache: FleetCache, tenant: str, target: str | None) -> str:
    """The versions of the tier that `tenant` is on and of `target`. None is the default tier."""
    records = cache.get_tenant_tier(tenant), cache.tiers.get(target or cache.default_tier)
    return "-".join(str(record.version) for record in records if record is not None)


def show_tenant_form(context: DashboardRequestContext) -> Response:
    name, service, caller, etag_response = (
        context.get_name(),
        context.service,
        context.caller,
        Response(),
    )
    is_preview = "preview" in context.fields
    # Read before the tiers are, so that a concurrent change makes the save fail.
    with service.store.open_view() as cache:
        tier_versions = {
            tier_name: _format_tier_versions(cache, name, tier_name) for tier_name in cache.tiers
        }
        target_name = context.get_text("tier") or cache.default_tier
    tenant = tenant_routes.read_tenant(name, etag_response, service, caller)
    etag = (context.get_text("etag") if is_preview else None) or etag_response.headers["etag"]
    tiers = {tier.name: tier for tier in _list_tiers(context) if tier.name in tier_versions}

    def compute_preview() -> tuple[BoundaryImpact, str]:
        context.require_permission("preview_tenant")
        if etag != etag_response.headers["etag"]:
            raise _build_stale_error(f'Tenant "{name}"')
        body = _parse_tenant_form(context)
        return tenant_routes.preview_tenant(name, body, service, caller), _hash_form(name, body)

    current_choice = "" if tenant.on_default_tier else tenant.tier
    return _render_form(
        context,
        "tenant.html",
        compute_preview,
        tenant=tenant,
        tiers=tiers,
        choices=[
            tier.name for tier in tiers.values() if not tier.retired or tier.name == tenant.tier
        ],
        selected=(context.get_text("tier") or "") if is_preview else current_choice,
        target_name=target_name,
        tier_versions=tier_versions,
        etag=etag,
    )


def save_tenant(context: DashboardRequestContext) -> Response:
    name, body, caller = context.get_name(), _parse_tenant_form(context), context.caller
    # A tenant's own confirmation has no editable field.
    if caller.tenant is None and context.get_text("digest") != _hash_form(name, body):
        return show_tenant_form(_build_preview_context(context))
    with context.service.store.open_transaction(caller.actor) as transaction:
        cache = transaction.cache
        version = cache.tenants[name].version if name in cache.tenants else 0
        tier_versions = _format_tier_versions(cache, name, body.tier)
        # Authorization errors come first. Raising afterwards rolls the update back.
        saved = tenant_routes.update_tenant(transaction, name, body, context.service, caller, None)
        if context.get_text("etag") != f'"{version}"':
            raise _build_stale_error(f'Tenant "{name}"')
        if context.get_text("tier_versions") != tier_versions:
            raise _build_stale_error("The current or the chosen tier")
    if saved.repair_job:
        return context.redirect_to("job", id=saved.repair_job)
    return context.redirect_to("tenant", name=saved.name)

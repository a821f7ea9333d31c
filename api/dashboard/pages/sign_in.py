"""Sign-in by token or one-time ticket, and sign-out."""

from anyio import from_thread
from starlette.responses import RedirectResponse, Response

from corepair.api.auth import RequestAuthenticator
from corepair.api.dashboard.context import DASHBOARD_ROOT, DashboardRequestContext
from corepair.api.dashboard.routing import SESSION_COOKIE, is_redirect_target, set_session_cookie
from corepair.control.auth import sessions


def show_sign_in_form(context: DashboardRequestContext) -> Response:
    return context.render_page("sign_in.html", error_message=None)


def sign_in(context: DashboardRequestContext) -> Response:
    return _start_session(
        context, context.get_text("token"), "The token is unknown, expired or revoked."
    )


def sign_in_with_ticket(context: DashboardRequestContext) -> Response:
    """Tickets can be created only with database access, as `corepair demo` does."""
    token = sessions.redeem_ticket(context.service, context.get_text("ticket") or "")
    if token is None and context.principal is not None:
        return context.redirect_to("")
    return _start_session(context, token, "This link was used already. Sign in with a token.")


def _start_session(
    context: DashboardRequestContext, token: str | None, error_message: str
) -> Response:
    authenticator = context.service.get_singleton(RequestAuthenticator)
    principal = (
        from_thread.run(authenticator.resolve_token, token, context.request) if token else None
    )
    if token is None or principal is None:
        return context.render_page("sign_in.html", 401, error_message=error_message)
    if principal.role == "agent":
        return context.render_page(
            "sign_in.html", 403, error_message="An agent's token cannot sign in."
        )
    sessions.close_session(context.service, context.secret)
    next_url = context.get_text("next") or ""
    response = RedirectResponse(
        next_url if is_redirect_target(next_url) else DASHBOARD_ROOT + "/", 303
    )
    set_session_cookie(response, context.request, sessions.open_session(context.service, token))
    return response


def sign_out(context: DashboardRequestContext) -> Response:
    sessions.close_session(context.service, context.secret)
    response = context.redirect_to("sign-in")
    response.delete_cookie(SESSION_COOKIE, path=DASHBOARD_ROOT)
    return response

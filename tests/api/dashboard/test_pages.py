import re
from html import unescape

import pytest
from sqlalchemy import select

from corepair.api.dashboard.routing import SESSION_COOKIE
from corepair.api.dashboard.urls import PAGES
from corepair.control.auth.sessions import open_session
from corepair.control.auth.tokens import issue_token
from corepair.control.db.tables.sessions import sessions
from support.job_fixtures import run_queued_jobs

MARKUP = "<script>x</script>\"'&/../"
TENANT_PAGES = {"", "vms", "vm", "tiers", "tenant", "billing", "billing.csv", "POST tenant"}
READER_POSTS = {"POST whatif", "POST job/cancel"}
SCHEDULER_POSTS = READER_POSTS | {"POST plans", "POST plan/start", "POST plan/report"}


def format_page_label(page):
    return "POST " * (page.method == "POST") + page.path.removeprefix("/ui/")


class Browser:
    def __init__(self, client):
        self.client = client

    def get(self, path, **query):
        """Poll until the page stops returning 202."""
        while (response := self.client.get(f"/ui/{path}", params=query or None)).status_code == 202:
            assert "refresh" in response.headers
        return response

    def post(self, path, headers=None, **form):
        csrf = re.search(r'name="csrf" value="(\w+)"', self.get("sign-in").text)[1]
        return self.client.post(f"/ui/{path}", data={"csrf": csrf} | form, headers=headers)

    def crawl_links(self):
        """Return the response of every page reachable by links from /ui/."""
        responses, pending_urls = {}, ["/ui/"]
        while pending_urls:
            if (address := pending_urls.pop()) not in responses:
                responses[address] = response = self.get(address.removeprefix("/ui/"))
                pending_urls += map(unescape, re.findall(r'href="(/ui/[^"]*)"', response.text))
        return responses


@pytest.fixture
def database_url(sqlite_url):
    return sqlite_url


@pytest.fixture
def sign_in(client_as, service):
    def sign_in(role, **bound_to):
        with service.database.write() as connection:
            row, secret = issue_token(connection, "test", role, role, **bound_to)
        browser = Browser(client_as(None))
        browser.token, browser.token_id = secret, row.id
        browser.response = browser.post("sign-in", token=secret)
        return browser

    return sign_in


@pytest.fixture
def cloud(api, service):
    shape = {"cores": 4, "memory_mb": 65536, "boundary": "vm"}
    hosts = [shape | {"name": name, "rack": MARKUP} for name in ("secret-a", "secret-b", MARKUP)]
    vms = [
        {"name": name, "tenant": tenant, "vcpus": 1, "memory_mb": 512, "host": host}
        for name, tenant, host in [
            ("web", "acme", "secret-a"),
            ("db", "acme", "secret-b"),
            ("mail", "acme", "secret-a"),
            ("secret-vm", "secret-tenant", "secret-a"),
            (MARKUP, MARKUP, MARKUP),
        ]
    ]
    tiers = [{"name": MARKUP, "boundary": "vm", "price": 1}]
    tenants = [{"name": "acme", "tier": "tenant"}, {"name": MARKUP, "tier": MARKUP}]
    document = {"hosts": hosts, "vms": vms, "tiers": tiers, "tenants": tenants}
    api.post("/v1/fleet", json=document).raise_for_status()
    api.post("/v1/plans", json={"goal": "consolidate", "n_plus_one": False}).raise_for_status()
    run_queued_jobs(service)


@pytest.mark.parametrize("role", [None, "tenant", "reader", "scheduler", "admin"])
def test_every_page_enforces_api_roles(role, sign_in, client_as):
    bound_to = {"tenant": "acme"} if role == "tenant" else {}
    browser = sign_in(role, **bound_to) if role else Browser(client_as(None))
    guarded = [page for page in PAGES if page.operation_id is not None]
    assert {format_page_label(page) for page in PAGES if page.operation_id is None} == {
        *("sign-in", "POST sign-in", "enter", "POST sign-out")
    }
    admitted = set()
    for page in guarded:
        path = page.path.removeprefix("/ui/")
        response = browser.get(path) if page.method == "GET" else browser.post(path)
        assert response.status_code < 500
        if response.status_code != 403 and response.url.path != "/ui/sign-in":
            admitted.add(format_page_label(page))
    all_pages = set(map(format_page_label, guarded))
    get_pages = {label for label in all_pages if not label.startswith("POST")}
    assert (
        admitted
        == {
            None: set(),
            "tenant": TENANT_PAGES,
            "reader": get_pages | READER_POSTS,
            "scheduler": get_pages | SCHEDULER_POSTS,
            "admin": all_pages,
        }[role]
    )


def test_every_link_resolves_and_names_are_escaped(cloud, sign_in):
    responses = sign_in("admin").crawl_links()
    assert {
        address for address, response in responses.items() if response.status_code != 200
    } == set()
    pages = [
        response
        for response in responses.values()
        if "text/html" in response.headers["content-type"]
    ]
    assert sum("&lt;script&gt;" in page.text for page in pages) > 8
    for page in pages:
        assert not re.search(r"<script|<style| style=|(href|src|action)=\"(?!/ui/|#)", page.text)
        assert "default-src 'none'" in page.headers["content-security-policy"]


def test_tenant_sees_nothing_of_hosts_or_other_tenants(cloud, sign_in):
    browser = sign_in("tenant", tenant="acme")
    responses = browser.crawl_links()
    assert {response.status_code for response in responses.values()} == {200}
    assert sum(address.startswith("/ui/vm?") for address in responses) == 3
    assert not [address for address, response in responses.items() if "secret" in response.text]
    assert browser.get("vm", name="secret-vm").status_code == 404
    assert browser.get("vms", host="secret-a").status_code == 403
    assert browser.get("billing", tenant="secret-tenant").status_code == 403
    assert browser.get("tenant", name="acme", tier="vm", preview=1).status_code == 403
    assert browser.post("tenant", name="acme", tier="host").status_code == 403


@pytest.mark.parametrize("invalid_value", ["\x00", "9" * 40, "-1", "x" * 1000, "1e99", "<b>"])
def test_invalid_fields_cause_no_server_error(cloud, sign_in, invalid_value):
    browser = sign_in("admin")
    fields = (
        "name id offset after tenant host state tier boundary start end table price vcpus position"
    )
    for page in PAGES:
        send = browser.get if page.method == "GET" else browser.post
        for valid_fields in ({}, {"name": "acme", "id": 1, "question": "fit", "goal": "pair"}):
            if page.operation_id is not None:
                form = dict.fromkeys(fields.split(), invalid_value) | {"preview": 1} | valid_fields
                assert send(page.path.removeprefix("/ui/"), **form).status_code < 500, page.path


@pytest.mark.parametrize(
    ("csrf", "site"),
    [("", None), ("0" * 64, None), ("é", None), (None, "cross-site"), (None, "same-site")],
)
def test_forged_form_changes_nothing(cloud, sign_in, api, csrf, site):
    forgery = {"headers": {"Sec-Fetch-Site": site}} if site else {"csrf": csrf}
    assert sign_in("admin").post("tenant", name="acme", tier="vm", **forgery).status_code == 403
    assert api.get("/v1/tenants/acme").json()["tier"] == "tenant"


def test_session_cookie_is_rejected_by_api_and_secrets_are_not_stored(sign_in, service):
    browser = sign_in("admin")
    header = browser.response.history[0].headers["set-cookie"].lower()
    assert all(part in header for part in ("httponly", "samesite=lax", "path=/ui"))
    secret = browser.client.cookies[SESSION_COOKIE]
    assert (
        browser.client.get(
            "/v1/hosts", headers={"Cookie": f"{SESSION_COOKIE}={secret}"}
        ).status_code
        == 401
    )
    with service.database.read() as connection:
        stored = repr(connection.execute(select(sessions)).all())
    assert browser.token not in stored + secret
    assert secret not in stored


def test_session_ends_with_its_token_or_on_signing_out(sign_in, api):
    revoked, signed_out = sign_in("reader"), sign_in("reader")
    secret = signed_out.client.cookies[SESSION_COOKIE]
    assert revoked.get("hosts").url.path == "/ui/hosts"
    api.delete(f"/v1/tokens/{revoked.token_id}").raise_for_status()
    assert revoked.get("hosts").url.path == "/ui/sign-in"
    signed_out.post("sign-out")
    again = signed_out.client.get("/ui/hosts", headers={"Cookie": f"{SESSION_COOKIE}={secret}"})
    assert again.url.path == "/ui/sign-in"


def test_sign_in_rejects_invalid_tokens_agents_and_external_redirects(sign_in):
    assert sign_in("agent", host="h").response.status_code == 403
    browser = sign_in("reader")
    assert browser.post("sign-in", token="wrong").status_code == 401
    assert browser.post("sign-in", token=browser.token, next="//example.org").url.path == "/ui/"
    assert browser.post("sign-in", token=browser.token, next="/ui/plans").url.path == "/ui/plans"


def test_ticket_is_single_use_and_invalid_as_cookie(sign_in, client_as, service):
    ticket = open_session(service, sign_in("reader").token, as_ticket=True)
    as_cookie = client_as(None).get("/ui/", headers={"Cookie": f"{SESSION_COOKIE}={ticket}"})
    assert as_cookie.url.path == "/ui/sign-in"
    first, second = (Browser(client_as(None)).get("enter", ticket=ticket) for _ in range(2))
    assert (first.url.path, second.status_code) == ("/ui/", 401)


def parse_hidden_fields(html):
    pattern = r'type="hidden"(?: form="edit")? name="(\w+)" value="([^"]*)"'
    return {name: unescape(value) for name, value in re.findall(pattern, html)}


def preview_form(browser, path, values, **query):
    """Opens a form and previews `values`. Returns the response, and the fields that Save sends."""
    fields = parse_hidden_fields(browser.get(path, **query).text) | values
    del fields["csrf"]
    response = browser.get(path, **fields, preview=1)
    return response, fields | parse_hidden_fields(response.text)


def put_tier(api, name, price, **overrides):
    body = {"boundary": "vm", "price": price, "public": True} | overrides
    api.put(f"/v1/tiers/{name}", json=body).raise_for_status()


def get_price(api, name):
    return api.get(f"/v1/tiers/{name}").json()["price"]


def get_tenant_tier(api):
    return api.get("/v1/tenants/acme").json()["tier"]


def test_new_tier_never_replaces_an_existing_one(sign_in, api):
    browser, values = sign_in("admin"), {"name": "gold", "boundary": "vm"}
    _, fields = preview_form(browser, "tier", values)
    put_tier(api, "gold", "0.5")
    assert browser.post("tier", **fields).status_code == 409
    response, _ = preview_form(browser, "tier", values)
    assert response.status_code == 409 and "Save this change" not in response.text
    assert get_price(api, "gold") == "0.5"


def test_tier_form_keeps_traits_that_contain_commas_or_quotes(sign_in, api):
    traits = ['"fast"', "gpu", "ssd, nvme"]
    put_tier(api, "gold", "0.1", traits=traits)
    browser = sign_in("admin")
    match = re.search(r'name="traits"[^>]* value="([^"]*)"', browser.get("tier", name="gold").text)
    values = {"boundary": "vm", "price": "0.2", "traits": unescape(match[1])}
    browser.post("tier", **preview_form(browser, "tier", values, name="gold")[1])
    saved = api.get("/v1/tiers/gold").json()
    assert (saved["price"], saved["traits"]) == ("0.2", traits)
    response, _ = preview_form(browser, "tier", values | {"traits": '"ssd'}, name="gold")
    assert "traits is not a comma-separated list" in response.text


def test_stale_tier_form_is_neither_previewed_nor_saved(sign_in, api):
    put_tier(api, "gold", "0.1")
    browser = sign_in("admin")
    response, fields = preview_form(
        browser, "tier", {"boundary": "vm", "price": "0.2"}, name="gold"
    )
    assert browser.post("tier", **fields).status_code == 200
    assert get_price(api, "gold") == "0.2"
    put_tier(api, "gold", "0.5")
    assert browser.post("tier", **fields).status_code == 412
    reloaded = browser.client.get(response.url)
    assert reloaded.status_code == 412 and "Save this change" not in reloaded.text
    assert parse_hidden_fields(reloaded.text)["etag"] == fields["etag"]
    assert get_price(api, "gold") == "0.5"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("tenants/acme", {"tier": "tenant", "offered": ["vm"]}),
        ("tiers/vm", {"boundary": "vm", "price": 9}),
        ("tiers/tenant", {"boundary": "tenant", "price": 9}),
    ],
)
def test_tenant_is_not_saved_after_it_or_a_shown_tier_changed(sign_in, api, path, body):
    api.put("/v1/tenants/acme", json={"tier": "tenant"}).raise_for_status()
    browser = sign_in("admin")
    _, fields = preview_form(browser, "tenant", {"tier": "vm"}, name="acme")
    api.put(f"/v1/{path}", json=body).raise_for_status()
    assert browser.post("tenant", **fields).status_code == 412
    assert get_tenant_tier(api) == "tenant"


def test_tenant_form_edited_after_its_preview_is_previewed_again(sign_in, api):
    api.put("/v1/tenants/acme", json={"tier": "tenant"}).raise_for_status()
    browser = sign_in("admin")
    first_preview, fields = preview_form(browser, "tenant", {"tier": "process"}, name="acme")
    response = browser.post("tenant", **fields | {"tier": ""})
    assert "nothing was saved" in response.text and " selected" not in response.text
    assert get_tenant_tier(api) == "tenant"
    browser.post("tenant", tier="", **parse_hidden_fields(response.text))
    assert api.get("/v1/tenants/acme").json()["on_default_tier"]
    assert browser.client.get(first_preview.url).status_code == 412


@pytest.mark.parametrize(
    ("path", "field"),
    [("tier", "traits"), ("tier", "digest"), ("tenant", "tier_versions"), ("sign-in", "next")],
)
def test_oversized_field_is_not_repeated_in_response_headers(sign_in, path, field):
    browser = sign_in("admin")
    value = ", ".join(f"/ui/{index:0200}" for index in range(200))
    fields = {"name": "gold", "boundary": "vm", "token": browser.token, field: value}
    response = browser.post(path, **fields)
    assert response.status_code == 200
    assert ("nothing was saved" in response.text) == (path != "sign-in")
    assert max(len(str(hop.headers)) for hop in (*response.history, response)) < 1000


def test_oversized_query_is_not_repeated_in_redirect(sign_in, client_as):
    assert Browser(client_as(None)).get("hosts", search="x").url.params["next"].endswith("=x")
    assert not Browser(client_as(None)).get("hosts", search="x" * 5000).url.query
    response = sign_in("admin").get("vms", name="web", tenant="x" * 5000)
    assert (response.status_code, response.history) == (422, [])


def test_tenant_cannot_confirm_a_price_that_has_changed(sign_in, api):
    put_tier(api, "gold", "0.01")
    browser = sign_in("tenant", tenant="acme")
    fields = parse_hidden_fields(browser.get("tenant", name="acme").text)
    put_tier(api, "gold", "0.5")
    assert browser.post("tenant", **fields).status_code == 412
    assert get_tenant_tier(api) == "vm"
    browser.post("tenant", **parse_hidden_fields(browser.get("tenant", name="acme").text))
    assert get_tenant_tier(api) == "gold"


def test_tenant_form_selects_its_retired_tier(sign_in, api):
    put_tier(api, "gold", "0.01")
    api.put("/v1/tenants/acme", json={"tier": "gold"}).raise_for_status()
    api.delete("/v1/tiers/gold").raise_for_status()
    assert 'value="gold" selected' in sign_in("admin").get("tenant", name="acme").text


def test_plan_page_renders_hosts_before_and_after_and_explains_approval(cloud, sign_in):
    page = sign_in("admin").get("plan", id=1).text
    busy = [int(count) for count in re.findall(r"(\d+) threads in use", page)]
    assert (sorted(busy[::2]), sorted(busy[1::2])) == ([1, 1, 3], [0, 0, 5])
    assert "Approving moves nothing by itself" in page


def test_manual_plan_executes_through_forms(cloud, sign_in, api):
    browser = sign_in("admin")
    browser.post("plan/approve", id=1)
    while "Reserve capacity" in browser.get("plan", id=1).text:
        for position in re.findall(
            r'name="position" value="(\d+)"', browser.post("plan/start", id=1).text
        ):
            browser.post("plan/report", id=1, position=position, state="done")
    assert api.get("/v1/plans/1").json()["state"] == "done"
    assert len({vm["host"] for vm in api.get("/v1/vms").json()["items"]}) == 1


@pytest.mark.parametrize(
    "question", ["fit", "compare", "failure", "grow", "modes", "advise", "throughput", "scenarios"]
)
def test_each_whatif_form_succeeds_with_defaults(cloud, sign_in, service, question):
    browser = sign_in("reader")
    form = browser.get("whatif", question=question).text
    fields = dict(re.findall(r'<input type="(?:number|text)" name="(\w+)" value="([^"]*)"', form))
    fields |= {
        name: unescape(text)
        for name, text in re.findall(r'<textarea name="(\w+)"[^>]*>([^<]*)<', form)
    }
    response = browser.post("whatif", question=question, **fields)
    run_queued_jobs(service)
    response = response if question == "fit" else browser.client.get(response.url)
    assert '<article class="report">' in response.text

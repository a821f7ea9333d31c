"""Each page and form of the dashboard once, as a browser asks for it."""

from functools import partial

import httpx
from bs4 import BeautifulSoup

from benchmarks.everything.environment import Server
from benchmarks.everything.routes import create_client
from benchmarks.everything.stopwatch import Stopwatch
from corepair.control.auth.sessions import open_session
from corepair.control.service import Service
from corepair.control.settings import Settings

PAGES = """
/ui/ /ui/posture /ui/hosts /ui/hosts?order=stranded /ui/host?name=h0 /ui/vms /ui/vm?name=vm0
/ui/tiers /ui/tier?name=vm /ui/tenant?name=t0 /ui/tenant?name=t0&tier=process&preview=1 /ui/plans
/ui/whatif /ui/billing /ui/billing.csv
"""


def _preview_form(browser: httpx.Client, path: str, form: dict[str, str]) -> dict[str, str]:
    """Return `form` with the hidden fields of its preview, which a save requires."""
    preview = browser.get(path, params=form | {"preview": "1"}).raise_for_status()
    inputs = BeautifulSoup(preview.text, "html.parser").select("input[type=hidden]")
    return {str(field["name"]): str(field["value"]) for field in inputs} | form


def time_pages(stopwatch: Stopwatch, server: Server, database: str) -> None:
    browser = create_client(server, None)
    time_page = partial(stopwatch.time_page, browser)
    time_page("GET /ui/sign-in")
    time_page("POST /ui/sign-in", {"token": server.token})
    for path in PAGES.split():
        time_page(f"GET {path}")
    time_page("POST /ui/host/maintenance", {"name": "h4"})
    for path, form in (
        ("/ui/tier", {"name": "silver", "boundary": "vm"}),
        ("/ui/tenant", {"name": "acme", "tier": "silver"}),
    ):
        time_page(f"POST {path}", _preview_form(browser, path, form))
    if server.client.get("/v1/tenants/acme").json()["tier"] != "silver":
        raise RuntimeError("the dashboard did not assign the tier silver to the tenant acme")
    time_page("POST /ui/whatif", {"question": "fit", "vcpus": 2, "memory_mb": 4096})
    time_page("POST /ui/plans", {"goal": "pair"})
    job = server.client.get("/v1/jobs").json()["items"][0]["id"]
    while not server.client.get(f"/v1/jobs/{job}?wait=30").json()["finished_at"]:
        pass
    time_page("GET /ui/job?id={job}", job=job)
    plan = {"id": server.client.get("/v1/plans?goal=pair").json()["items"][0]["id"]}
    time_page("GET /ui/plan?id={id}", **plan)
    time_page("POST /ui/plan/approve", plan)
    time_page("POST /ui/plan/start", plan)
    move = server.client.post(f"/v1/plans/{plan['id']}/moves").json()["moves"][0]
    time_page("POST /ui/plan/report", plan | {"position": move["position"], "state": "done"})
    time_page("POST /ui/plan/decide", plan | {"decision": "cancel"})
    cancellable_job = server.client.post("/v1/plans", json={"goal": "balance"}).json()["id"]
    time_page("POST /ui/job/cancel", {"id": cancellable_job})
    time_page("POST /ui/sign-out")
    service = Service.open(Settings(database=database))
    time_page(
        "GET /ui/enter?ticket={ticket}", ticket=open_session(service, server.token, as_ticket=True)
    )
    service.close()

"""The demo's dashboard in Chromium. COREPAIR_SCREENSHOTS names a directory for screenshots."""

import os
import re
import subprocess
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from support.prerequisites import COREPAIR, find_free_port, find_program

pytestmark = pytest.mark.browser

CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def demo():
    find_program("chromium", "chromium")
    command = [*COREPAIR, "demo", "--port", str(find_free_port()), "--minutes", "10"]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = "".join(takewhile(lambda line: "Ctrl-C" not in line, process.stdout))
        try:
            address, token = re.search(r"SERVER=(\S+) COREPAIR_TOKEN=(\S+)", output).groups()
            api = httpx.Client(base_url=address, headers={"Authorization": f"Bearer {token}"})
            link = re.search(r"signed in: (\S+)", output)[1]
            yield SimpleNamespace(address=address, token=token, link=link, api=api)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def chromium(demo):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=find_program("chromium", "chromium"), args=CHROMIUM_FLAGS
        )


@pytest.fixture
def page(chromium, demo):
    """Fails if the browser logs an error, such as a CSP violation, or requests another origin."""
    context = chromium.new_context(base_url=demo.address, viewport={"width": 1280, "height": 860})
    context.set_default_timeout(90_000)
    page, errors = context.new_page(), []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda r: r.url.startswith(demo.address) or errors.append(r.url))
    yield page
    context.close()
    assert errors == []


def sign_in(page, token):
    page.goto("/")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Sign out").wait_for()


def capture_screenshot(page, name):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
    if output_directory := os.environ.get("COREPAIR_SCREENSHOTS"):
        page.screenshot(path=Path(output_directory, f"{name}.png"), full_page=True)


def click_and_wait(page, name, role="link"):
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).first.click()
    if name == "Billing":
        page.get_by_role("heading", name="Billing report").wait_for()


def test_demo_link_signs_in_and_shows_banner(page, demo):
    page.goto(demo.link)
    assert "generated fleet" in page.get_by_role("complementary").inner_text()
    assert "accounting, not pinning" in page.get_by_role("main").inner_text()
    summary = demo.api.get("/v1/fleet/summary").json()
    assert (
        f"Stranded threads\n{summary['stranded_threads']}" in page.get_by_role("main").inner_text()
    )
    capture_screenshot(page, "overview")
    page.emulate_media(color_scheme="dark")
    capture_screenshot(page, "overview-dark")
    page.set_viewport_size({"width": 390, "height": 800})
    capture_screenshot(page, "overview-phone")


def test_map_marks_each_stranded_thread_without_colour(page, demo):
    sign_in(page, demo.token)
    click_and_wait(page, "Hosts")
    capture_screenshot(page, "hosts")
    marks = "".join(page.locator(".cores").all_inner_texts()).count("!")
    assert marks == demo.api.get("/v1/fleet/summary").json()["stranded_threads"] > 0
    click_and_wait(page, "cmp-07")
    assert "hook is missing" in page.get_by_role("main").inner_text()
    capture_screenshot(page, "host")
    for section in ("VMs", "Posture", "Tiers and tenants"):
        click_and_wait(page, section)
        capture_screenshot(page, section.split()[0].lower())


def test_vm_page_explains_placement(page, demo):
    vms = demo.api.get("/v1/vms", params={"tenant": "acme"}).json()["items"]
    vm = next(vm for vm in vms if "fills" in (vm["why"] or ""))
    sign_in(page, demo.token)
    click_and_wait(page, "VMs")
    page.get_by_label("Exact name or id").fill(vm["name"])
    click_and_wait(page, "Show", "button")
    assert "fills 1 stranded thread" in page.get_by_role("main").inner_text()
    assert page.locator(".core.chosen").count() > 0
    capture_screenshot(page, "vm")


def test_plan_is_created_approved_and_completed(page, demo):
    from playwright.sync_api import expect

    sign_in(page, demo.token)
    click_and_wait(page, "Plans")
    page.get_by_label("Goal").select_option("drain")
    page.get_by_role("button", name="Make a plan").click()
    page.get_by_role("button", name="Approve").wait_for()
    capture_screenshot(page, "plan")
    click_and_wait(page, "Approve", "button")
    click_and_wait(page, "Follow")
    expect(page.get_by_role("heading", level=1)).to_contain_text("done")
    assert demo.api.get("/v1/hosts/cmp-18").json()["usage"]["vms"] == 0
    click_and_wait(page, "Plans")
    capture_screenshot(page, "plans")


def test_tier_is_changed_by_keyboard_after_its_cost_is_shown(page, demo):
    def press_enter_on(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.innerText") == name:
                assert (
                    page.evaluate("getComputedStyle(document.activeElement).outlineStyle")
                    == "solid"
                )
                with page.expect_navigation():
                    return page.keyboard.press("Enter")
        raise AssertionError(f"Tab does not reach {name}")

    sign_in(page, demo.token)
    press_enter_on("Tiers and tenants")
    press_enter_on("bluefin")
    page.get_by_label("Assign the tier").press("v")
    press_enter_on("Show the cost")
    cost = demo.api.post("/v1/tenants/bluefin/preview", json={"tier": "vm"}).json()["cores_added"]
    assert cost > 0
    assert f"Cores\n+{cost}" in page.get_by_role("main").inner_text()
    assert demo.api.get("/v1/tenants/bluefin").json()["tier"] == "tenant"
    capture_screenshot(page, "tier-cost")
    press_enter_on("Save this change")
    assert demo.api.get("/v1/tenants/bluefin").json()["tier"] == "vm"


def test_new_tier_is_saved_as_it_was_previewed(page, demo):
    sign_in(page, demo.token)
    page.goto("/ui/tier")
    page.get_by_label("Name").fill("gold")
    page.get_by_label("Price per vCPU-hour").fill("0.035")
    page.get_by_label("Paired vCPUs").check()
    page.get_by_role("checkbox", name="process").uncheck()
    click_and_wait(page, "Show the cost", "button")
    capture_screenshot(page, "tier")
    click_and_wait(page, "Save this change", "button")
    tier = demo.api.get("/v1/tiers/gold").json()
    assert (tier["price"], tier["paired"], tier["upgrades"]) == ("0.035", True, [])


def test_field_edited_after_the_preview_is_previewed_before_it_is_saved(page, demo):
    demo.api.put("/v1/tiers/silver", json={"boundary": "vm", "price": "0.01"})
    sign_in(page, demo.token)
    page.goto("/ui/tier?name=silver")
    page.get_by_label("Price per vCPU-hour").fill("0.02")
    click_and_wait(page, "Show the cost", "button")
    page.get_by_label("Price per vCPU-hour").fill("0.03")
    click_and_wait(page, "Save this change", "button")
    assert "nothing was saved" in page.get_by_role("alert").inner_text()
    assert "csrf" not in page.url
    assert demo.api.get("/v1/tiers/silver").json()["price"] == "0.01"
    click_and_wait(page, "Save this change", "button")
    assert demo.api.get("/v1/tiers/silver").json()["price"] == "0.03"


def test_whatif_reports_render_charts(page, demo):
    sign_in(page, demo.token)
    click_and_wait(page, "What if")
    click_and_wait(page, "Ask", "button")
    capture_screenshot(page, "fit")
    click_and_wait(page, "Compare isolation")
    page.get_by_label("Price per host").fill("14000")
    page.get_by_role("button", name="Ask").click()
    page.locator(".chart svg").first.wait_for()
    assert "SMT off" in page.get_by_role("main").inner_text()
    capture_screenshot(page, "compare")


def test_tenant_sees_its_own_bill_and_no_host(page, demo):
    sign_in(page, demo.token)
    click_and_wait(page, "Billing")
    assert "bluefin" in page.get_by_role("main").inner_text()
    capture_screenshot(page, "billing")
    click_and_wait(page, "Sign out", "button")
    issued = demo.api.post("/v1/tokens", json={"name": "t", "role": "tenant", "tenant": "acme"})
    sign_in(page, issued.json()["token"])
    for section in ("VMs", "Your tier", "Billing"):
        click_and_wait(page, section)
        assert not re.search(r"cmp-\d|bluefin", page.content())
    assert "Charged" in page.get_by_role("main").inner_text()
    capture_screenshot(page, "billing-tenant")


def test_tenant_confirms_the_price_before_its_tier_changes(page, demo):
    demo.api.put("/v1/tenants/larch", json={"tier": "tenant", "offered": ["vm"]})
    issued = demo.api.post("/v1/tokens", json={"name": "l", "role": "tenant", "tenant": "larch"})
    sign_in(page, issued.json()["token"])
    click_and_wait(page, "Your tier")
    page.get_by_text("Choose vm").click()
    capture_screenshot(page, "your-tier")
    assert demo.api.get("/v1/tenants/larch").json()["tier"] == "tenant"
    click_and_wait(page, "Confirm vm at 0.03 a vCPU-hour", "button")
    assert demo.api.get("/v1/tenants/larch").json()["tier"] == "vm"

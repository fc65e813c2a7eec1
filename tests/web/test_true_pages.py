"""Pages say what is so: in searches, groups, confirmations and reports."""

from html import unescape

from playwright.sync_api import expect

from chervil import chain, group
from chervil.operations import find
from tests.support.browser import PHONE, press
from tests.support.waiting import wait_until
from tests.support.web import add_dead


def fits(page):
    return page.locator("html").evaluate("root => root.scrollWidth") <= PHONE["width"]


def test_far_apart_matches_share_a_page_and_one_count(store_kind, page, browser, app, monkeypatch):
    monkeypatch.setattr(find, "SEARCH_SECONDS", 0)
    for _ in range(4):
        app.send_task("tasks.invoice", kwargs={"amount": 12})
        app.queue("default").add_bulk([("hay", None)] * 255)
    page.set_viewport_size(PHONE)
    page.goto("jobs?text=amount%3D12+")
    expect(page.locator("tbody tr")).to_have_count(4)
    expect(page.locator(".tabs a", has_text="Waiting").locator(".count")).to_have_text("4")
    expect(page.locator("[rel=next]")).to_have_count(0)
    press(page, "Delete all")
    expect(page.get_by_role("heading", level=1)).to_have_text("Delete 4 jobs?")
    expect(page.locator("tbody tr")).to_have_count(4)
    assert fits(page)
    press(page, "Yes, delete")
    expect(page.get_by_role("status")).to_have_text("Deleted 4 jobs.")
    assert app.queue("default").count() == 1_020


def test_a_groups_retry_names_the_causes_that_it_reruns(store_kind, page, browser, app, queue):
    cause = add_dead(queue, "fetch")
    queue.add_bulk([("parse", None)] * 2, depends_on=[cause.id])
    page.set_viewport_size(PHONE)
    browser.serve(app, read_only=True)
    page.goto("dead")
    expect(page.locator(".tally")).to_have_text(["2", "1"])
    expect(page.get_by_role("button", name="Retry all")).to_have_count(0)
    browser.serve(app)
    page.goto("dead")
    press(page.locator("article", has_text="DependencyFailed"), "Retry all")
    expect(page.get_by_role("heading", level=1)).to_have_text("Retry 2 jobs?")
    expect(page.get_by_text("runs the causes again: 1 job")).to_be_visible()
    expect(page.locator("section", has_text="Also affected")).to_contain_text("fetch")
    assert fits(page)
    page.get_by_role("button", name="Yes, retry").dblclick()
    expect(page.get_by_role("status")).to_have_text("Retried 3 jobs.")


def test_a_cancelled_workflow_is_resumed(page, app):
    flow = chain(*(app.signature(name) for name in "abc")).delay().workflow
    page.goto(f"workflow?id={flow.id}")
    press(page, "Cancel")
    expect(page.get_by_role("heading", level=1)).to_have_text("Cancel 3 steps of this workflow?")
    press(page, "Yes, cancel")
    press(page, "Resume")
    expect(page.locator(".byline .badge")).to_have_text(["1 waiting", "2 blocked"])


def test_a_deleted_parent_is_warned_of_and_leaves_no_link(http, queue):
    parent = queue.add("parent")
    child = queue.add("child", depends_on=[parent.id])
    form = {"action": "delete", "id": parent.id}
    assert "also fails 1 job" in http.post("jobs", data=form).text
    http.post("jobs", data=form | {"confirmed": "yes"})
    shown = http.get("job", params={"id": child.id}).text
    assert ("no longer stored" in shown, f"job?id={parent.id}" in shown) == (True, False)


def test_every_unserved_queue_is_named_and_an_unknown_one_is_refused(http, app):
    for name in ("mail", "b", "c", "d", "e"):
        app.queue(name).add("a")
    warning = http.get("").text.partition('id="warnings"')[2].partition("</div>")[0]
    assert ("5 queues" in warning, warning.count("<a ")) == (True, 5)
    for address in ("?queue=mial", "dead?queue=mial", "api/queues/mial", "api/dead-letters?queue=mial"):
        assert http.get(address).status_code == 404, address
    assert "Did you mean" in http.get("jobs?queue=mial").text


def test_the_api_previews_an_action_and_acts_on_a_workflow(http, app):
    flow = chain(*(app.signature(name) for name in "abc")).delay().workflow
    seen = {}

    def is_whole():
        asked = {"filter": {"name": "a"}, "cursor": seen.get("cursor")}
        seen.update(http.post("api/actions/cancel/preview", json=asked).json())
        return seen["is_whole"]

    wait_until(is_whole)
    assert (seen["count"], len(seen["affected"])) == (1, 2)
    for action in ("cancel", "retry"):
        assert http.post(f"api/workflows/{flow.id}/{action}").json()["changed"] == 3


def test_a_workflows_page_says_why_its_steps_wait(http, app):
    app.queue("later").pause()
    heads = group(app.signature("head", queue=queue) for queue in ("typo", "later"))
    result = (heads | app.signature("body")).delay()
    page = unescape(http.get(f"workflow?id={result.id}").text)
    waits = page.partition("Where it waits")[2].partition("</section>")[0]
    assert "No live worker serves the queue 'typo'." in waits
    assert "The queue 'later' is paused." in waits
    assert result.id not in waits

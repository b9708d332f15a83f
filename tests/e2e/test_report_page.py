"""report.html in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from grpojob.entrypoints.cli import app
from grpojob.observability.report.builder import write_report
from tests.utils import tiny_models

HTML_PAYLOAD = (
    "</script><script>document.title='injected'</script><img src=x onerror=\"document.title='injected'\"><!--"
)
OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
PHONE_OPTIONS = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
CHART_COUNT = 7


@pytest.fixture(scope="module")
def report_url(tmp_path_factory, tiny_llama):
    """Return the report of a real one-step run with two groups of 32, in which two episodes are modified."""
    project = tiny_models.Project(tmp_path_factory.mktemp("page") / "project", tiny_llama)
    project.write_manifest(data={"eval": {"path": "train.jsonl"}}, rollout={"groupSize": 32}, trainer={"steps": 1})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.directory)
        assert CliRunner().invoke(app, project.build_command("run")[1:], catch_exceptions=False).exit_code == 0
    episodes = project.read_records("rollouts/step-000001.jsonl")
    call = {"id": "1", "function": {"name": HTML_PAYLOAD, "arguments": {"query": HTML_PAYLOAD}}}
    turns = [
        {"role": "assistant", "content": HTML_PAYLOAD, "tool_calls": [call]},
        {"role": "tool", "content": "Found."},
    ]
    messages = episodes[0]["messages"][:1] + turns
    episodes[0] |= {"messages": messages, "stop_reason": "max_turns", "reward": -7, "error": HTML_PAYLOAD}
    episodes[1]["reward"] = 20 / 3
    tiny_models.write_jsonl(project.output_directory / "rollouts/step-000001.jsonl", episodes)
    return write_report(project.output_directory).as_uri()


@pytest.fixture(scope="module")
def browser(report_url):  # Playwright's event loop must start after the run's has ended
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)


@pytest.fixture
def open_report(browser, report_url):
    errors = []

    def open_page(**options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url == report_url or errors.append(request.url))
        page.goto(report_url)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert errors == []


def test_matches_come_first_and_model_output_is_not_parsed_as_html(open_report):
    page = open_report()
    expect(page.locator("#findings")).to_contain_text("episodes reached the token limit")
    expect(page.locator("#count")).to_have_text("64 episodes in 2 groups")
    page.select_option("[name=reason]", "max_turns")
    expect(page.locator("#count")).to_have_text("1 episode in 1 group")
    expect(page.locator("summary")).to_contain_text("1 of 32 match")
    expect(page.locator(".episode")).to_have_count(32)
    expect(page.locator(".episode").first.locator(".call")).to_contain_text(f"call {HTML_PAYLOAD}")
    first, second = (page.locator(".episode").nth(index).bounding_box() for index in range(2))
    assert first["y"] == second["y"] and first["x"] < second["x"]
    assert (page.title(), page.locator("img").count()) == ("out", 0)


def test_displayed_reward_matches_as_both_bounds(open_report):
    page = open_report()
    page.fill("[name=min]", "6.67")
    page.fill("[name=max]", "6.67")
    expect(page.locator("#count")).to_have_text("1 episode in 1 group")
    expect(page.locator(".episode").first).to_contain_text("reward 6.67")


def test_filters_are_restored_after_back_and_reload(open_report):
    page = open_report()
    page.select_option("[name=step]", "1")
    page.select_option("[name=reason]", "max_turns")
    page.fill("[name=max]", "-1")
    page.goto("about:blank")
    for navigate in (page.go_back, page.reload):
        navigate()
        for name, value in {"step": "1", "reason": "max_turns", "min": "", "max": "-1"}.items():
            expect(page.locator(f"[name={name}]")).to_have_value(value)
        expect(page.locator("#count")).to_have_text("1 episode in 1 group")


def test_charts_of_a_one_step_run_have_visible_data_and_axis_titles(open_report):
    charts = open_report().locator("#charts > div")
    expect(charts).to_have_count(CHART_COUNT)
    for chart in charts.all():
        expect(chart.locator(".cartesianlayer").locator("path.point, .point path").first).to_be_visible()
        expect(chart.locator(".xtitle")).to_be_visible()
        expect(chart.locator(".ytitle")).to_be_visible()


def test_page_fits_a_phone_and_a_swipe_on_a_chart_scrolls(open_report):
    page = open_report(**PHONE_OPTIONS)
    expect(page.locator(".episode")).to_have_count(32)
    assert page.evaluate("[document.documentElement.scrollWidth, innerWidth]") == [360, 360]
    chart = page.locator("#charts > div").nth(2)
    chart.evaluate("element => element.scrollIntoView({block: 'center'})")
    scroll_offset = page.evaluate("scrollY")
    ticks = chart.locator(".ytick").all_text_contents()
    session = page.context.new_cdp_session(page)
    events = [("touchStart", [370]), *(("touchMove", [y]) for y in range(350, 200, -20)), ("touchEnd", [])]
    for event_type, positions in events:
        points = [{"x": 180, "y": y} for y in positions]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    page.wait_for_function(f"() => scrollY > {scroll_offset + 80}", timeout=10_000)
    assert chart.locator(".ytick").all_text_contents() == ticks

"""The leaderboard in headless Chromium, opened from disk. With FIREFOX set to its program, in Firefox."""

import os
import shutil

import pytest
from helpers import ROOT, make_run

from trainspeed.report.leaderboard import site
from trainspeed.results.store import Store

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on the PATH")
HOSTILE = "</script><img src=x onerror=alert(1)>$data"


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        if firefox := os.environ.get("FIREFOX"):
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=shutil.which(firefox))
        else:
            yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, cli, shipped, tmp_path):
    Store(shipped).save(make_run(device=HOSTILE, label=HOSTILE, driver="555.42"))
    assert cli("plot", "--db", shipped, "--html", "site").status == 0
    page, trouble = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog))
    page.on("request", lambda request: request.url.endswith("index.html") or trouble.append(request.url))
    page.goto((tmp_path / "site" / "index.html").as_uri())
    yield page
    page.context.close()
    assert trouble == []


@pytest.fixture
def released_page(browser, cli, tmp_path):
    """Opens a link to the leaderboard of the runs that a release stored."""
    shutil.copy(ROOT / "tests/released/format-1/results.db", tmp_path)
    assert cli("plot", "--db", "results.db", "--html", "site").status == 0
    with browser.new_context(offline=True) as context:

        def visit(fragment):
            page = context.new_page()
            page.goto(f"{(tmp_path / 'site' / 'index.html').as_uri()}#{fragment}")
            return page

        yield visit


def visit(page, fragment):
    page.evaluate("(fragment) => go(fragment)", f"#{fragment}")


def column(page, title):
    return page.locator(f"tbody td[data-title='{title}']" + (" b" if title == "Speed" else ""))


def test_it_opens_on_the_ranking_and_back_and_forward_retrace_each_step(page):
    page.set_viewport_size({"width": 360, "height": 640})
    expect(page.locator("#ranking li").nth(4)).to_be_in_viewport()
    page.locator("#ranking").get_by_role("link", name="RTX 4090", exact=True).click()
    expect(page.locator("#page")).to_contain_text("1,010 GB/s")
    page.get_by_role("link", name="another card").click()
    page.get_by_role("checkbox", name="RTX 5090").check()
    expect(page.locator("#sheets h3")).to_have_text(["RTX 4090", "RTX 5090"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("cards.scrollHeight <= cards.clientHeight"), "some cards hide in a scroll box"
    for shown in ("#sheets", "#page", "#ranking"):
        page.evaluate("history.back()")
        expect(page.locator(shown)).to_be_visible()
    page.evaluate("history.forward()")
    expect(page.locator("#page h2")).to_have_text("NVIDIA GeForce RTX 4090")
    page.evaluate("history.back()")
    expect(page.locator("#ranking")).to_be_visible()
    page.get_by_label("Search").press_sequentially("zebra")
    expect(page.get_by_text("No result matches")).to_be_in_viewport()
    page.evaluate("history.back()")
    expect(page.locator("#ranking")).to_be_visible()


@pytest.mark.slow
def test_search_filter_sort_and_share(page):
    page.get_by_label("Search").fill("resnet18 geforce")
    page.get_by_label("Input size").select_option("32")
    page.get_by_role("button", name="Speed").click()
    page.get_by_role("button", name="Speed").click()
    speeds = ["576", "922", "1,641", "2,656", "3,497", "3,516"]
    expect(column(page, "Speed")).to_have_text(speeds)
    shared = page.context.new_page()
    shared.goto(page.url)
    expect(column(shared, "Speed")).to_have_text(speeds)
    expect(shared.get_by_label("Search")).to_have_value("resnet18 geforce")

    visit(page, "view=results")
    for typed, name in {"3090": "3090", "1080ti": "1080 Ti", "rtx3070": "3070", "nvidia p40": "P40"}.items():
        page.get_by_label("Search").fill(typed)
        found = column(page, "Device").all_inner_texts()
        assert found and all(name in text for text in found)
    page.get_by_label("Search").fill("resnet-50")
    expect(column(page, "Model").first).to_contain_text("ResNet50")

    visit(page, "model=ResNet50&mode=train&unranked=1&sort=speed&descending=1")
    devices = column(page, "Device").all_inner_texts()
    assert "H200" in devices[0] and "unranked" in devices[-1]


def test_bars_keep_to_one_batch_size_and_keep_their_colours_and_warnings(page):
    visit(page, "model=ResNet50&size=224&card=Tesla+P40&card=NVIDIA+GeForce+GTX+1080+Ti&card=NVIDIA+H200")
    panel = page.locator("#chart > div").first
    expect(panel).to_contain_text("batch 64")
    expect(panel.locator(".bar").first).to_contain_text("180 samples/s · 1.08 x")
    expect(panel).to_contain_text("H200 has no such result")
    colours = "[...document.querySelectorAll('#chart .fill')].map((fill) => fill.style.backgroundColor)"
    before = page.evaluate(colours)
    page.get_by_role("checkbox", name="Tesla P40").uncheck()
    page.get_by_role("checkbox", name="Tesla P40").check()
    assert page.evaluate(colours) == before and len(set(before)) > 1
    visit(page, "card=Tesla+P40&card=NVIDIA+GeForce+MX330")
    expect(page.locator("#chart .bar").first).to_contain_text("perhaps host-bound")


@pytest.mark.parametrize("runs_in_page", [1500, 5])
def test_any_run_opens_by_its_link_and_reads_as_words(browser, cli, db, tmp_path, monkeypatch, runs_in_page):
    monkeypatch.setattr(site, "RUNS_IN_PAGE", runs_in_page)
    monkeypatch.setattr(site, "RUNS_PER_FILE", 4)
    runs = [make_run(precision="bf16", credit="A lab", flags=("throttled",)) for _ in range(12)]
    runs.append(make_run(status="oom", error="Out of memory."))
    with Store(db).importing() as link:
        Store(db).put(link, runs)
    cli("plot", "--html", "site")
    with browser.new_context(offline=True, viewport={"width": 400, "height": 500}) as context:
        (page := context.new_page()).goto(f"{(tmp_path / 'site' / 'index.html').as_uri()}#run={runs[0].id}")
        command = "python TrainingBenchmark.py -m ResNet50 -b 64 -s 224 --precision bf16"
        for text in ("640.0 samples/s (95%: ", "power limit slowed the card", "A lab", command):
            expect(page.get_by_role("dialog")).to_contain_text(text)
        page.get_by_role("button", name=runs[1].id[:8]).click()
        expect(page.get_by_role("dialog")).to_contain_text(runs[1].id)
        assert page.evaluate("run.scrollTop") == 0
        visit(page, f"run={runs[-1].id}")
        expect(page.get_by_role("dialog")).to_contain_text("oom: Out of memory.")


def test_cards_that_share_only_scores_are_found_and_set_side_by_side(page):
    page.get_by_label("Search").fill("a100")
    expect(column(page, "Device").first).to_contain_text("A100")
    visit(page, "card=NVIDIA+A100-SXM4-40GB&card=NVIDIA+L40S")
    expect(page.locator("#chart > div")).to_have_count(5)


def test_unranked_runs_appear_only_when_asked_for(page):
    page.get_by_label("Search").fill("VGG11BN P40")
    expect(page.get_by_role("status")).to_contain_text("No result matches")
    page.get_by_label("Show unranked runs").check()
    expect(column(page, "Device")).to_contain_text("unranked: implausible")


def test_a_run_opens_by_keyboard_and_its_names_stay_text(page):
    page.get_by_label("Search").focus()
    page.keyboard.type("onerror")
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("!!document.activeElement.closest('tbody button')"):
            break
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("555.42")
    expect(page.locator("#run-title")).to_have_text(f"ResNet50 on {HOSTILE}")
    assert "run=r" in page.url and page.locator("img").count() == 0
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("tbody button")).to_be_focused()


def test_someone_elses_page_is_not_overwritten(cli, shipped, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert cli("plot", "--db", shipped, "--html", ".").status == 2
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("link", "speeds"),
    [
        ("model=ResNet50&size=224&batch=64&mode=train&source=imported&sort=speed", ["200", "1,973", "2,393", "6,160"]),
        ("recipe=bf16%2C+--fast", ["6,160"]),
        ("device=Tesla+T4&sort=speed&descending=1", ["100", "1,501", "1,404"]),
        ("q=resnet18&unranked=1", ["9,217"]),
    ],
)
def test_released_links_show_the_same_results(released_page, link, speeds):
    expect(column(released_page(link), "Speed")).to_have_text(speeds)


def test_released_links_pick_cards_and_open_a_run(released_page):
    page = released_page("card=NVIDIA+H200&card=NVIDIA+GeForce+GTX+1080+Ti")
    expect(page.get_by_role("checkbox", name="NVIDIA H200")).to_be_checked()
    expect(released_page("run=r3ba1c1613d0d48c").locator("#run-title")).to_have_text("ResNet50 on NVIDIA H200")

"""The board and the report, read in a browser on a laptop's screen. WORDLM_SCREENSHOTS names a folder for pictures."""

import os
import re
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest

from lm import cli
from lm.tracking.ranking import find_runs
from tests.support import OVERFITTING, arguments, curve, refusal, results, saboteur, start, train

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")]
RECIPE = [*OVERFITTING, "trainer.limit_train_batches=4", "model.epochs=12", "logger.tensorboard.flush_secs=1"]
WIDTH, HEIGHT = 1366, 768
HOSTILE = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def folder(text, tmp_path_factory):
    """A sweep of two rates and two seeds, a run of another preset that was stopped, and one that diverged."""
    outputs = tmp_path_factory.mktemp("board") / "outputs"
    varied = ["model.lr=0.05,0.01", "seed=1,2", f"hydra.sweep.dir={outputs / '001-abc_sweep'}"]
    cli.main(["train", "-m", *arguments(outputs / "unused", text, *RECIPE, *varied)])
    with pytest.raises(SystemExit, match="143"):
        train(outputs / HOSTILE, text, "model.clip=null", *saboteur("Signal", number=signal.SIGTERM, step=30))
    assert "diverged" in refusal("train", *arguments(outputs / "003-abc_lr-3", text, *RECIPE, "model.lr=3"))
    return outputs


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def open_page(browser, allowed):
    """Returns a page that can reach only `allowed`, and the list of dialogs and other addresses that it tries."""
    page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
    mischief = []
    page.route(
        lambda url: not url.startswith(allowed), lambda route: (mischief.append(route.request.url), route.abort())
    )
    page.on("dialog", lambda dialog: (mischief.append(dialog.message), dialog.dismiss()))
    return page, mischief


def photograph(page, name):
    if folder := os.environ.get("WORDLM_SCREENSHOTS"):
        page.wait_for_timeout(2000)
        page.screenshot(path=Path(folder) / f"{name}.png")


def is_on_screen(box):
    return box["x"] + box["width"] <= WIDTH and box["y"] + box["height"] <= HEIGHT


def wait_until(page, condition):
    for _ in range(300):
        if value := condition():
            return value
        page.wait_for_timeout(200)
    pytest.fail("it did not come about")


@pytest.fixture
def board(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        server = start("-m", "lm", "board", folder, "--port", port)
        try:
            url = re.search(r"http://127\.0\.0\.1:(\d+)/", server.stdout.readline())
            assert url and port < int(url[1]) < port + 100
            family = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
            listening = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
            assert listening and {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}
            yield url[0]
        finally:
            server.terminate()
            server.communicate()


def test_the_board(board, folder, browser):
    from playwright.sync_api import expect

    page, mischief = open_page(browser, board)
    trials = {f"001/{run.path.name}": run for run in find_runs([folder / "001-abc_sweep"])}
    diverged = "(diverged) 003-abc_lr-3"

    def served(tag):
        request = f'[{{"plugin": "scalars", "tag": "{tag}"}}]'
        answer = page.request.post(f"{board}data/plugin/timeseries/timeSeries", form={"requests": request}).json()
        return {name: [point["value"] for point in points] for name, points in answer[0].get("runToSeries", {}).items()}

    wait_until(page, lambda: served("Run-total/steps").keys() == served("lr").keys() == {*trials, HOSTILE, diverged})
    page.goto(board)
    cards = page.locator("metrics-pinned-view card-view")
    expect(cards.locator("tb-truncated-path")).to_have_text([re.compile("valid"), re.compile("words_per_sec")])
    left, right = (card.bounding_box() for card in cards.all())
    assert left["y"] == right["y"] and is_on_screen(right)
    expect(page.locator("runs-table").get_by_text(diverged)).to_be_in_viewport()
    expect(page.locator("runs-table").get_by_text(HOSTILE)).to_be_in_viewport()
    photograph(page, "board")
    for name, run in trials.items():  # the card's table has the last point, and no smoothed one
        row = cards.first.locator("tb-data-table-content-row", has_text=name)
        assert any(
            float(text) == pytest.approx(curve(run.path, "perplexity/valid")[-1][1], abs=1e-3) for text in numbers(row)
        )
    assert "Smoothed" not in cards.first.inner_text()
    settings = page.evaluate("JSON.parse(localStorage.getItem('_tb_global_settings'))")
    assert (settings["autoReload"], settings["scalarSmoothing"]) == (True, 0)
    for tag in ("perplexity/train", "loss/train", "grad_norm/total", "lr"):
        values = served(tag)
        assert max(values.pop(diverged), default=0) <= 1.5 * max(map(max, values.values()))

    page.locator("plugin-selector .plugin-name", has_text="custom scalars").first.click()
    expect(page.get_by_text("Validation and training").locator("visible=true")).to_be_in_viewport()
    photograph(page, "both")

    page.locator("plugin-selector .plugin-name", has_text="hparams").first.click()
    table = page.locator("tf-hparams-table-view")
    rows = wait_until(page, lambda: table.count() and len(found := read_rows(table)) == 6 and found)
    photograph(page, "hparams")
    for heading in ("_typed", "_valid_ppl"):
        assert is_on_screen(table.get_by_text(heading, exact=True).first.bounding_box())
    assert (rows[HOSTILE]["_status"], rows[diverged]["_status"]) == ("interrupted", "diverged")
    assert rows[diverged]["_valid_ppl"] == "" and rows[diverged]["_typed"].startswith("lr=3")
    for name, run in trials.items():
        assert float(rows[name]["_valid_ppl"]) == pytest.approx(run.results["valid_ppl"], rel=1e-4)
    assert not {"model.adversarial", "model.beta1"} & rows[diverged].keys()

    resumed = shutil.copytree(folder / HOSTILE, folder.parent / "as it was")
    train(None, None, f"resume={folder / HOSTILE}", "+callbacks.kill=null", "model.lr=0.5")
    wait_until(page, lambda: served("lr")[HOSTILE][-1] == 0.5 and served("Run-test/test_ppl").get(HOSTILE))
    page.reload()
    rows = wait_until(page, lambda: table.count() and len(found := read_rows(table)) > 1 and found)
    assert len(rows) == 6 and rows[HOSTILE]["_status"] == "finished"
    assert float(rows[HOSTILE]["_valid_ppl"]) == pytest.approx(results(folder / HOSTILE)["valid_ppl"], rel=1e-4)
    shutil.rmtree(folder / HOSTILE)
    resumed.rename(folder / HOSTILE)
    assert not mischief


def numbers(row):
    return re.findall(r"(?<!\S)\d+\.\d+(?!\S)", row.inner_text())


def read_rows(table):
    """From top to bottom, by the run's name."""
    cells = table.evaluate(
        """view => [...view.shadowRoot.querySelector("vaadin-grid").shadowRoot.querySelectorAll("tr")]
            .filter(row => row.offsetHeight && !row.hidden)
            .sort((a, b) => a.getBoundingClientRect().top - b.getBoundingClientRect().top)
            .map(row => [...row.querySelectorAll("slot")].map(slot => slot.assignedNodes()[0].innerText.trim()))"""
    )
    header, *rows = cells or [[]]
    return {row[0]: dict(zip(header, row, strict=False)) for row in rows}


def test_the_report(folder, browser, tmp_path):
    report = tmp_path / "report.html"
    cli.main(["compare", str(folder), "--html", str(report), "--plot", str(tmp_path / "plot.png")])
    assert str(folder.parent.parent) not in report.read_text()
    page, mischief = open_page(browser, report.as_uri())
    page.goto(report.as_uri())
    photograph(page, "report")
    if pictures := os.environ.get("WORDLM_SCREENSHOTS"):
        shutil.copy(tmp_path / "plot.png", pictures)

    def column(kind, name):
        place = page.locator(f".{kind} th").all_inner_texts().index(name) + 1
        return page.locator(f".{kind} td:nth-child({place})").all_inner_texts()

    trials = find_runs([folder / "001-abc_sweep"])
    for rate, seeds, shown in zip(
        *(column("settings", name) for name in ("model.lr", "seeds", "valid_ppl")), strict=True
    ):
        figures = [run.results["valid_ppl"] for run in trials if run.settings["model.lr"] == float(rate)]
        assert (seeds, shown.split(" ± ")[0]) == ("2", f"{sum(figures) / 2:.2f}")
    assert page.locator(".settings th").all_inner_texts()[:2] == ["model.lr", "seeds"]
    for order in (["0.01", "0.05"], ["0.05", "0.01"]):
        page.locator(".settings th", has_text="model.lr").click()
        assert column("settings", "model.lr") == order

    runs = dict(
        zip(column("runs", "run"), zip(column("runs", "status"), column("runs", "command"), strict=True), strict=True)
    )
    assert runs[HOSTILE][0] == "interrupted" and runs["003-abc_lr-3"][0] == "diverged"
    assert re.fullmatch(r"python train\.py .*data\.path=text\d* .*model\.lr=3.*", runs["003-abc_lr-3"][1])
    assert "(diverged)" in page.locator(".legendtext").first.text_content()
    assert page.locator(".chart .js-fill").count() >= 2, "a band for each setting"

    chart = page.locator(".chart")
    low, high = chart.evaluate("chart => chart.layout.yaxis.range")
    assert is_on_screen(chart.bounding_box()) and high < 2 * max(
        point["valid_ppl"] for point in trials[-1].results["curve"]
    )
    area = page.locator(".nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 50, area["y"] + 50)
    page.mouse.down()
    page.mouse.move(area["x"] + 300, area["y"] + 150, steps=3)
    page.mouse.up()
    zoomed_low, zoomed_high = chart.evaluate("chart => chart.layout.yaxis.range")
    assert zoomed_high - zoomed_low < (high - low) / 2
    assert not mischief

"""A sweep's dashboard, read as a researcher would."""

import shutil
import signal
import socket
import time
import urllib.request

import pytest

from lm import cli
from lm.tracking.ranking import find_runs
from tests.support import OVERFITTING, arguments, curve, saboteur, start, train

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
RECIPE = [*OVERFITTING, "trainer.limit_train_batches=4", "model.epochs=12"]


@pytest.fixture(scope="module")
def sweep(text, tmp_path_factory):
    """The first rate overfits, the second is interrupted and resumed, and the third diverges."""
    folder = tmp_path_factory.mktemp("board") / "sweep"
    ctrl_c = saboteur("SignalOnce", number=signal.SIGINT, step=30, marker=folder.parent / "marker", trial=1)
    varied = ["model.lr=0.05,0.002,1e30", f"hydra.sweep.dir={folder}"]
    with pytest.raises(SystemExit, match="130"):
        cli.main(["train", "-m", *arguments(folder, text, *RECIPE, *varied, *ctrl_c)])
    cli.main(["train", f"resume={folder}", "+callbacks.kill=null"])
    stop = saboteur("Signal", number=signal.SIGTERM, step=30)
    with pytest.raises(SystemExit, match="143"):
        train(folder / "stopped", text, *RECIPE, "model.lr=0.0001", "model.clip=null", *stop)
    return folder


@pytest.fixture(scope="module")
def board(sweep):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    server = start("-m", "tensorboard.main", "--logdir", sweep, "--host", "127.0.0.1", "--port", port)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        for _ in range(600):
            try:
                if opener.open(f"{url}/data/plugin/scalars/tags").read().count(b'"Run-total/steps"') == 4:
                    break
            except OSError:
                assert server.poll() is None, server.communicate()
            time.sleep(0.1)
        yield url
    finally:
        server.kill()
        server.communicate()


def test_the_dashboard_in_a_browser(board, sweep):
    from playwright.sync_api import expect, sync_playwright

    runs = {f"{run.path.name}/tensorboard": run for run in find_runs([sweep])}
    overfitted, resumed, stopped, diverged = runs.values()
    assert (stopped.status, diverged.status) == ("interrupted", "failed")
    assert diverged.path.name == "2_lr-1e30"
    assert curve(overfitted.path, "perplexity/valid")[-1][1] > 1.05 * overfitted.results["valid_ppl"]
    assert "Resuming" in (resumed.path / "train.log").read_text()

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.route(lambda url: not url.startswith(board), lambda route: route.abort())

        def shows(tab, *texts):
            page.goto(f"{board}/#{tab}")
            for text in texts:
                expect(page.get_by_text(text).locator("visible=true").first).to_be_visible()

        def choose(menu, item):
            page.locator(f"paper-dropdown-menu[label='{menu}']").click()
            with page.expect_response("**/session_groups*") as answer:
                page.locator("paper-item", has_text=item).locator("visible=true").click()
            assert answer.value.ok

        shows("timeseries", "1_valid_perplexity")
        titles = page.locator("card-view tb-truncated-path").all_inner_texts()[:3]
        assert [title.split("/")[-1].strip() for title in titles] == [
            "1_valid_perplexity",
            "2_train_perplexity",
            "3_words_per_sec",
        ]
        shows("custom_scalars", "Validation", "Words per second")
        shows("text", "hidden_size: 16")

        shows("hparams", "Run-result/valid_ppl", "stopped/tensorboard")
        choose("Sort by", "model.clip")  # null in one run
        choose("Direction", "Ascending")
        choose("Sort by", "Run-result/valid_ppl")
        table = page.locator("tf-hparams-table-view")
        for _ in range(100):
            rows = read_rows(table)
            if list(rows) == list(runs):
                break
            page.wait_for_timeout(100)

    assert list(rows) == list(runs)
    for name, run in runs.items():
        assert rows[name]["_status"] == run.status
        assert float(rows[name]["model.lr"]) == pytest.approx(run.settings["model.lr"])
        for tag in ("Run-result/valid_ppl", "Run-result/words_per_sec", "Run-test/test_ppl"):
            shown, key = rows[name][tag], tag.partition("/")[2]
            if run.results[key] is None:
                assert shown == ""
            else:
                assert float(shown) == pytest.approx(run.results[key], rel=1e-4)


def read_rows(table):
    """From top to bottom, by the run's name."""
    cells = table.evaluate(
        """view => [...view.shadowRoot.querySelector("vaadin-grid").shadowRoot.querySelectorAll("tr")]
            .filter(row => row.offsetHeight && !row.hidden)
            .sort((a, b) => a.getBoundingClientRect().top - b.getBoundingClientRect().top)
            .map(row => [...row.querySelectorAll("slot")].map(slot => slot.assignedNodes()[0].innerText.trim()))"""
    )
    header, *rows = cells
    return {row[0]: dict(zip(header, row, strict=False)) for row in rows}

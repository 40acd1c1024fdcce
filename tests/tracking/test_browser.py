"""The board and the report, read in a browser on a laptop's screen. WORDLM_SCREENSHOTS names a folder for pictures."""

import contextlib
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import psutil
import pytest
from pytorch_lightning import Callback

import lm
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
        train(
            outputs / HOSTILE,
            text,
            "model.clip=null",
            "trainer.logger=true",
            *saboteur("Signal", number=signal.SIGTERM, step=30),
        )
    assert "diverged" in refusal("train", *arguments(outputs / "003-abc_lr-3", text, *RECIPE, "model.lr=3"))
    return outputs


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def open_page(browser, allowed):
    """Returns a page that can reach only `allowed`, and a list of its errors, dialogs and other addresses."""
    page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
    mischief = []
    page.route(
        lambda url: not url.startswith(allowed), lambda route: (mischief.append(route.request.url), route.abort())
    )
    page.on("pageerror", lambda error: mischief.append(str(error)))
    page.on(
        "console", lambda message: message.type == "error" and mischief.append(f"{message.text} {message.location}")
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


@contextlib.contextmanager
def serving(folder):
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


@pytest.fixture
def board(folder):
    with serving(folder) as address:
        yield address


def series_of(page, board, tag):
    request = f'[{{"plugin": "scalars", "tag": "{tag}"}}]'
    answer = page.request.post(f"{board}data/plugin/timeseries/timeSeries", form={"requests": request}).json()
    return {name: [point["value"] for point in points] for name, points in answer[0].get("runToSeries", {}).items()}


def test_the_board(board, folder, browser):
    from playwright.sync_api import expect

    page, mischief = open_page(browser, board)
    trials = {f"001/{run.path.name}": run for run in find_runs([folder / "001-abc_sweep"])}
    diverged = "(diverged) 003-abc_lr-3"

    def served(tag):
        return series_of(page, board, tag)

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
    for tag in ("perplexity/train", "loss/train"):
        values = served(tag)
        assert max(values.pop(diverged, [0])) <= 1.5 * max(map(max, values.values()))

    page.locator("plugin-selector .plugin-name", has_text="custom scalars").first.click()
    charts = page.locator("tf-custom-scalar-multi-line-chart-card").locator("visible=true")
    expect(charts.nth(1)).to_be_in_viewport()
    assert charts.evaluate_all("cards => cards.every(card => card.tagRegexes.length === 1 && !card.ignoreYOutliers)")
    photograph(page, "custom")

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
    assert page.locator(".settings th").all_inner_texts()[:4] == ["seeds", "valid_ppl", "valid_ppl_diff", "test_ppl"]
    assert page.locator(".left-out").inner_text().endswith(f"{HOSTILE} (interrupted), 003-abc_lr-3 (diverged)")
    page.locator(".chart").hover()
    tools = page.locator(".modebar-btn").evaluate_all("buttons => buttons.map(button => button.dataset.title)")
    assert "Zoom" in tools and not any("Share" in tool or "Cloud" in tool for tool in tools)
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


@pytest.fixture(scope="module")
def vocabularies(text, tmp_path_factory):
    """Two vocabularies, a run that was stopped after its best, and one that diverged after two validations."""

    class Spoil(Callback):
        def __init__(self, spread, stops):
            self.spread, self.stops = spread, stops

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                module.model.head.bias.data.normal_(0, self.spread)
            if trainer.current_epoch == 3 and self.stops:
                raise KeyboardInterrupt

    outputs = tmp_path_factory.mktemp("vocabularies")
    recipe = [*RECIPE, "trainer.limit_train_batches=12", "model.warmup_steps=20"]
    for size in (6, 19):
        train(outputs / f"words-{size}", text, *recipe, "model.epochs=3", f"data.max_vocab={size}")
    with pytest.raises(KeyboardInterrupt):
        lm.fit(*arguments(outputs / "stopped", text, *recipe), callbacks=[Spoil(4, stops=True)])
    with pytest.raises(lm.UserError, match="diverged"):
        late = [*recipe, "model.lr=0", "model.unigram_bias=false", "model.embedding_std=0.3"]
        lm.fit(*arguments(outputs / "late", text, *late), callbacks=[Spoil(40, stops=False)])
    return outputs


def test_the_board_of_runs_that_are_hard_to_show(vocabularies, browser):
    from playwright.sync_api import expect

    late = "(diverged) late"
    with serving(vocabularies) as board:
        page, mischief = open_page(browser, board)
        wait_until(page, lambda: len(series_of(page, board, "lr")) == 4)
        page.goto(board)
        listed = page.request.get(f"{board}data/plugin/scalars/tags").json()
        assert len(curve(vocabularies / "late", "perplexity/valid")) == 2 and "perplexity/valid" not in listed[late]
        for tag in {tag for tags in listed.values() for tag in tags}:
            served = series_of(page, board, tag)
            assert all(served.values()) and served.keys() == {name for name in listed if tag in listed[name]}, tag
        steps = results(vocabularies / "late")["steps"]
        assert [len(series_of(page, board, tag)[late]) for tag in ("lr", "grad_norm/total")] == [steps, steps]

        card = page.locator("metrics-pinned-view card-view").first
        expect(card.locator("tb-data-table-content-row")).to_have_count(3)
        card.locator("line-chart").hover()
        expect(page.locator("table.tooltip")).to_contain_text("words-19")
        photograph(page, "board-diverged")

        page.locator("plugin-selector .plugin-name", has_text="custom scalars").first.click()
        photograph(page, "custom-three-validations")
        page.locator("plugin-selector .plugin-name", has_text="hparams").first.click()
        table = page.locator("tf-hparams-table-view")
        rows = wait_until(page, lambda: table.count() and len(found := read_rows(table)) == 4 and found)
        photograph(page, "hparams-vocabularies")
        assert not mischief

    first_figure = next(name for name in rows["stopped"] if name.startswith("_valid"))
    finished = [run.path.name for run in find_runs([vocabularies]) if run.status == "finished"]
    assert sorted(finished, key=lambda name: float(rows[name][first_figure])) == finished == ["words-19", "words-6"]
    assert results(vocabularies / "words-6")["valid_ppl"] < results(vocabularies / "words-19")["valid_ppl"]
    stopped = results(vocabularies / "stopped")
    assert stopped["valid_ppl"] == stopped["curve"][1]["valid_ppl"] < stopped["curve"][2]["valid_ppl"]
    assert float(rows["stopped"][first_figure]) == pytest.approx(stopped["valid_bits_per_byte"], rel=1e-4)


@pytest.fixture
def report_of(browser, tmp_path):
    """Opens the report of a folder, and returns its page with the rows of its table of settings."""
    problems = []

    def open_report(folder, name):
        report = tmp_path / f"{name}.html"
        cli.main(["compare", str(folder), "--html", str(report)])
        page, mischief = open_page(browser, report.as_uri())
        problems.append(mischief)
        page.goto(report.as_uri())
        photograph(page, name)
        header = page.locator(".settings th").all_inner_texts()
        rows = [row.locator("td").all_inner_texts() for row in page.locator(".settings tbody tr").all()]
        return page, [dict(zip(header, row, strict=True)) for row in rows]

    yield open_report
    assert not any(problems)


def test_the_report_of_many_settings_has_its_figures_on_the_screen(report_of, text, tmp_path):
    common = ["data=text", f"data.path={text}", "trainer.max_steps=2", "trainer.logger=false", "model.bptt=8"]
    varied = ["model=auto,pointer,small", "model.weight_decay=0.012345,0.1,0.2", "seed=1,2"]
    lexicon = "+extra.lex=clients/acme/lex.txt"
    cli.main(["train", "-m", *common, *varied, lexicon, f"hydra.sweep.dir={tmp_path / 'sweep'}"])
    page, rows = report_of(tmp_path / "sweep", "report-18")
    assert len(rows) == 9 and {"model.epochs", "model.dropout"} < rows[0].keys()
    for heading in ("valid_ppl", "valid_ppl_diff", "test_ppl"):
        assert is_on_screen(page.locator(".settings").get_by_text(heading, exact=True).bounding_box())
    assert "extra.lex=lex.txt" in page.locator(".runs").inner_text() and "acme" not in page.content()


def test_the_report_of_few_runs_names_them_all_and_calls_none_best(report_of, text, tmp_path):
    def sweep(name, *overrides):
        cli.main(["train", "-m", *arguments("unused", text, f"hydra.sweep.dir={tmp_path / name}", *overrides)])
        return tmp_path / name

    page, (row,) = report_of(sweep("one_finished", "model.lr=0.5,1e9"), "report-one-finished")
    assert (row["model.lr"], row["valid_ppl_diff"]) == ("0.5", "-")
    page, (row,) = report_of(tmp_path / "one_finished/0_lr-0.5", "report-one-run")
    assert page.title() == page.locator("h1").inner_text() == "1 run of wordlm" and row["model.name"] == "small"

    backends = sweep("backends", "backend=fused,cudnn,unrolled")
    (shutil.copytree(backends / "0_backend-fused", backends / "broken") / "results.json").write_text("{")
    page, rows = report_of(backends, "report-backends")
    assert sorted((row["backend"], row["valid_ppl_diff"]) for row in rows) == [
        (backend, "tie") for backend in ("cudnn", "fused", "unrolled")
    ]
    assert "broken (unreadable)" in page.locator(".left-out").inner_text()

    reruns = [f"rerun={backends / '0_backend-fused'}", "seed=2,3", f"hydra.sweep.dir={tmp_path / 'reruns'}"]
    cli.main(["train", "-m", *reruns])
    page, _ = report_of(tmp_path / "reruns", "report-reruns")
    commands = page.locator(".runs td:last-child").all_inner_texts()
    assert len(commands) == 2 and all("model.hidden_size=16" in each and "rerun" not in each for each in commands)

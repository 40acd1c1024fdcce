import json
import shutil
import socket
import time
import urllib.request

import pytest

from lm.callbacks.board import fenced
from tests.support import curve, events, results, start, train

TAGS = [
    *(f"perplexity/{split}" for split in ("train", "valid", "test")),
    *("loss/train", "lr", "throughput/words_per_sec", "throughput/gflops", "memory/peak_mib"),
    *(
        f"grad_norm/{name}"
        for name in ("total", "clipped_fraction", "embedding", "rnn_0", "rnn_1", "projection", "shortcut", "head")
    ),
]


def test_the_tags_are_all_there_and_layers_add_up(run):
    logged = events(run)
    assert sorted(logged.Tags()["scalars"]) == sorted(TAGS)
    assert len(logged.Tensors("sample/text_summary")) == results(run)["epochs"]
    assert b"hidden_size: 16" in logged.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    layers = sum(logged.Scalars(tag)[0].value ** 2 for tag in TAGS[-6:])
    assert layers**0.5 == pytest.approx(logged.Scalars("grad_norm/total")[0].value)


def test_a_point_is_the_token_weighted_mean_of_its_steps(text, tmp_path):
    run = train(tmp_path / "run", text, "model.epochs=1", "trainer.log_every_n_steps=1000")
    assert curve(run, "perplexity/train") == [(results(run)["steps"], pytest.approx(results(run)["train_ppl"]))]


def test_histograms_projector_and_trace(text, tmp_path):
    run = train(tmp_path / "run", text, "callbacks=detailed", "trainer.max_steps=7")
    assert {"weights/embedding.weight", "gradients/embedding.weight"} <= set(events(run).Tags()["histograms"])
    assert "café" in next((run / "tensorboard").rglob("metadata.tsv")).read_text()
    assert any(
        event["name"] == "wordlm::scan_forward" for event in json.loads((run / "trace.json").read_text())["traceEvents"]
    )


def test_text_cannot_leave_its_fence():
    assert fenced("*a* ```` b") == "`````\n*a* ```` b\n`````"


@pytest.fixture
def board(run):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    server = start("-m", "tensorboard.main", "--logdir", run.parent, "--host", "127.0.0.1", "--port", port)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        for _ in range(600):
            try:
                if b"perplexity/test" in opener.open(f"{url}/data/plugin/scalars/tags").read():
                    break
            except OSError:
                assert server.poll() is None, server.communicate()
            time.sleep(0.1)
        yield url
    finally:
        server.kill()
        server.communicate()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_dashboard_in_a_browser(board, run):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route(lambda url: not url.startswith(board), lambda route: route.abort())

        def shows(tab, *texts):
            page.goto(f"{board}/#{tab}")
            for text in texts:
                expect(page.get_by_text(text).locator("visible=true").first).to_be_visible(timeout=60_000)

        shows("custom_scalars", "Train and validation", "Words per second", "Norm by layer", "run/tensorboard")
        shows("hparams", "model.hidden_size", "perplexity/valid", "perplexity/test", "throughput/words_per_sec")
        assert page.get_by_text("hp_metric").count() == 0
        shows("text", "hidden_size: 16")

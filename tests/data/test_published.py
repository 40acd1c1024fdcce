import functools
import http.server
import sys
import threading

import pytest

from lm.data import published
from lm.data.config import SPLITS, DataConfig
from lm.data.corpus import load_corpus
from lm.system.errors import UserError
from lm.text.reading import read_text
from tests.support import results, train, write_lines

WIKITEXT2 = DataConfig(name="wikitext2", keep_blank_lines=True)


def test_penn_treebank_has_its_published_counts():
    corpus = load_corpus(DataConfig(name="ptb"))
    assert [len(ids) for ids in corpus.ids.values()] == [929_589, 73_760, 82_430]
    assert len(corpus.vocabulary) == 10_000
    assert "treebank" not in sys.modules


def test_a_changed_treebank_package_is_refused(monkeypatch):
    monkeypatch.setitem(published.HASHES["ptb"], "test", "0")
    with pytest.raises(UserError, match="force-reinstall"):
        published.penn_treebank()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A stand-in for WikiText-2, on a loopback server."""
    folder = tmp_path / "served"
    hashes = {s: published.digest(write_lines(folder / f"{s}.txt", [" ", f" = {s} = ", " "])) for s in SPLITS}
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(published.HASHES, "wikitext2", hashes)
        monkeypatch.setattr(published, "WIKITEXT2_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WORDLM_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_wikitext2_is_downloaded_once_and_counts_blank_lines(served):
    assert len(load_corpus(WIKITEXT2).ids["train"]) == 6
    (served / "train.txt").unlink()
    assert len(load_corpus(WIKITEXT2).ids["train"]) == 6


def test_a_byte_order_mark_within_a_line_is_a_word_as_in_wikitext2():
    assert "".join(read_text("a \ufeff b".encode())) == "a \ufeff b\n"


def test_a_wrong_or_failed_download_names_the_way_round(served):
    (served / "valid.txt").write_text("other")
    with pytest.raises(UserError, match=r"published hash.*data\.path"):
        load_corpus(WIKITEXT2)
    (served / "valid.txt").unlink()
    with pytest.raises(UserError, match=r"cannot download.*data\.path"):
        load_corpus(WIKITEXT2)


def test_a_local_copy_is_checked_too(served, text):
    assert len(load_corpus(DataConfig(name="wikitext2", path=str(served))).ids["test"]) == 4
    with pytest.raises(UserError, match="data=text"):
        load_corpus(DataConfig(name="wikitext2", path=str(text)))


def test_the_wikitext2_config_trains(served, tmp_path):
    run = train(tmp_path / "run", "null", "data=wikitext2", "model.batch_size=1", "model.bptt=2")
    assert results(run)["test_tokens"] == 6

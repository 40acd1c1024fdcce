"""From text as people have it to figures that unknown words cannot flatter."""

import csv
import io
import json
import math
import pickle
import shutil

import pytest
import torch
import yaml

import lm
from lm import cli
from lm.tracking.ranking import find_runs
from lm.training import LanguageModelModule
from tests.support import (
    arguments,
    book,
    compare,
    random_model,
    refusal,
    results,
    sentences,
    snapshot,
    train,
    write_lines,
)


def printed(capsys, *words):
    capsys.readouterr()
    cli.main(list(map(str, words)))
    return capsys.readouterr()


def scored(capsys, *words):
    return [json.loads(line) for line in printed(capsys, "score", *words, "--json").out.splitlines()]


@pytest.fixture(scope="module")
def prose_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prose")
    path = write_lines(folder / "book.txt", [book(60)])
    return train(folder / "run", path, "data=prose", "model.epochs=1")


def test_from_a_wrapped_book_to_surprisal(prose_run, tmp_path, capsys):
    assert "warning" not in (prose_run / "train.log").read_text()
    path = write_lines(tmp_path / "new.txt", ["The cat sees a", "dog. “Don\u2019t say", "fish!”"])
    first, second = scored(capsys, prose_run, path, "--prose", "--words")
    assert [word["word"] for word in first["words"]] == ["The", "cat", "sees", "a", "dog", ".", "<eos>"]
    assert [second["text"][word["start"] : word["end"]] for word in second["words"][:2]] == ["“", "Don\u2019t"]
    assert second["oov"] == 0 and len(scored(capsys, prose_run, path)) == 3
    whole = json.loads(printed(capsys, "evaluate", prose_run, "--text", path, "--json").out)
    assert whole["tokens"] == first["tokens"] + second["tokens"]
    assert " ." not in lm.load(prose_run).generate(words=200, seed=0)


def test_evaluate_agrees_with_the_run_on_every_figure(prose_run):
    model, saved = lm.load(prose_run), results(prose_run)
    test = model.evaluate()
    assert (test.bits_per_byte, test.known_ppl) == pytest.approx((saved["test_bits_per_byte"], saved["test_known_ppl"]))
    assert test.oov > 0 and test.known_ppl != pytest.approx(test.ppl)
    assert model.evaluate(split="train").bits_per_byte == pytest.approx(test.bits_per_byte, rel=0.2)


def test_from_unsegmented_chinese_to_generated_text(tmp_path, capsys):
    lines = [f"{who}今天{verb}{thing}。" for who in "我你他" for verb in "看买吃" for thing in ("苹果", "面包")] * 9
    path = write_lines(tmp_path / "zh.txt", lines)
    assert "use data.tokenizer=sentencepiece" in refusal("train", *arguments(tmp_path / "no", path))
    run = train(tmp_path / "run", path, "data=prose", "data.tokenizer=sentencepiece", "model.epochs=3")
    text = printed(capsys, "generate", run, "--prompt", "我今天", "--temperature", 0, "--words", 9).out
    assert text.startswith("我今天") and len(text) > 5 and set(text) <= set("".join(lines) + "\n")

    LanguageModelModule.load_from_checkpoint(run / "checkpoints/last.ckpt").save_model(tmp_path / "again")
    assert (tmp_path / "again/tokenizer.model").read_bytes() == (run / "model/tokenizer.model").read_bytes()
    model = lm.load(run)
    assert (
        model.score("龍").oov == 0
        and model.score("龍").logprob == pickle.loads(pickle.dumps(model)).score("龍").logprob
    )
    (run / "model/tokenizer.model").write_bytes(b"other")
    assert "tokenizer.model is damaged" in refusal("generate", run)


def test_with_spelling_real_words_beat_gibberish(run, tmp_path, capsys):
    before = snapshot(run)
    path = write_lines(tmp_path / "lines.txt", ["the dog hears a fish", "zzq xxk vvbqq q jjjk", "the <unk>"])
    plain, spelled = ([row["logprob"] for row in scored(capsys, run, path, *flag)] for flag in (["--no-spell"], []))
    assert [row["logprob"] for row in scored(capsys, run, path, "--spell")] == spelled
    assert lm.load(run).score("zzq xxk vvbqq q jjjk").logprob == pytest.approx(spelled[1], abs=1e-4)
    assert spelled[0] == plain[0] > spelled[1] + 50 and spelled[1] < plain[1] - 50 and spelled[2] == plain[2]
    bits = lm.load(run).evaluate(path).bits_per_byte
    assert f"bits_per_byte {bits:.3f}" in printed(capsys, "evaluate", run, "--text", path).out
    assert snapshot(run) == before


def test_ordinary_text_gets_no_warning(run, text, capsys):
    assert printed(capsys, "score", run, text / "valid.txt").err == ""
    assert printed(capsys, "evaluate", run, "--text", text / "valid.txt").err == ""


def test_a_string_that_names_a_file_is_refused(run, text):
    with pytest.raises(lm.UserError, match="names a file"):
        lm.load(run).perplexity(str(text / "valid.txt"))


def test_known_perplexity_leaves_out_the_unknown_targets(run):
    model = lm.load(run)
    known = [word.surprisal for word in model.score("the zebra sees <unk> cat").words if not word.oov]
    assert model.evaluate("the zebra sees <unk> cat").known_ppl == pytest.approx(2 ** (sum(known) / 4), rel=1e-5)


def test_vocabularies_and_tokenizers_are_ranked_by_bits_per_byte(tmp_path, capsys):
    """Validation is one line, so that it is read as `score` reads it."""
    folder = tmp_path / "text"
    write_lines(folder / "train.txt", [*sentences(80), "a rare zebra", "Two Lions"])
    line = " ".join([*sentences(6, seed=1), "zebra", "lions"])
    valid = write_lines(folder / "valid.txt", [line])
    write_lines(folder / "test.txt", sentences(5, seed=2))
    runs = tmp_path / "runs"
    cli.main(["train", "-m", *arguments(runs, folder, "data.min_count=1,2,50", f"hydra.sweep.dir={runs}")])
    for tokenizer in ("words", "sentencepiece"):
        train(runs / tokenizer, folder, f"data.tokenizer={tokenizer}")
    train(runs / "folded", folder, "data.lowercase=true")

    *rows, folded = json.loads(compare(capsys, runs, "--json"))
    assert folded["settings"]["data.lowercase"] and (folded["text"], folded["ranked_by"]) == (2, "valid_ppl")
    recomputed = []
    for row in rows:
        (score,) = scored(capsys, row["run"], valid, "--spell")
        recomputed.append(-score["logprob"] / math.log(2) / valid.stat().st_size)
    assert [row["valid_bits_per_byte"] for row in rows] == pytest.approx(sorted(recomputed), rel=1e-5)
    flattered = min(rows, key=lambda row: row["valid_ppl"])
    assert flattered["settings"]["data.min_count"] == 50 and flattered is not rows[0]
    table = compare(capsys, runs, "--plot", tmp_path / "plot.svg")
    assert "Ranked by bits per byte" in table and "Text 2 of 2" in table
    assert "bits per byte" in (tmp_path / "plot.svg").read_text()


def test_optuna_minimises_bits_per_byte_if_it_can_change_the_vocabulary(text, tmp_path):
    search = ["experiment=optuna", "hydra.sweeper.n_trials=2", "data.min_count=choice(1,50)", "trainer.max_steps=4"]
    cli.main(["train", "-m", *arguments(tmp_path, text, *search, f"hydra.sweep.dir={tmp_path / 'sweep'}")])
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())["best_value"]
    assert best == min(trial.results["valid_bits_per_byte"] for trial in find_runs([tmp_path]))


def test_a_grown_vocabulary_keeps_the_old_ids_and_weights(run, tmp_path, capsys):
    path = write_lines(tmp_path / "new.txt", [f"{line} so says our zebra" for line in sentences(60)])
    source = shutil.copytree(run / "model", tmp_path / "source")
    base = ["data=text", f"data.path={path}", f"init_from={source}", "model.batch_size=4", "model.bptt=6"]
    base += ["model.lr=0", "trainer.max_steps=2", "data.max_vocab=100"]
    screen = printed(capsys, "train", *base, f"hydra.run.dir={tmp_path / 'same'}").err
    assert "data.max_vocab does nothing" in screen
    foreign = write_lines(tmp_path / "foreign.txt", [line.upper() for line in sentences(60)])
    message = refusal("train", *base, f"data.path={foreign}", f"hydra.run.dir={tmp_path / 'no'}")
    assert "add its words with data.grow_vocab=true" in message

    grown = tmp_path / "grown"
    assert "warning" not in printed(capsys, "train", *base, "data.grow_vocab=true", f"hydra.run.dir={grown}").err
    old, new = lm.load(run), lm.load(grown)
    assert new.vocabulary.words == [*old.vocabulary.words, "so", "says", "our", "zebra"]
    for name, weight in old.model.state_dict().items():
        assert torch.equal(new.model.state_dict()[name][: len(weight)], weight), name
    shutil.rmtree(source)
    assert results(train(grown, None, f"resume={grown}", "trainer.max_steps=4"))["steps"] == 4


def test_other_fields_pass_through_and_every_row_reaches_a_spreadsheet(run, tmp_path, capsys):
    table = write_lines(tmp_path / "items", ["oov;Sentence;shift", '@a;"it rose 5"" higher";-1.5', "b;=1+1;"])
    out = printed(capsys, "score", run, table, "--column", "sentence", "--header").out
    header, *rows = csv.reader(io.StringIO(out), delimiter="\t")
    assert header == ["input_oov", "shift", "text", "logprob", "tokens", "oov"] and '"it rose 5"" higher"' in out
    assert [row[:3] for row in rows] == [["'@a", "-1.5", 'it rose 5" higher'], ["b", "", "'=1+1"]]

    keyed = write_lines(tmp_path / "text", ["a-1 the cat", "a-2"])
    rows = scored(capsys, run, keyed, "--keyed")
    assert [(row["id"], row["text"], row["tokens"]) for row in rows] == [("a-1", "the cat", 3), ("a-2", "", 1)]


def test_formulas_are_escaped_and_nothing_else(run, tmp_path, capsys):
    formulas = ["=1+1", '=HYPERLINK("x","y")', "- yes he said", "@user the cat", "+cat", "-1+1"]
    harmless = ["-", "--", "@-@", "= =", "-1.5", "+2", "-5%", "-1,000", "-Inf", "-LRB-", "the = cat"]
    path = write_lines(tmp_path / "lines", formulas + harmless)

    def texts(*flags):
        out = printed(capsys, "score", run, path, *flags).out
        return [row[0] for row in csv.reader(io.StringIO(out), delimiter="\t")]

    assert texts() == texts("--spreadsheet") == [f"'{text}" for text in formulas] + harmless
    assert texts("--no-spreadsheet") == [row["text"] for row in scored(capsys, run, path)] == formulas + harmless


@pytest.mark.parametrize(
    "line",
    [
        "The cat sees <eos>",
        "<s> The cat sees </s>",
        "<s>The cat sees</s> <eos>",
        "The c\xadat sees",
        "The cat\u200b sees",
        "\u200eThe c\u200dat sees",
        "The _cat_ sees",
        "_The cat_ sees",
    ],
)
def test_marks_invisible_characters_and_italics_score_as_the_plain_line(line, prose_run, tmp_path, capsys):
    plain, found = scored(capsys, prose_run, write_lines(tmp_path / "lines", ["The cat sees", line]), "--words")
    assert (found["text"], found["tokens"], found["oov"]) == (line, 4, 0)
    assert found["logprob"] == pytest.approx(plain["logprob"], abs=1e-5)
    assert [line[word["start"] : word["end"]] for word in found["words"]][::2] == ["The", "sees"]
    model = lm.load(prose_run)
    assert model.evaluate([line]) == model.evaluate(["The cat sees"])


def test_a_line_past_the_limit_of_words_is_refused(run, tmp_path):
    assert "10,000,000 characters" in refusal(
        "score", run, write_lines(tmp_path / "a", ["cat " * 2_600_000]), "--words"
    )


@pytest.mark.parametrize("way", ["tokenizer=whitespace", "tokenizer=characters", "keep_blank_lines=true"])
def test_a_line_break_is_an_end_of_sentence_in_a_score_as_in_an_evaluation(way, text, tmp_path):
    model = lm.load(random_model(tmp_path, text, f"data.{way}"))
    for lines in ("the cat sees\na dog", "the cat \r\n\n sees\ra dog\n"):
        score, evaluation = model.score(lines, spell=False), model.evaluate(lines)
        assert score.tokens == evaluation.tokens == len(model.ids(lines)) + 1
        assert math.exp(-score.logprob / score.tokens) == pytest.approx(evaluation.ppl, rel=1e-5)


def test_a_tables_row_is_one_line_in_a_score_as_in_an_evaluation(run, tmp_path, capsys):
    table = write_lines(tmp_path / "a.csv", ["text", '"the cat', 'sees"'])
    scored, evaluated = (
        json.loads(printed(capsys, *words, table, "--column=text", "--json").out)
        for words in (["score", run], ["evaluate", run, "--text"])
    )
    assert scored["tokens"] == evaluated["tokens"] == 4

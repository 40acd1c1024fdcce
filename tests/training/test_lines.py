"""Training on lines that are each read alone, and on their answers."""

import json
import math

import numpy as np
import pytest
import torch

import lm
from lm.data.answers import Text
from lm.data.batches import PADDING
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.data.lines import LineBatches, Lines, LineWindows
from lm.system import memory
from lm.training import LanguageModelModule, TextDataModule
from lm.training.step.recorded import RecordedPasses
from tests.support import (
    TINY,
    arguments,
    assert_same_weights,
    checkpoint,
    compare,
    finish,
    output,
    plain_trainer,
    refusal,
    results,
    sentences,
    start,
    train,
    write_lines,
)

LINE = "data.context=line"
ANSWERS = [LINE, "data.answer_mark=@"]
RECIPE = [
    "model=quick",
    "model.embedding_size=8",
    "model.sampled_words=8",
    "model.dropout=0.2",
    "trainer.precision=32-true",
]
SHAPES = [
    [],
    ["model.head=pointer", "model.head_args.window=4"],
    ["model.layer=attention", "model.conv=2", "model.activation_penalty=1", "model.temporal_penalty=1"],
]


@pytest.fixture(scope="module")
def quiz(tmp_path_factory):
    """Lines whose answers repeat their second and third words. Some have no answer."""
    folder = tmp_path_factory.mktemp("quiz")
    for seed, (split, count) in enumerate({"train": 90, "valid": 30, "test": 30}.items()):
        words = [line.replace("<unk>", "now").split() for line in sentences(count, seed)]
        lines = [
            f"{' '.join(line)} @ {line[1]} and @ {line[2]} ." if len(line) < 7 else " ".join(line) for line in words
        ]
        write_lines(folder / f"{split}.txt", lines)
    return folder


def ids_of(lengths):
    return np.concatenate([[*range(2, length + 1), 0] for length in lengths])


def test_an_epoch_has_each_line_once_with_little_padding():
    lengths = [*np.random.default_rng(0).integers(1, 40, 3000), 5000]
    batches = LineBatches(Lines(Text(ids_of(lengths))), 32, seed=1)
    first, second = (batches.of_epoch(epoch) for epoch in range(2))
    assert sorted(np.concatenate(first)) == list(range(len(lengths)))
    assert {frozenset(batch) for batch in first} != {frozenset(batch) for batch in second}
    targets = [batches.window(numbers, 0, 1).targets for numbers in first]
    assert sum(int((each != PADDING).sum()) for each in targets) == sum(lengths)
    assert sum(each.numel() for each in targets) < 1.03 * sum(lengths)


def test_processes_share_the_lines_of_a_validation():
    text = Text(ids_of([3, 5000, 7, 7, 1]))
    shares = [LineWindows(text, rank, 3) for rank in range(3)]
    assert len({len(list(share)) for share in shares}) == 1
    targets = torch.cat([window.targets.flatten() for share in shares for window in share])
    assert sorted(targets[targets != PADDING].tolist()) == sorted(text.ids.tolist())
    assert shares[0].tokens_in(len(shares[0])) == len(text.ids)


@pytest.mark.parametrize("shape", [*SHAPES, ["model.head=tests.own_parts.Recent"]])
@pytest.mark.parametrize("marks", [[], ["data.answer_mark=@"]])
def test_padding_changes_neither_the_loss_nor_a_gradient(shape, marks, quiz):
    plain = ["model.init_range=0.3", "model.loss=mean", "model.batch_size=64"]
    config = lm.compose(*TINY[:2], "data=text", f"data.path={quiz}", LINE, *marks, *shape, *plain)
    module = LanguageModelModule(config)
    batches = TextDataModule(config).epochs.batches
    numbers = np.array([batches.lines.lengths.argmin(), batches.lines.lengths.argmax()])

    def passes(window):
        value, loss, _ = module.objective(module.model, window, module.model.initial_state(window.inputs.shape[1]))
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        return float(loss) * window.counts.counted, torch.autograd.grad(value, weights, materialize_grads=True)

    wide = batches.window(numbers, 0, 1)
    batches._batch_size = 2
    loss, gradients = passes(wide)
    assert passes(batches.window(numbers, 0, 1))[0] == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(passes(batches.window(numbers, 0, 1))[1], gradients)
    batches._batch_size = 1
    alone = [passes(batches.window(numbers[[place]], 0, 1)) for place in range(2)]
    assert alone[0][0] + alone[1][0] == pytest.approx(loss, rel=1e-5)
    if not config.model.activation_penalty:
        torch.testing.assert_close(tuple(map(torch.add, alone[0][1], alone[1][1])), gradients)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_backend_trains_one_model_and_a_recording_changes_nothing(shape, text, tmp_path, monkeypatch):
    recordings = []
    record = RecordedPasses._record
    monkeypatch.setattr(RecordedPasses, "_record", lambda self: (recordings.append(self), record(self)))
    monkeypatch.setattr("lm.kernels.arena._SMALLEST_BYTES", 64)
    ways = ["backend=fused", "cuda_graph=false", "backend=cudnn", "backend=unrolled"]
    fused, eager, *others = (train(tmp_path / str(n), text, *RECIPE, LINE, *shape, way) for n, way in enumerate(ways))
    assert len(recordings) >= 3
    assert_same_weights(fused, eager)
    for other in others:
        torch.testing.assert_close(checkpoint(other)["state_dict"], checkpoint(fused)["state_dict"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("more", [[], ["data.answer_mark=@", "trainer.accumulate_grad_batches=2"]])
def test_a_resumed_run_equals_an_unbroken_one(more, quiz, tmp_path):
    unbroken = train(tmp_path / "unbroken", quiz, *RECIPE, LINE, *more)
    run = train(tmp_path / "run", quiz, *RECIPE, LINE, *more, "trainer.max_steps=5")
    train(run, None, f"resume={run}", "trainer.max_steps=null")
    assert_same_weights(run, unbroken)
    for name in ("train_ppl", "test_ppl", "experiment"):
        assert results(run)[name] == results(unbroken)[name]


@pytest.mark.slow
def test_several_processes_train_as_one_does(quiz, tmp_path):
    overrides = [
        *RECIPE,
        *ANSWERS,
        "model.batch_size=8",
        "model.activation_penalty=1",
        f"+data.also.more={quiz}/test.txt",
    ]
    one = train(tmp_path / "one", quiz, *overrides)
    finish(start("train.py", *arguments(tmp_path / "two", quiz, *overrides, "trainer.devices=2")))
    for name in ("train_ppl", "valid_ppl", "valid_accuracy", "more_ppl", "test_ppl"):
        assert results(tmp_path / "two")[name] == pytest.approx(results(one)[name], rel=1e-4)


def test_the_figures_are_those_of_score_and_rank_apart_from_a_streams(text, tmp_path, capsys):
    run = train(tmp_path / "lines", text, LINE)
    model = lm.load(run)
    for split in ("valid", "test"):
        scores = model.score((text / f"{split}.txt").read_text().splitlines())
        by_score = math.exp(-sum(score.logprob for score in scores) / sum(score.tokens for score in scores))
        assert results(run)[f"{split}_ppl"] == pytest.approx(by_score, rel=1e-5)
        assert (
            model.perplexity(split=split)
            == model.perplexity(text / f"{split}.txt")
            == pytest.approx(by_score, rel=1e-5)
        )
    assert "reads each line alone" in refusal("evaluate", run, "--cache")

    train(tmp_path / "stream", text)
    same = train(tmp_path / "same", text, LINE, "model.bptt=3", "model.rotate=true", "model.vary_bptt=true")
    assert_same_weights(run, same)
    rows = {row["run"]: row for row in json.loads(compare(capsys, tmp_path, "--json"))}
    assert rows[str(run)]["experiment"] == rows[str(same)]["experiment"]
    assert rows[str(run)]["text"] != rows[str(tmp_path / "stream")]["text"]


def test_a_line_that_is_too_long_for_memory_is_refused_by_its_number(text, tmp_path, monkeypatch):
    for split in ("valid", "test"):
        write_lines(tmp_path / f"text/{split}.txt", sentences(5))
    write_lines(tmp_path / "text/train.txt", [*sentences(5), "", "the cat " * 50_000, *sentences(5)])
    monkeypatch.setattr(memory, "available_bytes", lambda: 50_000_000)
    message = refusal("train", *arguments(tmp_path / "run", tmp_path / "text", LINE))
    assert "line 7 of" in message and "train.txt)" in message and "up to 100,001 tokens" in message


def test_only_answers_count(quiz, tmp_path, capsys):
    run = train(tmp_path / "run", quiz, *ANSWERS, "model.optimizer=adamw", "model.lr=0.03", "model.epochs=4")
    model = lm.load(run)
    assert "@" not in model.vocabulary.ids
    right = []
    nats = []
    for line in (quiz / "test.txt").read_text().splitlines():
        words = line.split()
        for place in (place for place, word in enumerate(words) if word == "@"):
            chances = model.next_word_probabilities(" ".join(word for word in words[:place] if word != "@"))
            right.append(max(chances, key=chances.get) == words[place + 1])
            nats.append(-math.log(chances[words[place + 1]]))
        if "@" in words:
            assert model.score(line).logprob == pytest.approx(-sum(nats[-2:]), abs=1e-4)
    found = results(run)
    assert 0 < found["test_accuracy"] == pytest.approx(np.mean(right))
    assert (found["test_ppl"], found["test_tokens"]) == (pytest.approx(math.exp(np.mean(nats)), rel=1e-5), len(nats))
    assert found["test_bits_per_byte"] is None
    for text in ([], ["--text", quiz / "test.txt"]):
        evaluated = json.loads(output(capsys, "evaluate", run, "--json", *text))
        assert (evaluated["accuracy"], evaluated["ppl"]) == pytest.approx((found["test_accuracy"], found["test_ppl"]))
    assert "valid_accuracy" in compare(capsys, run)


@pytest.mark.parametrize(
    ("last_line", "overrides", "words"),
    [
        ("a @ b", [LINE, "data.answer_mark=?"], "the train text never has the token ?"),
        ("a b @", ANSWERS, "line 3 of the train text has no answer after @"),
        ("a @ @ b", ANSWERS, "line 3 of the train text has no answer after @"),
        ("a @ b", ["data.answer_mark=@"], "add data.context=line"),
    ],
)
def test_a_mark_without_answers_is_refused(last_line, overrides, words, tmp_path):
    for split in ("train", "valid", "test"):
        write_lines(tmp_path / f"text/{split}.txt", ["a @ b", "b @ a", last_line])
    assert words in refusal("train", *arguments(tmp_path / "run", tmp_path / "text", *overrides))


def test_a_loss_of_ones_own_ignores_the_padding_as_torchs_losses_do(quiz):
    class Own(LanguageModelModule):
        def training_step(self, window, batch_idx):
            loss = torch.nn.functional.nll_loss(self.log_probabilities(window).flatten(0, 1), window.targets.flatten())
            self.latest = float(loss.detach())
            return loss

    config = lm.compose(*TINY[:3], "data=text", f"data.path={quiz}", *ANSWERS)
    module = Own(config)
    plain_trainer(max_steps=1, limit_val_batches=0).fit(module, TextDataModule(config))
    assert math.log(module.train_ppl) == pytest.approx(module.latest)


def test_hidden_states_of_several_lines_follow_a_context(run):
    model = lm.load(run)
    lines = ["sees a dog", "", "likes a cat again today"]
    for line, layers in zip(lines, model.hidden_states(lines, context="the cat"), strict=True):
        torch.testing.assert_close(layers, [layer[2:] for layer in model.hidden_states(f"the cat {line}")])


def test_with_characters_the_answer_is_not_the_space_after_the_mark(quiz):
    corpus = load_corpus(
        DataConfig(name="text", path=str(quiz), tokenizer="characters", context="line", answer_mark="@")
    )
    answers = {corpus.vocabulary.words[index] for index in corpus.ids["test"][corpus.answers["test"]]}
    assert "<space>" not in answers and "s" in answers


def test_a_run_that_goes_on_from_a_model_keeps_its_context_and_its_mark(quiz, tmp_path):
    first = train(tmp_path / "first", quiz, *ANSWERS, "trainer.max_steps=1")
    data = lm.compose(f"init_from={first}", "data=text", f"data.path={quiz}").data
    assert (data.context, data.answer_mark) == ("line", "@")
    assert lm.compose(f"init_from={first}", "data.context=stream").data.answer_mark is None

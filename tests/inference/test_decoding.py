"""Steps, contexts, hidden states and the sherpa-onnx exports, which all agree with `score`."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import lm
from lm.inference import score
from lm.inference.decoding import Decoder
from lm.model import LanguageModel
from lm.model.architecture import Architecture
from lm.rnn.cells import BUILT_IN
from lm.rnn.definition import DefinedCell
from tests.support import ROOT, output, refusal, sentences, train

pytestmark = pytest.mark.usefixtures("one_trace")
LINES = [*sentences(4, seed=7), "", "the zebra sees a gnu"]
SHAPES = [
    {"num_layers": 1},
    {"num_layers": 3, "embedding_size": 7, "tied": True, "zoneout_h": 0.2},
    {"num_layers": 2, "embedding_size": 5, "projection": True, "shortcut": True},
    {"num_layers": 1, "embedding_size": 800, "shortcut": True, "hidden_size": 131},
]


@pytest.fixture(scope="module")
def model(run):
    return lm.load(run)


def random_network(backend, vocab_size, **shape):
    network = LanguageModel(Architecture(**{"hidden_size": 33} | shape), vocab_size, backend)
    for weight in network.eval().requires_grad_(False).parameters():
        weight.uniform_(-0.2, 0.2)
    return network


def assert_steps_are_the_network(network, batch):
    ids = torch.randint(network.vocab_size, (4, batch))
    ids[0] = 0
    expected, _ = network.log_probabilities(network(ids))
    decoder = Decoder(network)
    log_probs, state = decoder.start(batch)
    found = [log_probs]
    for words in ids[1:]:
        log_probs, state = decoder.step(words, state)
        found.append(log_probs)
    torch.testing.assert_close(torch.stack(found), expected, rtol=0, atol=2e-5)


def stepped_logprob(model, line):
    log_probs, state = model.start(1)
    total = 0.0
    for word in model.ids(line):
        total += log_probs[0, word].item()
        log_probs, state = model.step([word], state)
    return total + log_probs[0, 0].item()


@pytest.mark.parametrize("cell", BUILT_IN)
def test_every_cell_steps_as_it_reads_a_window(cell):
    for backend in ("fused", "unrolled") if isinstance(BUILT_IN[cell], DefinedCell) else ("unrolled",):
        assert_steps_are_the_network(random_network(backend, 19, cell=cell, num_layers=2), batch=3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("count", "batch"), [(1, 1), (2, 1), (3, 13), (7, 200)])
def test_every_shape_steps_alike_on_any_number_of_threads(shape, count, batch, threads):
    threads(count)
    assert_steps_are_the_network(random_network("fused", 4501 if batch == 1 else 301, **shape), batch)


@pytest.mark.parametrize("backend", ["fused", "cudnn", "unrolled"])
def test_steps_add_up_to_the_score_from_several_threads(backend, model, run):
    fresh = lm.load(run, backend)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda line: stepped_logprob(fresh, line), LINES * 5))
    assert found == pytest.approx([line.logprob for line in model.score(LINES * 5, spell=False)], abs=1e-4)
    assert stepped_logprob(pickle.loads(pickle.dumps(fresh)), LINES[0]) == found[0]


@pytest.mark.parametrize("context", ["", "the cat"])
def test_lines_that_share_beginnings_score_as_they_do_alone(context, model, run, threads):
    threads(3)
    lines = [*sentences(700), *LINES, "the <eos> cat", "the", " ".join(sentences(40))]
    found = model.score(lines, batch_size=40, context=context)
    expected = lm.load(run, "unrolled").score(lines, context=context)
    for ours, plain in zip(found, expected, strict=True):
        np.testing.assert_allclose([word[1:] for word in ours.words], [word[1:] for word in plain.words], atol=1e-5)


def test_indexing_a_state_reorders_a_beam_and_a_step_leaves_it_alone(model):
    _, state = model.step(model.ids("the a sees"), model.start(3)[1])
    for index in ([0, 0, 2], torch.tensor([0, 0, 2]), np.array([0, 0, 2])):
        log_probs, _ = model.step(np.array(model.ids("cat dog a")), state[index])
        for row, prompt in zip(log_probs, ["the cat", "the dog", "sees a"], strict=True):
            assert row.exp().tolist() == pytest.approx(list(model.next_word_probabilities(prompt).values()), abs=1e-6)
    assert [len(state[index]) for index in (1, slice(1, None), torch.tensor([True, False, True]))] == [1, 2, 2]
    assert model.step([], state[[]])[0].shape == (0, len(model.vocabulary))


def test_a_wrong_step_gets_one_line(model):
    _, state = model.start(2)
    other = Decoder(random_network("unrolled", 19, num_layers=1)).start(2)[1]
    for ids, given, words in [
        ([2, 3, 4], state, "3 ids and the state has 2 hypotheses"),
        ([2, 19], state, "no id 19; use 0 to 18"),
        ([-1, 2], state, "no id -1"),
        ([[2], [3]], state, "one dimension"),
        (torch.ones(2), state, "whole numbers"),
        ([2, 3], None, "the state is a NoneType"),
        ([2, 3], other, "this model's shape"),
    ]:
        with pytest.raises(lm.UserError, match=words):
            model.step(ids, given)
    with pytest.raises(lm.UserError, match=r"no rows \[0, 5\]; give numbers from 0 to 1"):
        state[[0, 5]]
    with pytest.raises(lm.UserError, match="context is a list"):
        model.score("cat", context=["the"])


def test_changed_weights_are_the_ones_that_step_and_score(run):
    model = lm.load(run)
    before = stepped_logprob(model, LINES[0])
    model.score(LINES * 50)
    model.model.rnn.weight_hh_l0.zero_()
    expected = pytest.approx(model.score(LINES[0]).logprob, abs=1e-4)
    assert stepped_logprob(model, LINES[0]) == expected != before
    assert model.score(LINES * 50)[0].logprob == expected
    model.model.double()
    assert model.score(LINES * 50)[0].logprob == expected


def test_a_context_comes_before_each_line_with_no_eos_between(model, monkeypatch):
    monkeypatch.setattr(score, "_WINDOW_TOKENS", 2)
    endings = ["a dog today", "", "a gnu"]
    for line, ending in zip(model.score(endings, context="the cat sees"), endings, strict=True):
        whole = model.score(f"the cat sees {ending}").words[3:]
        assert [word.word for word in line.words] == [*ending.split(), "<eos>"]
        assert line.logprob == pytest.approx(-sum(word.surprisal for word in whole) * math.log(2), abs=1e-4)


def test_hidden_states_are_each_layers_output_after_each_token(model):
    first, second = model.hidden_states("the cat sees")
    for count in (1, 2, 3):
        h = model.model(torch.tensor([0, *model.ids("the cat sees")[:count]])[:, None]).state[::2]
        torch.testing.assert_close(torch.stack([first[count - 1], second[count - 1]]), torch.cat(h))
    assert first.shape == (3, 16) and model.hidden_states("")[1].shape == (0, 16)


def test_no_unk_is_drawn_and_the_rest_keep_their_odds(model, run, capsys):
    words = ["generate", run, "--words", 400, "--seed", 0]
    assert "<unk>" in output(capsys, *words) and "<unk>" not in output(capsys, *words, "--no-unk")
    assert "<unk>" not in model.generate(words=200, temperature=50, top_k=19, seed=1, no_unk=True)
    assert model.generate("the", 3, temperature=0, no_unk=True) == model.generate("the", 3, temperature=0)


def exported(model, format, folder):
    model.export_onnx(folder / "model.onnx", format)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session, session.get_modelmeta().custom_metadata_map


def online_logprob(session, metadata, ids):
    """As sherpa-onnx drives it: by position, from the metadata alone."""
    h = c = np.zeros((int(metadata["num_layers"]), 2, int(metadata["hidden_size"])), np.float32)
    names = [port.name for port in session.get_inputs()]
    total = 0.0
    for word, target in zip([int(metadata["sos_id"]), *ids], [*ids, int(metadata["eos_id"])], strict=True):
        log_softmax, h, c = session.run(None, dict(zip(names, [np.array([[3], [word]]), h, c], strict=True)))
        assert log_softmax.shape == (2, int(metadata["vocab_size"]))
        total += log_softmax[1, target]
    return total


def offline_logprobs(session, lines):
    longest = max(map(len, lines))
    x = np.array([ids + [10**6] * (longest - len(ids)) for ids in lines], np.int64)
    (nll,) = session.run(["nll"], {"x": x, "x_lens": np.array([len(ids) for ids in lines])})
    return (-nll).tolist()


def assert_exports_agree(model, encode, folder):
    expected = pytest.approx([line.logprob for line in model.score(LINES, spell=False)], abs=1e-4)
    session, metadata = exported(model, "sherpa-offline", folder)
    assert offline_logprobs(session, [encode(line) for line in LINES]) == expected
    assert offline_logprobs(session, [[]]) == pytest.approx([model.score("").logprob], abs=1e-4)
    assert (metadata["model_type"], metadata["version"]) == ("rnnlm", "1") and "num_layers" not in metadata
    session, metadata = exported(model, "sherpa-online", folder)
    assert [online_logprob(session, metadata, encode(line)) for line in LINES] == expected
    assert [port.name for port in session.get_outputs()] == ["log_softmax", "next_h0", "next_c0"]
    return metadata


def test_both_sherpa_exports_reproduce_the_scores(model, tmp_path):
    metadata = assert_exports_agree(model, model.ids, tmp_path)
    assert metadata["embedding_dim"] == "12" and json.loads(metadata["vocabulary"]) == model.vocabulary.words


@pytest.mark.parametrize("cell", ["gru", pytest.param("mogrifier", marks=pytest.mark.slow)])
def test_other_cells_export_too(cell, text, tmp_path):
    model = lm.load(train(tmp_path / "run", text, f"model.cell={cell}", "backend=unrolled", "trainer.max_steps=9"))
    assert_exports_agree(model, model.ids, tmp_path)


@pytest.mark.parametrize(
    ("options", "end", "size"),
    [
        ({}, 2, 45),
        ({"user_defined_symbols": ["<blk>", "<sos/eos>"], "unk_id": 2, "bos_id": -1, "eos_id": -1}, 1, 45),
        ({"eos_id": -1}, 45, 46),
    ],
)
def test_exports_take_the_ids_of_the_sentencepiece_file(options, end, size, text, tmp_path):
    SentencePieceTrainer.train(
        input=text / "valid.txt", model_prefix=tmp_path / "own", vocab_size=45, minloglevel=2, **options
    )
    given = ["data.tokenizer=sentencepiece", f"data.tokenizer_model={tmp_path}/own.model", "trainer.max_steps=9"]
    model = lm.load(train(tmp_path / "run", text, *given, "model.num_layers=1"))
    processor = SentencePieceProcessor(model_file=str(tmp_path / "own.model"))
    metadata = assert_exports_agree(model, lambda line: processor.piece_to_id(model.tokenizer.words(line)), tmp_path)
    assert [int(metadata[key]) for key in ("sos_id", "eos_id", "vocab_size")] == [end, end, size]


def test_a_model_that_the_online_format_cannot_hold_is_refused_and_goes_offline(text, tmp_path):
    uneven = train(tmp_path / "run", text, "model.tied=true", "model.embedding_size=8", "trainer.max_steps=3")
    for run, reason in ((uneven, "these have 16 and 8"), (ROOT / "tests/formats/3", "has 3")):
        assert reason in refusal("export", run, "--onnx", tmp_path / "refused", "--format", "sherpa-online")
        model = lm.load(run, "unrolled")
        session, _ = exported(model, "sherpa-offline", tmp_path)
        assert offline_logprobs(session, [model.ids(LINES[0])]) == pytest.approx(
            [model.score(LINES[0]).logprob], abs=1e-4
        )
    assert not (tmp_path / "refused").exists()

"""`export --hf`. The folders are read by a process that cannot import wordlm."""

import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from sentencepiece import SentencePieceTrainer

import lm
from lm import cli
from lm.rnn import naming
from tests.support import book, finish, random_model, refusal, sentences, start, write_lines

pytestmark = pytest.mark.slow  # transformers takes seconds to import

LINES = [*sentences(3, seed=5), "the zebra", "the cat " * 9]
OWN_CELL = """
import torch
from lm.rnn import define_cell

@define_cell(gates=2, states=2, vectors=1)
def leaky(x, r, state, v):
    c = torch.sigmoid(x[0] + r[0] + v[0]) * state[1] + torch.where(x[1] > 0, r[1], -0.5 * r[1]).clamp(-1, 1)
    return torch.tanh(c), c
"""
PIECES = ["data.tokenizer=sentencepiece", "data.max_vocab=300"]
MODELS = {
    "own cell": ["model.cell=hf_cells.leaky", "model.zoneout_h=0.2", "data.tokenizer=words"],
    "pointer": ["model.head=pointer", "model.head_args={window:6,follower_keys:true}", "model.tied=true", *PIECES],
    "transformer": ["model=transformer", "model.layer_args.window=5", "model.conv=2", *PIECES],
    "narrowed": ["model.num_layers=3", "model.tied=true"],
    "module cell": ["model.cell=mogrifier", "model.layer=[recurrent,attention]", "data.tokenizer=characters"],
}
READER = """
import json, sys
sys.modules["lm"] = None
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

torch.set_grad_enabled(False)
folders, lines = json.load(sys.stdin)
answers = []
for folder in folders:
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    answer = {}
    for side in ("left", "right"):
        batch = tokenizer([line + "<eos>" for line in lines], padding=True, padding_side=side, return_tensors="pt")
        picked = model(**batch).logits[:, :-1].gather(2, batch.input_ids[:, 1:, None])[..., 0]
        is_real = (batch.attention_mask[:, 1:] & batch.attention_mask[:, :-1]).bool()
        answer[side] = [row[real].tolist() for row, real in zip(picked, is_real)]

    prompts = tokenizer(lines[3:], padding=True, padding_side="left", return_tensors="pt")
    lengths = []
    model.register_forward_pre_hook(lambda _, __, given: lengths.append(given["input_ids"].shape[1]), with_kwargs=True)
    options = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
    answer["greedy"] = model.generate(**prompts, **options)[:, -6:].tolist()
    answer["lengths"] = lengths[1:]
    beams = [model.generate(**prompts, **options, num_beams=3, use_cache=each).tolist() for each in (True, False)]
    answer["beams agree"] = beams[0] == beams[1]
    hidden = AutoModel.from_pretrained(folder, trust_remote_code=True)(**batch).last_hidden_state
    answer["hidden"] = list(hidden.shape) == [*batch.input_ids.shape, model.config.hidden_size]
    alone = tokenizer(lines[0], return_tensors="pt")
    answer["layers"] = [each[0, 1:].tolist() for each in model(**alone, output_hidden_states=True).hidden_states[1:]]
    answer["offsets"] = tokenizer("the cat", return_offsets_mapping=True).offset_mapping[-1][1]
    moved = model.to("meta")(**{name: value.to("meta") for name, value in batch.items()}).logits
    answer["device"] = moved.device.type
    answers.append(answer)
print(json.dumps(answers))
"""


def greedy(model, prompt, count):
    log_p, state = model.start()
    for index in model.ids(prompt):
        log_p, state = model.step([index], state)
    ids = []
    for _ in range(count):
        ids.append(int(log_p.argmax()))
        log_p, state = model.step(ids[-1:], state)
    return ids


def test_transformers_gives_our_probabilities_without_wordlm(run, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hf_cells.py").write_text(OWN_CELL)
    originals = [run, *(random_model(tmp_path / name, text, *overrides) for name, overrides in MODELS.items())]
    (tmp_path / "hf_cells.py").unlink()
    del sys.modules["hf_cells"], naming._named["hf_cells.leaky"]
    exports = [str(tmp_path / f"export{number}") for number in range(len(originals))]
    for original, export in zip(originals, exports, strict=True):
        cli.main(["export", str(original), "--hf", export])

    environment = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": None}
    reader = start("-c", READER, stdin=-1, cwd=tmp_path, env=environment)
    answers = json.loads(finish(reader, given=json.dumps([exports, LINES]))[0])
    for original, answer in zip(originals, answers, strict=True):
        ours = lm.load(original)
        for side in ("left", "right"):
            for found, score in zip(answer[side], ours.score(LINES, spell=False), strict=True):
                expected = [-word.surprisal * 0.6931471805599453 for word in score.words]
                assert found == pytest.approx(expected, abs=1e-4), original
        assert answer["greedy"] == [greedy(ours, prompt, 6) for prompt in LINES[3:]]
        layers = list(map(torch.tensor, answer["layers"]))
        torch.testing.assert_close(layers, ours.hidden_states(LINES[0]), rtol=1e-4, atol=1e-4)
        assert answer["lengths"] == [1] * 5, "generate carries the state"
        assert (answer["beams agree"], answer["hidden"], answer["offsets"], answer["device"]) == (True, True, 7, "meta")


def test_an_export_is_an_ordinary_model_of_transformers(run, text, tmp_path):
    """WORDLM_TEST_TRANSFORMERS may name a folder into which pip has put another release."""
    transformer = random_model(tmp_path / "transformer", text, *MODELS["transformer"])
    for original, name in ((transformer, "a"), (run, "b")):
        cli.main(["export", str(original), "--hf", str(tmp_path / name / "exported")])
    environment = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment["PYTHONPATH"] = os.environ.get("WORDLM_TEST_TRANSFORMERS")
    program = Path(__file__).with_name("transformers_user.py")
    _, warnings = finish(start(program, "a/exported", "b/exported", cwd=tmp_path, env=environment))
    assert "tokenizer class" not in warnings

    assert "add --force" in refusal("export", run, "--hf", tmp_path / "tuned")
    shutil.copy(tmp_path / "tuned/model.safetensors", tmp_path / "b/exported")
    assert "model.safetensors has been edited" in refusal("export", run, "--hf", tmp_path / "b/exported")
    cli.main(["export", str(run), "--hf", str(tmp_path / "a/exported")])
    assert len(list(tmp_path.glob("a/exported/*.py"))) == 3


def given_pieces(tmp_path, **options):
    model = io.BytesIO()
    lines = book(60).splitlines()
    SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=70, minloglevel=2, **options
    )
    (tmp_path / "given.model").write_bytes(model.getvalue())
    return ["data.tokenizer=sentencepiece", f"data.tokenizer_model={tmp_path / 'given.model'}"]


@pytest.mark.parametrize(
    "kind", ["whitespace", "words", "characters", "basic_english", "sentencepiece", "given unigram", "given bpe"]
)
def test_the_tokenizer_gives_our_ids(kind, tmp_path):
    from lm.export.hf.tokenizing import fast_tokenizer

    lines = [
        *book(5).splitlines(),
        "  The\tcafe\u0301 \u00adsees\u200b _a_ snake_case <unk> dog\u2019s 3.5, e.g. \u039f\u0394\u039f\u03a3!  ",
        "<s> the cat </s>",
        '\u99ac\u99ac \u0e01\u200b\u0e02 "well-known" (x): y; \U0001f468\u200d\U0001f469',
    ]
    text = write_lines(tmp_path / "text" / "train.txt", lines * 9).parent
    for split in ("valid", "test"):
        write_lines(text / f"{split}.txt", sentences(9))
    own = given_pieces(tmp_path, model_type=kind.split()[1]) if " " in kind else [f"data.tokenizer={kind}"]
    own += ["data.as_written=true", f"data.lowercase={kind in ('words', 'whitespace')}"]
    ours = lm.load(random_model(tmp_path / "model", text, *own))
    theirs = fast_tokenizer(ours.description.data, ours.vocabulary, ours.tokenizer.tidier)
    for line in lines:
        assert theirs.encode(line).ids == [0, *ours.ids(line)], line
    running = "the cat \n\n sees a dog\n"
    assert theirs.encode(running).ids == [0, *ours.ids("the cat"), 0, *ours.ids("sees a dog"), 0]
    assert theirs.decode(theirs.encode("the cat sees").ids) == "the cat sees"


def test_the_folder_has_a_card_and_gives_away_no_more_than_a_model(run, text, tmp_path):
    folder = tmp_path / "hf"
    cli.main(["export", str(run), "--hf", str(folder)])
    card = (folder / "README.md").read_text()
    assert f"| test_ppl | {lm.load(run).perplexity():.6g} |" in card and "| model.lr | 0.03 |" in card
    assert len(list(folder.iterdir())) == 9
    for path in folder.iterdir():
        assert not any(
            str(place).encode() in path.read_bytes() for place in (run.parent, text, sys.prefix, lm.__path__[0])
        )

    (folder / "notes.txt").write_text("mine")
    cli.main(["export", str(run), "--hf", str(folder)])
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "README.md").write_text(f"My words.\n{card}")
    assert "has been edited" in refusal("export", run, "--hf", folder)
    assert "give the run that it was exported from" in refusal("evaluate", folder)
    assert "add --force" in refusal("export", run, "--hf", write_lines(tmp_path / "paper/README.md", ["mine"]).parent)
    assert "own models" in refusal("export", run, "--hf", shutil.copytree(run / "model", tmp_path / "copy"), "--force")


def test_an_export_that_disagrees_is_not_kept(run, tmp_path, monkeypatch):
    from lm.export.hf import folder

    def wrongly(network, derive=folder.derive):
        derived = derive(network)
        derived.weights["w_head_bias"] = derived.weights["w_head_bias"] + torch.rand(network.vocab_size) / 10
        return derived

    monkeypatch.setattr(folder, "derive", wrongly)
    assert "was not kept" in refusal("export", run, "--hf", tmp_path / "hf")
    assert not list(tmp_path.iterdir())

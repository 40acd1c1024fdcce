"""What the built-in layers and heads compute, and the checks of a user's own."""

import copy
import dataclasses

import numpy as np
import pytest
import torch

import lm
from lm.bench.selfcheck import error
from lm.model import Architecture, LanguageModel, parts, sizes
from lm.model.checks import Conditions, check_own_parts
from lm.model.heads.pointer import Pointer
from lm.model.heads.softmax import Softmax
from lm.model.layers.attention import Attention
from lm.rnn import Recurrent, define_cell
from lm.rnn.naming import name_cell
from lm.training.initialisation import initial_model
from tests.support import recipe

CPU = torch.device("cpu")


def disturbed(part):
    for weight in part.eval().parameters():
        weight.data.normal_(0, 0.3)
    return part


def steps_that_matter(run, x, cuts):
    """The steps of x on which the last output depends. `run(place, state)` reads those steps of it."""
    state = None
    for first, last in zip([0, *cuts], [*cuts, len(x)], strict=True):
        output, state = run(slice(first, last), state)
    (gradient,) = torch.autograd.grad(output[-1].sin().sum(), x)
    return gradient.abs().sum((1, 2)).nonzero().flatten().tolist()


@pytest.mark.parametrize("cuts", [[], [19], [13], [3, 4, 16]])
@pytest.mark.parametrize("window", [1, 7, 30])
def test_attention_sees_exactly_its_window_wherever_a_window_begins(window, cuts):
    layer = disturbed(Attention(10, heads=3, window=window, backend="unrolled"))
    x = torch.randn(20, 2, 10, requires_grad=True)
    seen = steps_that_matter(lambda place, state: layer(x[place], state or layer.initial_state(2)), x, cuts)
    assert seen == list(range(max(0, 20 - window), 20))


@pytest.mark.parametrize("cuts", [[], [19], [13], [3, 4, 16]])
@pytest.mark.parametrize("window", [1, 7, 30])
@pytest.mark.parametrize("follower_keys", [False, True])
def test_the_pointer_sees_exactly_its_window_wherever_a_window_begins(window, cuts, follower_keys):
    head = disturbed(Pointer(10, 23, window, key_size=4, follower_keys=follower_keys, backend="unrolled"))
    x, words = torch.randn(20, 2, 10, requires_grad=True), torch.randint(23, (20, 2))
    seen = steps_that_matter(lambda place, state: head(x[place], words[place], state or head.initial_state(2)), x, cuts)
    assert seen == list(range(max(0, 19 - window), 20))


def test_a_position_gives_its_share_to_the_word_that_followed_it():
    head = Pointer(4, 9, window=3, backend="unrolled")
    for weight in head.parameters():
        weight.data.zero_()  # so the sentinel and each position have equal shares, and so have the words
    words = torch.tensor([[1], [2], [5], [5], [7]])
    probabilities = head(torch.randn(5, 1, 4), words, head.initial_state(1))[0][:, 0].exp()
    torch.testing.assert_close(probabilities[0], torch.full((9,), 1 / 9))
    torch.testing.assert_close(probabilities[4], (torch.tensor([0, 0, 0, 0, 0, 2, 0, 1, 0]) + 1 / 9) / 4)


def windows_of(head, loss_of, x, words, carry):
    """The loss of two windows in a row, its gradients, and the last state."""
    x = x.to(head.bias.dtype).requires_grad_()
    state, total = head.initial_state(x.shape[1]), 0
    for own_x, inputs, targets in zip(x.chunk(2), words[:-1].chunk(2), words[1:].chunk(2), strict=True):
        loss, state = loss_of(head, own_x, targets, inputs, tuple(map(carry, state)))
        total = total + loss
    return [total, *torch.autograd.grad(total, [x, *head.parameters()]), *state]


def loss_by_forward(head, x, targets, words, state):
    log_probabilities, state = head(x, words, state)
    return -0.5 * log_probabilities.gather(2, targets[..., None]).sum(), state


def loss_in_training(head, x, targets, words, state):
    return head.total_loss(x, targets, 0.5, words, state)


def loss_by_tokens(head, x, targets, words, state):
    losses, state = head.token_losses(x, targets, words, state)
    return 0.5 * losses.sum(), state


@pytest.mark.parametrize("backend", ["fused", "unrolled"])
@pytest.mark.parametrize("carry", [torch.Tensor.detach, torch.Tensor.clone])
@pytest.mark.parametrize(
    ("steps", "batch", "window", "key_size", "spread"),
    [(1, 1, 1, 1, 1), (7, 3, 5, 33, 1), (33, 7, 900, 7, 1), (32, 2, 40, 64, 1), (9, 4, 20, 4, 3)],
)
def test_the_pointers_losses_and_gradients_are_those_of_its_probabilities(
    backend, carry, steps, batch, window, key_size, spread, threads
):
    threads(3)
    head = disturbed(Pointer(6, 11, window, key_size, follower_keys=True, backend=backend))
    exact = copy.deepcopy(head).double()
    x, words = spread * torch.randn(2 * steps, batch, 6), torch.randint(11, (2 * steps + 1, batch))
    expected = windows_of(exact, loss_by_forward, x, words, carry)
    for loss_of in (loss_in_training, loss_by_tokens):
        assert error(windows_of(head, loss_of, x, words, carry), expected) < 2e-5
    if steps > 1 and spread == 1:
        with torch.autocast("cpu"):
            found = windows_of(head, loss_in_training, x, words, carry)
        assert error(found, expected) < 8 * torch.finfo(torch.bfloat16).eps


def test_a_temperature_applies_only_outside_training():
    head, x, targets = Softmax(4, 9, temperature=2), torch.randn(5, 3, 4), torch.randint(9, (5, 3))
    for training, divisor in ((True, 1), (False, 2)):
        expected = torch.nn.functional.cross_entropy((x / divisor @ head.weight.T).mT, targets, reduction="none")
        head.train(training)
        torch.testing.assert_close(head.token_losses(x, targets), expected)
        torch.testing.assert_close(head.total_loss(x, targets, 1.0), expected.sum())
        torch.testing.assert_close(head.losses_and_entropies(x, targets)[..., 0], expected)
        torch.testing.assert_close(-head(x).gather(2, targets[..., None])[..., 0], expected)


def check(kind, name):
    path = name if "." in name else f"tests.own_parts.{name}"
    parts.import_part(path)
    check_own_parts(
        Architecture(hidden_size=10, num_layers=1, tied=True, **{kind: path}),
        Conditions(19, 6, "fused", CPU, torch.bfloat16),
    )


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(
            ("layer", name)
            for name in ("RunningMean", "Stateless", "Normed", "Spectral", "lm.model.layers.attention.Attention")
        ),
        *(("head", name) for name in ("Plain", "Recent", "lm.model.heads.softmax.Softmax")),
        ("head", "lm.model.heads.pointer.Pointer"),
    ],
)
def test_a_sound_part_passes_and_draws_nothing(kind, name):
    before = torch.get_rng_state()
    check(kind, name)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [
        ("layer", "Peeks", r"sees later words: its output at step 0 moved by 0\.\d+ .* from 1 on"),
        ("layer", "PeeksInTraining", "sees later words in training"),
        ("layer", "PeeksWhenFused", "sees later words"),
        ("layer", "Short", "on 128 steps"),
        ("layer", "Complex", "use trainer.precision=32-true"),
        ("layer", "MixesRows", "depends on other rows of the batch"),
        ("layer", "Forgets", "depends on where a window begins"),
        ("layer", "AlwaysDrops", "two results for one input"),
        ("layer", "Unsaved", "when built again"),
        ("layer", "Narrows", r"gave \[20, 3, 9\] for x of \[20, 3, 10\]"),
        ("layer", "Grows", "keep each part's shape fixed"),
        ("layer", "Raises", r"own_parts.py, line \d+: .* raised RuntimeError"),
        ("layer", "Plain", "missing 1 required"),
        ("layer", "Missing", "no subclass of Module called Missing; it has RunningMean"),
        ("head", "Logits", r"probabilities that sum to \d+"),
        ("head", "Flatters", "has a token_losses that gave"),
        ("head", "ReadsTheAnswer", "sees later words"),
    ],
)
def test_a_wrong_part_is_refused_with_what_was_seen(kind, name, words):
    with pytest.raises(lm.UserError, match=words):
        check(kind, name)


def test_a_head_that_writes_to_its_state_cannot_change_the_callers():
    parts.import_part("tests.own_parts.Recent")
    network = LanguageModel(Architecture(hidden_size=4, num_layers=1, tied=True, head="tests.own_parts.Recent"), 11)
    features = network(torch.full((3, 2), 5))
    first, second = (network.log_probabilities(features)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_blocks_read_a_long_window_in_pieces_to_the_same_result():
    shape = Architecture(layer=["attention", "recurrent"], hidden_size=8, num_layers=3, conv=3, mlp=1.5)
    network, ids = disturbed(LanguageModel(shape, 11)), torch.randint(11, (300, 2))
    in_pieces = network(ids).head_input
    torch.testing.assert_close(in_pieces, network.train()(ids).head_input, rtol=1e-4, atol=1e-5)
    assert [type(block.layer).__name__ for block in network.layers] == ["Attention", "RecurrentLayer", "Attention"]


def test_the_products_of_attention_and_the_pointer_are_counted():
    windows = {"layer_args": {"window": 5, "heads": 2}, "head_args": {"window": 7, "key_size": 3}}
    shape = Architecture(layer="attention", hidden_size=8, num_layers=1, conv=2, mlp=2, head="pointer", **windows)
    attention = 4 * 8 * 8 + 2 * 5 * 8
    pointer = 8 * (2 * 3 + 1) + 7 * 3
    assert sizes.training_flops(sizes.outline(shape, 11), 9) == 6 * (attention + 2 * 8 * 16 + pointer + 9 * 8)


@pytest.mark.parametrize("init", [lambda vectors: vectors[1].fill_(2), lambda vectors: torch.tensor([[0.0], [2.0]])])
def test_a_cells_init_sets_its_vectors_in_a_layer_and_in_a_run(init):
    @define_cell(gates=1, vectors=2, init=init)
    def scaled(x, r, state, v):
        return (v[1] * torch.tanh(x[0] + r[0] + v[0]),)

    name_cell("mine.scaled", scaled)
    settings = dataclasses.replace(recipe("model=small", "model.hidden_size=3"), cell="mine.scaled")
    for layers in (Recurrent(scaled, 3, 3, 2, backend="unrolled"), initial_model(settings, np.ones(5), "unrolled").rnn):
        assert layers.vectors_l0.tolist() == layers.vectors_l1.tolist() == [[0] * 3, [2] * 3]

"""Every backend computes the same thing, and `unrolled` computes what PyTorch does."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lm import rnn
from lm.bench import selfcheck
from tests.support import finish, start

BACKENDS = list(rnn.BACKENDS)
CPU = torch.device("cpu")
# Each activation in each place. Every pair is a cell of its own, with a build of its own.
ACTIVATION_PAIRS = [("sigmoid", "relu"), ("hard_sigmoid", "tanh"), ("tanh", "hard_sigmoid"), ("relu", "sigmoid")]


def everything(backend, cell="LSTM", steps=5, batch=3, inputs=4, hidden=7, lengths=None, training=True, **options):
    """Outputs, states and all gradients in float64, from one seed."""
    torch.manual_seed(0)
    layer = getattr(rnn, cell)(inputs, hidden, backend=backend, **options).double().train(training)
    shape = (batch, steps, inputs) if layer.batch_first else (steps, batch, inputs)
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    count = layer.num_layers * (1 + layer.bidirectional)
    state = torch.randn(2, count, batch, hidden, dtype=torch.float64, requires_grad=True)
    output, final = layer(x, tuple(state) if cell == "LSTM" else state[0], lengths)
    outputs = [output, *(final if cell == "LSTM" else [final])]
    upstream = [torch.randn(value.shape, dtype=torch.float64) for value in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x, state, *layer.parameters()], upstream, materialize_grads=True)]


def assert_agree(backends, **options):
    expected = everything("unrolled", **options)
    for backend in backends:
        torch.testing.assert_close(everything(backend, **options), expected, rtol=1e-9, atol=1e-10)


@settings(max_examples=200)
@given(st.data())
def test_every_backend_that_offers_a_combination_agrees(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    options = {
        "cell": pick("LSTM", "GRU"),
        "steps": pick(1, 2, 7),
        "batch": pick(1, 2, 7, 13),
        "inputs": pick(1, 7, 33),
    }
    options |= {"hidden": pick(1, 7, 33, 70), "num_layers": pick(1, 2, 3), "dropout": pick(0.0, 0.4)}
    options |= {"weight_drop": pick(0.0, 0.3)}
    for flag in ("bidirectional", "batch_first", "bias", "recurrent_bias", "training", "locked_dropout"):
        options[flag] = pick(False, True)
    if pick(False, True):
        options["lengths"] = [data.draw(st.integers(1, options["steps"])) for _ in range(options["batch"])]
    if extras := pick(False, True):
        options |= {"zoneout_h": pick(0.0, 0.3), "zoneout_c": pick(0.0, 0.6) * (options["cell"] == "LSTM")}
        options["gate_activation"], options["cell_activation"] = pick(("sigmoid", "tanh"), *ACTIVATION_PAIRS[:2])
    assert_agree(["fused"] if extras else ["fused", "cudnn"], **options)


@pytest.mark.parametrize(("h", "c", "layers"), list(itertools.product([0, 0.5, 1], [0, 0.5, 1], [1, 3])))
def test_zoneout_grid(h, c, layers):
    for training in (True, False):
        assert_agree(["fused"], zoneout_h=h, zoneout_c=c, num_layers=layers, training=training)


@pytest.mark.parametrize(("gate", "squash"), ACTIVATION_PAIRS)
def test_every_activation_in_both_places(gate, squash):
    for cell in ("LSTM", "GRU"):
        assert_agree(["fused"], cell=cell, steps=3, gate_activation=gate, cell_activation=squash)


@pytest.mark.parametrize("count", [2, 3, 4, 7])
@pytest.mark.parametrize(("batch", "hidden"), [(1, 90), (17, 40), (9, 170)])
def test_any_thread_count_is_right_and_repeats_its_bits(count, batch, hidden, threads):
    threads(count)
    for cell in ("LSTM", "GRU"):
        options = {"cell": cell, "batch": batch, "hidden": hidden, "bidirectional": True, "steps": 6, "inputs": 30}
        options["lengths"] = [6 - row % 6 for row in range(batch)]
        assert_agree(["fused"], **options)
        torch.testing.assert_close(everything("fused", **options), everything("fused", **options), rtol=0, atol=0)


@pytest.mark.parametrize("case", [case for case in selfcheck.CASES if case.in_pytorch], ids=str)
def test_unrolled_equals_pytorch(case):
    results = [selfcheck.layer_results(case, backend, torch.float64, CPU) for backend in ("unrolled", "stock")]
    assert selfcheck.error(*results) < 1e-12


@pytest.mark.parametrize("backend", BACKENDS)
def test_bidirectional_lengths_equal_packing_and_two_one_way_layers(backend):
    torch.manual_seed(0)
    stock, ours = nn.LSTM(4, 9, bidirectional=True), rnn.LSTM(4, 9, bidirectional=True, backend=backend)
    ours.load_state_dict(stock.state_dict())
    x, lengths = torch.randn(7, 4, 4), [3, 6, 1, 5]
    output, state = ours(x, lengths=lengths)
    packed, expected_state = stock(pack_padded_sequence(x, lengths, enforce_sorted=False))
    torch.testing.assert_close((output, state), (pad_packed_sequence(packed, total_length=7)[0], expected_state))

    forward, backward = nn.LSTM(4, 9), nn.LSTM(4, 9)
    for layer, suffix in ((forward, ""), (backward, "_reverse")):
        layer.load_state_dict({name: stock.state_dict()[name + suffix] for name in layer.state_dict()})
    for row, length in enumerate(lengths):
        alone = x[:length, row]
        torch.testing.assert_close(
            output[:length, row], torch.cat([forward(alone)[0], backward(alone.flip(0))[0].flip(0)], 1)
        )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_padded_batch_equals_its_sequences_alone_even_with_nan_in_the_padding(backend, dtype):
    layer, lengths = rnn.GRU(3, 5, 2, bidirectional=True, backend=backend).double(), [2, 4, 1]
    rows = [torch.randn(length, 3, dtype=torch.float64) for length in lengths]
    x = nn.utils.rnn.pad_sequence(rows, padding_value=torch.nan).requires_grad_()
    output, h = layer(x, lengths=torch.tensor(lengths, dtype=dtype))
    alone = [layer(row) for row in rows]
    torch.testing.assert_close(output, nn.utils.rnn.pad_sequence([out for out, _ in alone]))
    torch.testing.assert_close(h, torch.stack([state for _, state in alone], 1))
    d_x, *gradients = torch.autograd.grad(output.sum(), [x, *layer.parameters()])
    torch.testing.assert_close(gradients, torch.autograd.grad(sum(out.sum() for out, _ in alone), layer.parameters()))
    assert (d_x[x.isnan()] == 0).all()


@pytest.mark.parametrize("backend", ["fused", "unrolled"])
def test_zoneout_keeps_masked_values_and_outputs_h_after_it(backend):
    layer, plain = rnn.LSTM(3, 5, backend=backend), nn.LSTMCell(3, 5)
    plain.load_state_dict({name[:-3]: weight for name, weight in layer.state_dict().items()})
    x, (h, c), (mask_h, mask_c) = torch.randn(4, 2, 3), torch.randn(2, 2, 5), torch.rand(2, 1, 4, 2, 5) < 0.5
    output, final = layer(x, (h[None], c[None]), mask_h=mask_h, mask_c=mask_c)
    for t in range(4):
        new_h, new_c = plain(x[t], (h, c))
        h, c = torch.where(mask_h[0, t], h, new_h), torch.where(mask_c[0, t], c, new_c)
        torch.testing.assert_close(output[t], h)
    torch.testing.assert_close(final, (h[None], c[None]))
    assert torch.equal(output[-1], final[0][0])


@pytest.mark.parametrize("cell", [rnn.LSTM, rnn.GRU])
def test_inference_gives_the_bits_of_training(cell):
    layer, x = cell(3, 37, 2, bidirectional=True), torch.randn(4, 2, 3)
    expected = layer(x, lengths=[2, 4])
    with torch.no_grad():
        torch.testing.assert_close(layer(x, lengths=[2, 4]), expected, rtol=0, atol=0)


def test_in_evaluation_the_rate_stands_in_for_the_mask():
    layer, x = rnn.LSTM(3, 5, zoneout_h=0.25, zoneout_c=0.5).eval(), torch.randn(4, 2, 3)
    masks = {"mask_h": torch.full((1, 4, 2, 5), 0.25), "mask_c": torch.full((1, 4, 2, 5), 0.5)}
    torch.testing.assert_close(layer(x), layer(x, **masks))


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropped_weights_get_no_gradient(backend):
    layer = rnn.LSTM(3, 20, weight_drop=0.5, backend=backend)
    layer(torch.randn(4, 2, 3))[0].sum().backward()
    assert 0.4 < (layer.weight_hh_l0.grad == 0).float().mean() < 0.6
    assert (layer.weight_ih_l0.grad != 0).all()


def test_bfloat16_products_keep_float32_state_and_are_as_accurate_as_autocast():
    case = selfcheck.Case("lstm", 9, 7, 33, 65, lengths=True)
    expected = selfcheck.layer_results(case, "unrolled", torch.float64, CPU)
    with torch.autocast("cpu"):
        fused, unrolled = (selfcheck.layer_results(case, b, torch.float32, CPU) for b in ("fused", "unrolled"))
    assert {value.dtype for value in fused} == {torch.float32}
    assert selfcheck.error(fused, expected) < selfcheck.error(unrolled, expected)


def test_bfloat16_runs_with_threads_that_own_no_units(monkeypatch):
    monkeypatch.setattr("lm.kernels.library.thread_count", lambda: 5)
    layer, x = rnn.LSTM(3000, 8, backend="fused"), torch.randn(20, 1, 3000) / 50
    with torch.autocast("cpu"):
        found = layer(x)[0]
    found.sum().backward()
    torch.testing.assert_close(found, layer(x)[0], atol=0.02, rtol=0)


def test_bfloat16_runs_on_a_cpu_whose_onednn_lacks_it():
    code = """
import torch, lm.rnn, lm.bench.timing
ours, stock, x = lm.rnn.LSTM(4, 5, backend="cudnn"), torch.nn.LSTM(4, 5), torch.randn(3, 2, 4)
stock.load_state_dict(ours.state_dict())
with torch.autocast("cpu"):
    torch.testing.assert_close(ours(x)[0].float(), stock(x.bfloat16())[0].float(), atol=0.02, rtol=0)
with lm.bench.timing.autocast(x.device, "bf16-mixed"):
    stock(x)
"""
    finish(start("-c", code, env={"ONEDNN_MAX_CPU_ISA": "AVX2"}))

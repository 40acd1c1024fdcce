"""Scores many short lines as a tree, so that a beginning that several share is read once.

A node is a distinct beginning, and an edge is a node with a word that follows it. The tree is walked a depth at a time.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lm.inference.fused_decoder import FusedDecoder
from lm.inference.score import Context, score_ids
from lm.model import LanguageModel
from lm.model.heads.softmax import Softmax

_FEWEST_LINES = 256  # fewer lines would not repay the cost of packing the weights
_LONGEST_LINE = 200  # the end of a longer line would be stepped through in a batch of one
_BATCHES_A_TREE = 16


def suits(model: LanguageModel, lines: int) -> bool:
    """Returns whether this many lines should be scored as a tree with this model.

    The tree bypasses the model's modules, and would skip any hook or dropout, so a model that has a hook or is in
    training mode does not suit.
    """
    if lines < _FEWEST_LINES or not FusedDecoder.suits(model):
        return False
    return not any(part.training or part._forward_hooks or part._forward_pre_hooks for part in model.modules())


def score_as_trees(
    model: LanguageModel, lines: Sequence[list[int]], batch_size: int, context: Context
) -> list[np.ndarray]:
    """Returns the same scores as `score_ids`, but reads the short lines as trees of shared beginnings."""
    decoder = FusedDecoder(model)
    long = [index for index, line in enumerate(lines) if len(line) > _LONGEST_LINE]
    scores = dict(zip(long, score_ids(model, [lines[index] for index in long], batch_size, context), strict=True))
    short = sorted((index for index in range(len(lines)) if index not in scores), key=lines.__getitem__)
    for first in range(0, len(short), batch_size * _BATCHES_A_TREE):
        tree = short[first : first + batch_size * _BATCHES_A_TREE]
        scores.update(zip(tree, _score_tree(model, decoder, [lines[index] for index in tree], context), strict=True))
    return [scores[index] for index in range(len(lines))]


@torch.no_grad()
def _score_tree(
    model: LanguageModel, decoder: FusedDecoder, lines: list[list[int]], context: Context
) -> list[np.ndarray]:
    lengths = np.array([len(line) for line in lines])
    starts = np.cumsum(lengths) - lengths
    ids = np.array([word for line in lines for word in line])
    distinct = np.union1d(ids, [context.word])
    input_terms = decoder.input_terms(torch.from_numpy(distinct))
    scores = np.empty((2, len(ids)))

    live = np.arange(len(lines))
    node_of_line = np.zeros(len(lines), np.int64)
    words = np.array([context.word])  # the last word of each node
    state = torch.cat(context.state or model.initial_state(1), dim=1)
    for depth in range(lengths.max()):
        term_rows = torch.from_numpy(np.searchsorted(distinct, words))
        head_input, state = decoder.advance(torch.from_numpy(words), state, input_terms, term_rows)
        places = starts[live] + depth
        edges, edge_of_line = np.unique(node_of_line * model.vocab_size + ids[places], return_inverse=True)
        nodes, targets = np.divmod(edges, model.vocab_size)
        scores[:, places] = _score_edges(decoder.head, head_input, nodes, targets)[:, edge_of_line]

        goes_on = lengths[live] > depth + 1
        live = live[goes_on]
        next_nodes, node_of_line = np.unique(edge_of_line[goes_on], return_inverse=True)
        words = targets[next_nodes]
        state = state.index_select(0, torch.from_numpy(nodes[next_nodes]))
    return np.split(scores, starts[1:], axis=1)


def _score_edges(head: Softmax, head_input: Tensor, nodes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the surprisal and the entropy of each edge: [2, edges].

    The head scores only each node's first edge. The surprisal of another edge follows from the difference of logits.
    """
    is_first = np.diff(nodes, prepend=-1) > 0
    first_targets = targets[is_first]
    scores = head.losses_and_entropies(head_input, torch.from_numpy(first_targets)).T.double().numpy()[:, nodes]

    later = ~is_first
    x = head_input[nodes[later]].double()
    own = _logits(head, x, targets[later])
    of_first = _logits(head, x, first_targets[nodes[later]])
    scores[0, later] = np.maximum(scores[0, later] + of_first - own, 0)
    return scores


def _logits(head: Softmax, x: Tensor, words: np.ndarray) -> np.ndarray:
    return ((x * head.weight[words]).sum(1) + head.bias[words]).numpy()

"""The sparse route. It works on the active (sample, neuron) pairs alone, if they are few."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels import internals, native, stored_step
from pathnet.kernels.contract import (
    Gradients,
    Packed,
    Request,
    Route,
    SavedLayout,
    UpdateRule,
    Weights,
)
from pathnet.kernels.cpu.route import Library
from pathnet.kernels.native import address
from pathnet.kernels.products import LibraryProducts

MOST_ACTIVE = {"products": 0.15, "dense": 0.08}
"""The fraction of active pairs up to which working on them beats that route."""

HEAD = 16
"""The words before what is saved. The first is 1 for pairs, and 0 for the dense route's layout."""


class Tiling(NamedTuple):
    """The cache blocks of the first matmul, and the route to fall back on."""

    blocks: native.CacheBlocks
    behind: str  # the route of a call that has many active pairs: "dense" or "products"


def active_fraction(x: Tensor, weights: Weights) -> float:
    """Estimate the fraction of active pairs, from about 16 samples and 256 neurons."""
    hidden_weight, hidden_bias, _, _ = weights
    rows, neurons = (
        slice(None, None, size // most | 1)
        for size, most in ((len(x), 16), (len(hidden_weight), 256))
    )
    with torch.no_grad(), internals.no_autocast():
        z = F.linear(
            x[rows], hidden_weight[neurons], None if hidden_bias is None else hidden_bias[neurons]
        )
        return int((z > 0).count_nonzero()) / z.numel()


def capacity_for(x: Tensor, weights: Weights, most: float) -> int | None:
    """Return how many pairs to make room for, or None if the active fraction is above `most`."""
    fraction, pairs = active_fraction(x, weights), len(x) * len(weights.hidden_weight)
    if fraction > most:
        return None
    return int(min(3 * fraction + 0.02, 2 * most, 1) * pairs) + 1  # the estimate may be far off


def words_for(m: int, capacity: int) -> int:
    """Return the int32 words that hold the starts of m lists and `capacity` pairs."""
    return 2 * (m + 1 + capacity)


class Pairs(NamedTuple):
    """The kernels of csrc/cpu/sparse, on float32. `saved` has `words_for` int32 words."""

    library: Library
    spec: native.RouteSpec
    dropout: float

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor, activity: Tensor | None
    ) -> Tensor | None:
        """Return the output, or None if the pairs do not fit or if something is not finite."""
        y = x.new_empty(len(x), len(weights.output_weight))
        seed = int(torch.randint(2**62, (), device="cpu")) if self.dropout else 0
        rest = address(y), address(activity)
        return y if self._call("pathnet_sparse_forward", x, weights, seed, saved, *rest) else None

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_activity: Tensor | None,
        grad_x: Tensor | None,
        out: Gradients,
    ) -> bool:
        """Write all gradients but the output bias's. Return False if grad_y is not finite."""
        rest = *map(address, (grad_y, grad_activity, grad_x)), native.parameters(out)
        return self._call("pathnet_sparse_backward", x, weights, 0, saved, *rest)

    def _call(
        self, function: str, x: Tensor, weights: Weights, seed: int, saved: Tensor, *rest: object
    ) -> bool:
        capacity = len(saved) // 2 - len(weights.hidden_weight) - 1
        dropout = native.Dropout(self.dropout, seed)
        batch = native.parameters(weights), address(x), len(x), dropout, address(saved), capacity
        return self.library.call(function, self.spec, *batch, *rest) != native.NOT_SPARSE


def count_of(saved: Tensor, m: int) -> int:
    """Return the number of saved pairs."""
    return int(saved[2 * m : 2 * m + 2].view(torch.int64))


def as_matrix(saved: Tensor, n: int, m: int) -> Tensor:
    """Return the (n, m) activations, which are zero except at the saved pairs."""
    starts = saved[: 2 * m + 2].view(torch.int64)
    samples, values = saved[2 * m + 2 : words_for(m, count_of(saved, m))].view(-1, 2).T
    matrix = saved.new_zeros(n, m)
    matrix[samples, torch.repeat_interleave(starts.diff())] = values
    return matrix.view(torch.float32)


class PairsOrDense(NamedTuple):
    """The saved layout. The forward sizes it, unless a compiled graph needs a `fixed` size."""

    dense: SavedLayout
    fixed: bool

    @property
    def is_small(self) -> bool:
        return False

    def empty(self, x: Tensor, rows: int, m: int) -> Tensor:
        # Room for either. Pages that pairs do not reach are never touched.
        words = HEAD + (rows + 16) * m + 2 * m + 32 if self.fixed else 0
        return x.new_empty(words, dtype=torch.int32)


class SparseRoute(stored_step.StoringRoute):
    """The route. `used_pairs` tells a test what the last forward did, and no call reads it."""

    def __init__(
        self, library: Library, request: Request, tiling: Tiling, dense: Route | None
    ) -> None:
        super().__init__(library, request.order, request.output_scale)
        self.activity = request.activity
        self.pairs = Pairs(
            library, native.route_spec("sparse", request, tiling.blocks), request.dropout
        )
        self.products = LibraryProducts(
            library, self.order, request.dropout, self.activity, output_scale=request.output_scale
        )
        self.dense, self.most = dense or self.products, MOST_ACTIVE[tiling.behind]
        self.layout = PairsOrDense(self.dense.layout, request.n is None)
        self.used_pairs = False

    def activations(self, saved: Tensor, n: int, m: int) -> Tensor:
        if saved[0]:
            return as_matrix(saved[HEAD:], n, m)
        if isinstance(self.dense.layout, Packed):
            return self.dense.layout.activations(saved[HEAD:], n, m, torch.float32)
        return saved[HEAD : HEAD + n * m].view(torch.float32).view(n, m)

    def _room(self, saved: Tensor | None, x: Tensor, words: int, is_pairs: bool) -> Tensor:
        if saved is None:
            return x.new_empty(words, dtype=torch.int32)
        if not self.layout.fixed:
            saved.data = saved.new_empty(HEAD + words)
        saved[:HEAD] = is_pairs
        return saved[HEAD : HEAD + words]

    def _dense_like(self, x: Tensor, weights: Weights) -> Tensor:
        return self.dense.layout.empty(_META, len(x), len(weights.hidden_weight))

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        m, y = len(weights.hidden_weight), None
        activity = x.new_empty(m) if self.activity else None
        if (capacity := capacity_for(x, weights, self.most)) is not None:
            room = self._room(saved, x, words_for(m, capacity), True)
            y = self.pairs.forward(x, weights, room, activity)
        self.used_pairs = y is not None
        if y is not None:
            if saved is not None and not self.layout.fixed:
                saved.data = saved[: HEAD + words_for(m, count_of(room, m))].clone()
            return y, self.norm(weights) if self.order else activity
        if saved is not None:
            like = self._dense_like(x, weights)
            saved = self._room(saved, x, like.numel(), False).view(like.dtype).view(like.shape)
        return self.dense.forward(x, weights, saved)

    def backward(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_total: Tensor | None,
        grad_x: Tensor | None,
        rule: UpdateRule,
    ) -> None:
        if not saved[0]:
            like = self._dense_like(x, weights)
            own = saved[HEAD : HEAD + like.numel()].view(like.dtype).view(like.shape)
            self.dense.backward(x, weights, own, grad_y, grad_total, grad_x, rule)
        else:
            super().backward(x, weights, saved, grad_y, grad_total, grad_x, rule)

    def store_gradients(
        self,
        x: Tensor,
        weights: Weights,
        saved: Tensor,
        grad_y: Tensor,
        grad_activity: Tensor | None,
        grad_x: Tensor | None,
        out: Gradients,
    ) -> None:
        if not self.pairs.backward(x, weights, saved[HEAD:], grad_y, grad_activity, grad_x, out):
            hidden = self.activations(saved, len(x), len(weights.hidden_weight))
            self.products.store_gradients(x, weights, hidden, grad_y, grad_activity, grad_x, out)


_META = torch.empty(0, dtype=torch.float32, device="meta")

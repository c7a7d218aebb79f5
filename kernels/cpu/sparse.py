"""The sparse route: on the active pairs alone where they are few, and a dense route where not."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels import internals, native, stored_step
from pathnet.kernels.contract import (
    Gradients,
    NeuronKernels,
    Packed,
    Request,
    Route,
    SavedLayout,
    Step,
    UpdateRule,
    Weights,
    empty_gradients,
)
from pathnet.kernels.native import address
from pathnet.kernels.products import LibraryProducts

MOST_ACTIVE = {"products": 0.15, "dense": 0.08}
"""The fraction of active pairs up to which working on them beats that route."""

HEAD = 16
"""The words before what is saved. The first is 1 for pairs, and 0 for the dense route's layout."""


class Library(NeuronKernels, Protocol):
    def call(self, function: str, *arguments: object) -> int: ...


class Tiling(NamedTuple):
    tiles: native.Tiles
    behind: str  # the route of a call that has many active pairs: "dense" or "products"


def active_fraction(x: Tensor, weights: Weights) -> float:
    """Estimated from 16 evenly spaced samples and about 256 neurons."""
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
    """Room for this batch's pairs, or None if they are too many. An estimate may be far off."""
    fraction, pairs = active_fraction(x, weights), len(x) * len(weights.hidden_weight)
    return None if fraction > most else int(min(3 * fraction + 0.02, 2 * most, 1) * pairs) + 1


def words_for(m: int, capacity: int) -> int:
    return 2 * (m + 1 + capacity)


class Pairs(NamedTuple):
    """The kernels of csrc/cpu/sparse, on float32. `saved` has `words_for` int32 words."""

    library: Library
    spec: native.RouteSpec
    dropout: float

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor, activity: Tensor | None
    ) -> Tensor | None:
        """None if the pairs do not fit, or if something is not finite."""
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
        """False if grad_y is not finite."""
        rest = *map(address, (grad_y, grad_activity, grad_x)), native.parameters(out)
        if out[3] is not None:
            torch.sum(grad_y, 0, out=out[3])
        return self._call("pathnet_sparse_backward", x, weights, 0, saved, *rest)

    def _call(
        self, function: str, x: Tensor, weights: Weights, seed: int, saved: Tensor, *rest: object
    ) -> bool:
        capacity = len(saved) // 2 - len(weights.hidden_weight) - 1
        dropout = native.Dropout(self.dropout, seed)
        batch = native.parameters(weights), address(x), len(x), dropout, address(saved), capacity
        return self.library.call(function, self.spec, *batch, *rest) != native.NOT_SPARSE


def count_of(saved: Tensor, m: int) -> int:
    return int(saved[2 * m : 2 * m + 2].view(torch.int64))


def as_matrix(saved: Tensor, n: int, m: int) -> Tensor:
    """The (n, m) activations, which are zero but at the saved pairs."""
    starts = saved[: 2 * m + 2].view(torch.int64)
    samples, values = saved[2 * m + 2 : words_for(m, count_of(saved, m))].view(-1, 2).T
    matrix = saved.new_zeros(n, m)
    matrix[samples, torch.repeat_interleave(starts.diff())] = values
    return matrix.view(torch.float32)


class Either(NamedTuple):
    """Pairs, or the dense route's layout. The forward sizes it, unless a compiled graph must."""

    dense: SavedLayout
    fixed: bool

    @property
    def is_small(self) -> bool:
        return False

    def empty(self, x: Tensor, rows: int, m: int) -> Tensor:
        # Room for either. Pages that pairs do not reach are never touched.
        words = HEAD + (rows + 16) * m + 2 * m + 32 if self.fixed else 0
        return x.new_empty(words, dtype=torch.int32)


class SparseRoute:
    """`used_pairs` records what its last forward did."""

    def __init__(
        self, library: Library, request: Request, tiling: Tiling, dense: Route | None
    ) -> None:
        self.order, self.activity = request.order, request.activity
        self.output_scale = request.output_scale
        self.pairs = Pairs(
            library, native.route_spec("sparse", request, tiling.tiles), request.dropout
        )
        self.products = LibraryProducts(
            library, self.order, request.dropout, self.activity, output_scale=request.output_scale
        )
        self.dense, self.most = dense or self.products, MOST_ACTIVE[tiling.behind]
        self.layout = Either(self.dense.layout, request.n is None)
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
            if not self.order:
                return y, activity
            return y, self.output_scale * self.pairs.library.path_norm(weights, self.order)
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
            return
        out = (
            empty_gradients(weights, rule.needs_grad) if isinstance(rule, Step) else rule.gradients
        )
        grad_activity = grad_total if self.activity else None
        if not self.pairs.backward(x, weights, saved[HEAD:], grad_y, grad_activity, grad_x, out):
            hidden = self.activations(saved, len(x), len(weights.hidden_weight))
            self.products.backward(x, weights, hidden, grad_y, grad_total, grad_x, rule)
            return
        if self.order and grad_total is not None:
            grad_norm = self.output_scale * grad_total
            self.pairs.library.path_norm_backward(weights, self.order, grad_norm, out, True)
        if isinstance(rule, Step):  # the sparse passes have found x and grad_y finite
            stored_step.take(weights, out, rule, only_if_finite=[])


_META = torch.empty(0, dtype=torch.float32, device="meta")

"""The sparse route: on the active pairs alone where they are few, and a dense route where not."""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pathnet.kernels import native, stored_step
from pathnet.kernels.contract import (
    Gradients,
    Request,
    Route,
    SavedLayout,
    Step,
    UpdateRule,
    Weights,
    empty_gradients,
)
from pathnet.kernels.native import address

if TYPE_CHECKING:
    from pathnet.kernels.cpu.backend import CpuKernels

MOST_ACTIVE = {"products": 0.15, "dense": 0.08}
"""The share of active pairs up to which working on them beats that route."""

HEAD = 16
"""The words before what is saved. The first is 1 for pairs, and 0 for the dense route's layout."""


def active_share(x: Tensor, weights: Weights) -> float:
    """Estimated from 16 evenly spaced samples and about 256 neurons."""
    hidden_weight, hidden_bias, _, _ = weights
    rows, neurons = (
        slice(None, None, size // most | 1)
        for size, most in ((len(x), 16), (len(hidden_weight), 256))
    )
    with torch.no_grad(), torch._C._DisableAutocast():
        z = F.linear(
            x[rows], hidden_weight[neurons], None if hidden_bias is None else hidden_bias[neurons]
        )
        return int((z > 0).count_nonzero()) / z.numel()


def capacity_for(x: Tensor, weights: Weights, most: float) -> int | None:
    """Room for this batch's pairs, or None if they are too many. An estimate may be far off."""
    share, pairs = active_share(x, weights), len(x) * len(weights.hidden_weight)
    return None if share > most else int(min(3 * share + 0.02, 2 * most, 1) * pairs) + 1


def words_for(m: int, capacity: int) -> int:
    return 2 * (m + 1 + capacity)


class Pairs(NamedTuple):
    """The kernels of csrc/cpu/sparse, on float32. `saved` has `words_for` int32 words."""

    library: "CpuKernels"
    tiles: native.Tiles
    dropout: native.Dropout

    def forward(
        self, x: Tensor, weights: Weights, saved: Tensor, activity: Tensor | None = None
    ) -> Tensor | None:
        """None if the pairs do not fit, or if something is not finite."""
        y = x.new_empty(len(x), len(weights.output_weight))
        rest = address(y), address(activity)
        return (
            y
            if self._call("pathnet_sparse_forward", x, weights, saved, self.tiles, *rest)
            else None
        )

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
        rest = *map(address, (grad_y, grad_activity, grad_x)), native.gradients(out)
        if out[3] is not None:
            torch.sum(grad_y, 0, out=out[3])
        return self._call("pathnet_sparse_backward", x, weights, saved, *rest)

    def _call(
        self, function: str, x: Tensor, weights: Weights, saved: Tensor, *rest: object
    ) -> bool:
        capacity = len(saved) // 2 - len(weights.hidden_weight) - 1
        batch = native.layer(weights, 0), address(x), len(x), self.dropout, address(saved), capacity
        return self.library.call(function, *batch, *rest) != native.NOT_SPARSE


def count_of(saved: Tensor, m: int) -> int:
    return int(saved[2 * m : 2 * m + 2].view(torch.int64))


def as_mask(saved: Tensor, n: int, m: int) -> Tensor:
    """(n, m), true at the saved pairs."""
    starts, entries = (
        saved[: 2 * m + 2].view(torch.int64),
        saved[2 * m + 2 : words_for(m, count_of(saved, m))],
    )
    mask = saved.new_zeros(n, m, dtype=torch.bool)
    mask[entries[::2], torch.repeat_interleave(starts.diff())] = True
    return mask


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
        self,
        library: "CpuKernels",
        request: Request,
        tiles: native.Tiles,
        dense: Route,
        most: float,
    ) -> None:
        self.pairs, self.dense, self.most = Pairs(library, tiles, native.Dropout()), dense, most
        self.layout, self.order = Either(dense.layout, request.n is None), request.order
        self.used_pairs = False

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
        if (capacity := capacity_for(x, weights, self.most)) is not None:
            room = self._room(saved, x, words_for(m, capacity), True)
            y = self.pairs.forward(x, weights, room)
        self.used_pairs = y is not None
        if y is not None:
            if saved is not None and not self.layout.fixed:
                saved.data = saved[: HEAD + words_for(m, count_of(room, m))].clone()
            return y, self.pairs.library.path_norm(weights, self.order) if self.order else None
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
        grad_norm: Tensor | None,
        grad_x: Tensor | None,
        rule: UpdateRule,
    ) -> None:
        if not saved[0]:
            like = self._dense_like(x, weights)
            own = saved[HEAD : HEAD + like.numel()].view(like.dtype).view(like.shape)
            self.dense.backward(x, weights, own, grad_y, grad_norm, grad_x, rule)
            return
        out = empty_gradients(weights, rule.wanted) if isinstance(rule, Step) else rule.gradients
        if not self.pairs.backward(x, weights, saved[HEAD:], grad_y, None, grad_x, out):
            again = self.dense.layout.empty(x, len(x), len(weights.hidden_weight))
            self.dense.forward(x, weights, again)
            self.dense.backward(x, weights, again, grad_y, grad_norm, grad_x, rule)
            return
        if grad_norm is not None:
            self.pairs.library.path_norm_backward(weights, self.order, grad_norm, out, True)
        if isinstance(rule, Step):  # the sparse passes have found x and grad_y finite
            stored_step.take(weights, out, rule, only_if_finite=[])


_META = torch.empty(0, dtype=torch.float32, device="meta")

"""Finding a classifier whose code gives a small bound. The search itself costs no bits."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathnet.dispatch import checks, seeds
from pathnet.kernels import internals
from pathnet.layer import TwoLayerReLU
from pathnet.theory import binomial, bounds, exact, targets
from pathnet.theory.codes import network, training
from pathnet.theory.codes.certify import certify_code
from pathnet.theory.codes.network import Dictionary, Network
from pathnet.theory.codes.training import Recipe
from pathnet.theory.statement import Certificate
from pathnet.training.data.batches import generator_for

MOST_COLUMNS = 1024
SHORT_RUN = 1000


@dataclass(frozen=True)
class ShortCode:
    """The result of `fit_short_code`.

    Attributes:
        layer: The layer that the code decodes to.
        code: The code. Write these bytes to a file to keep the network.
        certificate: The bound on the layer's error rate, from the training data.
        interrupted: Whether Ctrl-C ended the search early.

    >>> x = torch.rand(300, 4)
    >>> fit_short_code(x, x[:, 0] > 0.5, steps=20, seed=0).code[:4]
    b'PNSC'
    """

    layer: TwoLayerReLU
    code: bytes
    certificate: Certificate
    interrupted: bool = False


class _Features(NamedTuple):
    """The data as training sees them. Whatever this takes from the data is paid for in the code."""

    dictionary: Dictionary
    kept: Tensor
    exponents: Tensor
    mean: Tensor
    unit: int  # the columns are (Dx 2^exponents − mean) / 2^unit
    spread: float
    columns: Tensor


def _features(x: Tensor, dictionary: Dictionary, rescales: bool) -> _Features:
    columns = dictionary.columns_of(x)
    spread = torch.cat([part.double().std(0, correction=0) for part in columns.split(64, 1)])
    exponents = torch.zeros_like(spread)
    if rescales:
        exponents = (spread.max() / spread).log2().round().nan_to_num(0, 0)
        exponents[exponents > network.MOST_EXPONENT] = 0
    spread = spread * 2**exponents
    kept = spread.topk(min(len(spread), MOST_COLUMNS)).indices
    kept = kept[spread[kept] >= spread.max() / 4].sort().values
    typical = float(spread[kept].square().mean().sqrt()) or 1.0
    unit = round(math.log2(typical / 0.3))
    scales, columns = 2 ** (exponents[kept] - unit), columns.index_select(1, kept)
    centre = columns.mean(0)
    columns.sub_(centre).mul_(scales.float())
    return _Features(
        dictionary, kept, exponents.long(), centre * scales, unit, typical / 2.0**unit, columns
    )


def _networks(
    features: _Features, classes: Tensor, weights: Sequence[Tensor]
) -> Iterator[tuple[int, Network]]:
    """Yield (errors, network) for the trained weights, with the biases on several grids."""
    hidden, hidden_bias, outputs, output_bias = weights
    live = hidden.any(1) & outputs.any(0)
    if not live.any():
        live[0] = True
    output_bias = output_bias + outputs[:, ~live] @ hidden_bias[~live].relu()
    hidden, outputs = hidden[live], outputs[:, live]
    offsets = torch.cat([hidden.double() @ features.mean, torch.zeros_like(output_bias)])
    biases, sums = (
        torch.cat([hidden_bias[live], output_bias]) - offsets,
        hidden @ features.columns.T,
    )
    full = hidden.new_zeros(len(hidden), len(features.exponents)).index_copy_(
        1, features.kept, hidden
    )
    exponents = features.exponents.cpu().where(full.any(0).cpu(), 0)
    for fineness in range(7):
        on_grid = (biases * 2**fineness).round()
        errors = _polish_(on_grid, 2.0**-fineness, offsets, sums, outputs, classes)
        parts = full.long().cpu(), exponents, outputs.long().cpu(), on_grid.long().cpu()
        yield errors, Network(features.dictionary, *parts, features.unit - fineness)


def _polish_(
    on_grid: Tensor, step: float, offsets: Tensor, sums: Tensor, outputs: Tensor, classes: Tensor
) -> int:
    """Move each bias along its grid where that removes errors, and return how many are left."""
    m, biases = len(sums), (on_grid * step + offsets).float()
    scores = outputs @ (sums + biases[:m, None]).relu_() + biases[m:, None]
    errors = targets.count_errors(scores.T, classes)
    for index, move in itertools.product(range(len(on_grid)), (1, -1)):
        moved = scores.clone()
        if index < m:
            before = sums[index] + biases[index]
            moved.addr_(outputs[:, index], (before + move * step).relu_() - before.relu_())
        else:
            moved[index - m] += move * step
        if (fewer := targets.count_errors(moved.T, classes)) < errors:
            errors, scores = fewer, moved
            on_grid[index] += move
            biases[index] += move * step
    return errors


class _Search:
    """Picks a map and then a recipe in short runs, and keeps the best code that it has seen."""

    def __init__(
        self,
        classes: Tensor,
        outputs: int,
        delta: float,
        seed: int,
        on_steps: Callable[[int], object],
    ) -> None:
        self.classes, self.outputs, self.delta = classes, outputs, delta
        self.seed, self.on_steps, self.best = seed, on_steps, (math.inf, b"")

    def attempt(self, features: _Features, recipe: Recipe, steps: int) -> float:
        coarser = (
            max(1, len(features.kept) / 100) ** 0.25
        )  # more columns to a neuron, fewer bits each
        recipe = recipe._replace(logit_scale=recipe.logit_scale * coarser / features.spread)
        generator = generator_for(self.seed, steps)
        weights = training.train(
            features.columns, self.classes, self.outputs, recipe, steps, generator, self.on_steps
        )
        least = math.inf
        for errors, candidate in _networks(features, self.classes, weights):
            with suppress(ValueError):  # past the format's limits
                out = network.write(candidate)
                bound = binomial.error_bound(errors, len(self.classes), self.delta, len(out.bits))
                self.best, least = min(self.best, (bound, out.to_bytes())), min(least, bound)
        return least

    def run(
        self, candidates: Iterator[_Features], recipes: list[Recipe], short: int, steps: int
    ) -> None:
        tried = ((self.attempt(features, recipes[0], short), features) for features in candidates)
        least, features = min(tried, key=lambda found: found[0])
        scores = [least, *(self.attempt(features, recipe, short) for recipe in recipes[1:])]
        self.attempt(features, recipes[scores.index(min(scores))], steps)
        if not self.best[1]:
            raise ValueError(
                "no network that was found for these data fits a short code's limits; "
                "use fewer columns or classes, or use certify_held_out"
            )


def _recipes(outputs: int) -> list[Recipe]:
    """Return the recipes to try. The first suits much data, and the others less."""
    scale = 0.8 if outputs == 1 else 0.45
    widest = min(network.MOST_NEURONS, max(24, 4 * outputs))
    widths = widest, min(widest, max(8, 2 * outputs)), max(2, outputs)
    settings = itertools.product(widths, (scale, 1.5 * scale, 3 * scale), (0.9, 0.3))
    return [Recipe(*each) for each in settings]


def _maps(d: int, image_shape: Sequence[int] | None) -> list[tuple[Dictionary, bool]]:
    """Return the dictionaries to try, each with whether to bring its columns to one scale."""
    identity = Dictionary(0, (1, 1, d))
    if image_shape is None:
        return [(identity, False), (identity, True)]
    if not isinstance(image_shape, Iterable):
        raise TypeError(f"image_shape is {image_shape!r}; pass a tuple, such as (28, 28)")
    for side in image_shape:
        checks.check_count("a side of image_shape", side)
    if len(image_shape) not in (2, 3) or math.prod(image_shape) != d:
        raise ValueError(
            f"image_shape is {tuple(image_shape)}; expected (height, width) or "
            f"(channels, height, width), of {d} entries in all"
        )
    channels, height, breadth = map(int, (1, *image_shape)[-3:])
    if max(height, breadth) > network.MOST_SIDE:
        raise ValueError(
            f"image_shape is {tuple(image_shape)}, and a side may be at most {network.MOST_SIDE}; "
            "shrink the images, or leave out image_shape"
        )
    blobs = [Dictionary(blob, (channels, height, breadth)) for blob in range(1, len(network.BLOBS))]
    dictionaries = [identity, *blobs] if d <= 256 else blobs
    return [(each, False) for each in dictionaries]


def fit_short_code(
    x: Any,
    y: Any,
    *,
    input_bound: float = 1.0,
    image_shape: Sequence[int] | None = None,
    delta: float = 0.05,
    seed: int | None = None,
    steps: int | None = None,
    progress: bool = True,
) -> ShortCode:
    """Train a sparse classifier with integer weights, for the smallest bound from `certify_code`.

    Ctrl-C ends the search, and returns the best code so far with `interrupted=True`.

    Args:
        x: The inputs, (n, in_features). Do not scale them by anything taken from the data.
        y: The labels, (n,): 0/1 or ±1 for two classes, and class indices for more.
        input_bound: An entry of x beyond ±input_bound is refused. It may be `math.inf`.
        image_shape: (height, width) or (channels, height, width), if the rows are images.
        delta: The probability, over the draw of the data, that the bound fails.
        seed: Makes the run repeatable. The default draws one from PyTorch's global generator.
        steps: The steps of the last and longest run. The default is n, kept within 3,000 to 60,000.
        progress: Whether to show a progress bar.

    Returns:
        A `ShortCode`, with the code, its layer and its certificate.

    Raises:
        ValueError: If the data or a setting are out of range, misshapen or not finite, or if the
            problem is past the format's limits.
        TypeError: If the data are not numbers, or a setting has the wrong type.

    >>> x = torch.rand(2000, 4)
    >>> fit_short_code(x, x[:, 0] > 0.5, steps=40, seed=0).certificate.beats_a_guess
    True
    """
    from tqdm.auto import tqdm

    bounds.check_delta(delta)
    d, labels = exact.in_features(x), targets.as_targets(y, x)
    network.check_inputs(d)
    like = torch.empty(0, dtype=torch.float32, device=x.device if isinstance(x, Tensor) else "cpu")
    for rows, chunk in exact.chunks(x, d, 0, exact.FLOAT64):
        exact.check_bounded(chunk, input_bound, rows.start)
    inputs, outputs = checks.as_finite_tensor("x", x, like), int(labels.max()) + 1
    if outputs > network.MOST_OUTPUTS:
        most = network.MOST_OUTPUTS
        raise ValueError(
            f"y has the label {outputs - 1}, and a code takes at most {most} classes; number the "
            "classes from 0, or use certify_held_out"
        )
    outputs = 1 if outputs <= 2 else outputs
    classes = targets.as_classes(labels, outputs).to(like.device)
    steps = min(60_000, max(3000, len(labels))) if steps is None else steps
    checks.check_count("steps", steps)
    seed = seeds.checked(seed)

    maps, recipes = _maps(d, image_shape), _recipes(outputs)
    short = max(min(steps, SHORT_RUN), steps // 24)
    if steps > 10 * short:  # a run so much shorter would flatter small networks
        recipes = recipes[:1]
    total = short * (len(maps) + len(recipes) - 1) + steps
    bar, interrupted = tqdm(total=total, unit="step", disable=not progress), False
    with bar, internals.no_autocast(), torch.inference_mode(False):
        search = _Search(classes, outputs, delta, seed, bar.update)
        try:
            search.run((_features(inputs, *each) for each in maps), recipes, short, steps)
        except KeyboardInterrupt:
            if not search.best[1]:
                raise
            interrupted = True
            warnings.warn("interrupted; this is the best code so far", stacklevel=2)
    code = search.best[1]
    certificate = certify_code(code, x, y, input_bound=input_bound, delta=delta)
    return ShortCode(network.decode(code, d), code, certificate, interrupted)

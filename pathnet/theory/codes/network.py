"""A network of integers, and its code. docs/certificates.md has the format."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pathnet.dispatch import checks
from pathnet.layer import TwoLayerReLU
from pathnet.theory.codes.bits import MOST_POSITIONS, Reader, Writer, require

VERSION = 1
MOST_INPUTS, MOST_SIDE, MOST_NEURONS, MOST_OUTPUTS = 2**16, 1024, 256, 256
MOST_EXPONENT = 64
MOST_BIAS = 2**24  # float32 holds every integer up to here
GAP_ORDERS = 16
BLOBS = ((1, 1), (3, 2), (5, 2), (9, 4))
"""The length and the stride of a binomial filter. The first is the identity."""


class Dictionary(NamedTuple):
    """A fixed map from inputs to columns: one blob at each point of a grid, in each channel."""

    blob: int
    shape: tuple[int, int, int]  # channels, height, breadth

    def _filters(self) -> list[Tensor]:
        (length, stride), found = BLOBS[self.blob], []
        taps = [math.comb(length - 1, i) / 2 ** (length - 1) for i in range(length)]
        padded = torch.tensor([0, *taps, 0], dtype=torch.float64, device="cpu")
        for side in self.shape[1:]:
            pixels = torch.arange(side, device="cpu")
            centres = pixels[min(stride // 2, side - 1) :: stride, None]
            found.append(padded[(pixels - centres + length // 2 + 1).clamp(0, length + 1)])
        return found

    @property
    def size(self) -> int:
        """The number of columns."""
        if not self.blob:
            return math.prod(self.shape)
        return self.shape[0] * math.prod(len(each) for each in self._filters())

    def columns_of(self, x: Tensor) -> Tensor:
        """Map (n, in_features) inputs to their (n, size) columns."""
        if not self.blob:
            return x
        down, across = (each.to(x) for each in self._filters())
        return (down @ (x.reshape(-1, *self.shape) @ across.T)).flatten(1)

    def weights_of(self, coefficients: Tensor) -> Tensor:
        """Map (m, size) weights on the columns to (m, in_features) weights on the inputs."""
        if not self.blob:
            return coefficients
        down, across = self._filters()
        grid = coefficients.view(-1, self.shape[0], len(down), len(across))
        return (down.T @ grid @ across).flatten(1)


class Network(NamedTuple):
    """f(x) = outputs relu(hidden 2^exponents Dx + biases[:m] 2^shift) + biases[m:] 2^shift."""

    dictionary: Dictionary
    hidden: Tensor  # (m, columns)
    exponents: Tensor  # (columns,); all zero with blobs, and where a column is not used
    outputs: Tensor  # (k, m); ±1 for one output
    biases: Tensor  # (m + k,)
    shift: int

    def layer(self) -> TwoLayerReLU:
        """Return the layer. Each sum is exact in float64, so all machines get the same float32."""
        scaled = self.hidden.double() * 2.0 ** self.exponents.double()
        biases = (self.biases.double() * 2.0**self.shift).float()
        hidden_bias, output_bias = (part.clone() for part in biases.split(self.outputs.shape[::-1]))
        hidden = self.dictionary.weights_of(scaled).float()
        return TwoLayerReLU.from_weights(hidden, hidden_bias, self.outputs.float(), output_bias)


def write(network: Network) -> Writer:
    """Encode a network. The neurons are sorted by bias, which saves the bits of their order."""
    (blob, (channels, height, breadth)), hidden, exponents, outputs, biases, shift = network
    (k, m), out = outputs.shape, Writer(channels * height * breadth)
    by_bias = biases[:m].argsort(stable=True)
    hidden, outputs = hidden[by_bias], outputs[:, by_bias]
    biases = torch.cat([biases[by_bias], biases[m:]])
    out.natural(VERSION - 1)
    out.choice(blob, len(BLOBS))
    if blob:
        out.natural(channels - 1)
        out.natural(0 if height == breadth else height)
    out.natural(m - 1)
    out.natural(k - 1)
    if k == 1:
        out.signs(outputs[0].tolist())
    else:
        out.sparse(outputs.flatten().tolist())

    used = hidden.any(0).nonzero()[:, 0]
    out.choice(len(used), hidden.shape[1] + 1)
    out.subset(used.tolist(), hidden.shape[1])
    if not blob:
        out.naturals(exponents[used].tolist())
    out.sparse(hidden[:, used].flatten().tolist())

    require(biases.abs().max() <= MOST_BIAS and abs(shift) <= MOST_EXPONENT, "a bias is too large")
    gaps = biases[:m].diff().tolist()
    order = min(range(GAP_ORDERS), key=lambda o: sum(2 * (g + 2**o).bit_length() - o for g in gaps))
    out.signed([shift, int(biases[0]), *biases[m:].tolist()])
    out.choice(order, GAP_ORDERS)
    for gap in gaps:
        out.natural(gap, order)
    return out


def check_inputs(in_features: int) -> None:
    """Raise ValueError unless a code can have this many inputs."""
    checks.check_count("in_features", in_features)
    if in_features > MOST_INPUTS:
        raise ValueError(
            f"in_features is {in_features}, and a short code takes at most {MOST_INPUTS} inputs; "
            "use fewer columns"
        )


def read(code: bytes, in_features: int) -> tuple[Network, int]:
    """Return the network, and the number of bits that describe it."""
    check_inputs(in_features)
    source = Reader(code, in_features)
    if (version := source.natural(2**16) + 1) != VERSION:
        raise ValueError(
            f"the code has format {version}, and this pathnet reads format {VERSION}; "
            "install a later pathnet"
        )
    dictionary = _read_dictionary(source, in_features)
    m, k = source.natural(MOST_NEURONS - 1) + 1, source.natural(MOST_OUTPUTS - 1) + 1
    outputs = _integers(source.signs([1] * m) if k == 1 else source.sparse(k * m))

    size = dictionary.size
    used = source.subset(source.choice(size + 1), size)
    hidden, exponents = outputs.new_zeros(m, size), outputs.new_zeros(size)
    if not dictionary.blob:
        exponents[used] = _integers(source.naturals(len(used)))
        require(exponents.max() <= MOST_EXPONENT, "an exponent is out of range")
    require(m * len(used) <= MOST_POSITIONS, "it has too many positions")
    hidden[:, used] = _integers(source.sparse(m * len(used))).view(m, len(used))

    shift, least, *last = source.signed(2 + k, MOST_BIAS)
    order = source.choice(GAP_ORDERS)
    gaps = [source.natural(2 * MOST_BIAS, order) for _ in range(m - 1)]
    biases = _integers([*itertools.accumulate([least, *gaps]), *last])
    require(biases.max() <= MOST_BIAS and abs(shift) <= MOST_EXPONENT, "a bias is too large")
    network = Network(dictionary, hidden, exponents, outputs.view(k, m), biases, shift)
    return network, source.finish()


def _read_dictionary(source: Reader, d: int) -> Dictionary:
    if not (blob := source.choice(len(BLOBS))):
        return Dictionary(0, (1, 1, d))
    channels = source.natural(d - 1) + 1
    height = source.natural(d) or math.isqrt(d // channels)
    shape = channels, height, d // (channels * height)
    require(math.prod(shape) == d and max(shape[1:]) <= MOST_SIDE, f"it is not for {d} inputs")
    return Dictionary(blob, shape)


def _integers(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


def decode(code: bytes, in_features: int) -> TwoLayerReLU:
    """Turn a short code into the layer that it describes.

    Args:
        code: The bytes of a short code, from `fit_short_code`.
        in_features: The size of each input. It must be the size that the code was made for.

    Returns:
        A float32 layer on the CPU. With one output it predicts by `layer(x) > 0`, and with several
        by the largest.

    Raises:
        ValueError: If the code is damaged, of a later format, or for another number of inputs.
        TypeError: If `code` is not bytes.

    >>> x = torch.rand(300, 4)
    >>> decode(fit_short_code(x, x[:, 0] > 0.5, steps=20, seed=0).code, 4).out_features
    1
    """
    return read(code, in_features)[0].layer()

"""Where a layer's path norm lies: by neuron and by input, as numbers and as plots."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from pathnet.dispatch import checks
from pathnet.kernels import reference
from pathnet.layer import TwoLayerReLU
from pathnet.theory import exact

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def neuron_masses(layer: TwoLayerReLU) -> Tensor:
    """Return each neuron's mass, which is its part of the path norm.

    The mass of neuron j is ‖aⱼ‖ ‖(bⱼ, cⱼ)‖ᵖ in the layer's `norm`, for its input weights b, bias c,
    and output weights a times `output_scale`.

    Args:
        layer: the layer to read.

    Returns:
        (width,) masses in float64 on the CPU, which sum to `layer.path_norm()`.

    Raises:
        TypeError: if `layer` is not a `TwoLayerReLU`, or has its own `forward`.
        ValueError: if a weight is not finite.

    Example:
        >>> layer = TwoLayerReLU.from_weights(torch.tensor([[1.0], [-2.0]]), None, torch.ones(1, 2))
        >>> neuron_masses(layer).tolist()
        [1.0, 2.0]
    """
    weights = exact.weights_ignoring_hooks(layer, "neuron_masses")
    return reference.masses(weights, checks.order_of(layer.norm), layer.power).cpu()


def feature_masses(layer: TwoLayerReLU) -> Tensor:
    """Return each input's mass: the most that the outputs move, in total, for one unit of it.

    The mass of input i is Σⱼ ‖aⱼ‖₁ |bⱼᵢ|, where a includes `output_scale`. Two inputs' masses
    compare only if their units do. An estimator's `feature_importances_` allow for that.

    Args:
        layer: the layer to read, of power 1.

    Returns:
        (in_features,) masses in float64 on the CPU.

    Raises:
        TypeError: if `layer` is not a `TwoLayerReLU`, or has its own `forward`.
        ValueError: if the power is above 1, or a weight is not finite.

    Example:
        >>> layer = TwoLayerReLU.from_weights(torch.tensor([[1.0, -2.0]]), None, torch.ones(1, 1))
        >>> feature_masses(layer).tolist()
        [1.0, 2.0]
    """
    weights = exact.weights_ignoring_hooks(layer, "feature_masses")
    checks.check_power_one(
        layer.power,
        "feature_masses",
        "at a higher power the gradient has no bound; use neuron_masses",
    )
    return (weights.output_weight.abs().sum(0) @ weights.hidden_weight.abs()).cpu()


def plot_masses(
    layer: TwoLayerReLU, feature_names: Sequence[str] | None = None, *, most: int = 15
) -> "Figure":
    """Plot the neurons' masses by rank, and the heaviest inputs' masses. Needs matplotlib.

    Args:
        layer: the layer to read, of power 1. For an estimator's `layer_`, an input's mass is for
            one standard deviation of that feature.
        feature_names: one label for each input. The default is their indices.
        most: the largest number of inputs to show.

    Returns:
        A matplotlib figure with two panels.

    Raises:
        TypeError: if `layer` is not a `TwoLayerReLU`, or has its own `forward`.
        ValueError: if `feature_names` has the wrong length, `most` is not a positive integer, or
            the power is above 1.

    Example:
        >>> plot_masses(TwoLayerReLU(3, 50), ["age", "dose", "weight"]).savefig("masses.png")
    """
    from matplotlib import pyplot

    checks.check_count("most", most)
    neurons, features = neuron_masses(layer), feature_masses(layer)
    if (units := getattr(layer, "feature_units", None)) is not None:
        features = features * features.new_tensor(units)
    if not isinstance(feature_names, Iterable | None):
        raise TypeError(f"feature_names is {feature_names!r}; pass a list of names")
    names = range(len(features)) if feature_names is None else list(feature_names)
    if len(names) != len(features):
        raise ValueError(
            f"feature_names has {len(names)} entries for {len(features)} inputs; give one for each"
        )

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    left.plot(range(1, len(neurons) + 1), neurons.sort(descending=True).values.numpy(), ".-")
    left.set(xlabel="neuron, by rank", ylabel="mass", xscale="log")
    left.set_yscale("log" if neurons.any() else "linear")
    heaviest = features.topk(min(most, len(features)))
    right.barh(range(len(heaviest.values)), heaviest.values.numpy())
    labels = [str(names[j]) for j in heaviest.indices.tolist()]
    right.set_yticks(range(len(labels)), labels, parse_math=False)
    right.set(xlabel="mass" if units is None else "mass for one deviation", ylabel="input")
    right.invert_yaxis()
    return figure


def plot_neurons(layer: TwoLayerReLU, image_shape: Sequence[int], *, most: int = 40) -> "Figure":
    """Plot the input weights of the heaviest neurons as images. Needs matplotlib.

    Args:
        layer: the layer to read.
        image_shape: (height, width), drawn red for positive and blue for negative weights; or
            (3, height, width), drawn in colour about a mid grey.
        most: the largest number of neurons to show.

    Returns:
        A matplotlib figure. Each title gives a neuron's mass, and the output that it moves most.

    Raises:
        TypeError: if `layer` is not a `TwoLayerReLU`, or has its own `forward`.
        ValueError: if `image_shape` does not match the inputs, or `most` is not a positive integer.

    Example:
        >>> plot_neurons(TwoLayerReLU(784, 4), (28, 28)).savefig("neurons.png")
    """
    from matplotlib import pyplot

    checks.check_count("most", most)
    masses = neuron_masses(layer)
    shape = tuple(image_shape) if isinstance(image_shape, Iterable) else (image_shape,)
    is_image = len(shape) >= 2 and shape[:-2] in ((), (1,), (3,)) and min(shape) > 0
    if not is_image or math.prod(shape) != layer.in_features:
        raise ValueError(
            f"image_shape is {shape}; expected (height, width) or (3, height, width), "
            f"with {layer.in_features} entries in all"
        )
    hidden_weight, _, output_weight, _ = exact.weights_ignoring_hooks(layer, "plot_neurons")
    heaviest = masses.topk(min(most, layer.width)).indices.tolist()
    columns = min(10, len(heaviest))
    rows = math.ceil(len(heaviest) / columns)
    figure = pyplot.figure(figsize=(1.1 * columns, 1.25 * rows), layout="constrained")
    for place, neuron in enumerate(heaviest, 1):
        image = hidden_weight[neuron].cpu().view(-1, *shape[-2:]).movedim(0, -1)
        image = image / (float(image.abs().max()) or 1) / 2 + 0.5
        outputs, title = output_weight[:, neuron], f"{masses[neuron]:.3g}"
        strongest = int(outputs.abs().argmax())
        sign = "−" if outputs[strongest] < 0 else "+"
        axes = figure.add_subplot(rows, columns, place, xticks=[], yticks=[])
        axes.imshow(image.numpy(), cmap="RdBu_r", vmin=0, vmax=1)
        axes.set_title(f"{title} ({sign}{strongest if len(outputs) > 1 else ''})", size=8)
    return figure

"""Layers with many outputs, by their fraction of active pairs, and T5-small. Writes outputs.csv.

T5 needs transformers, and loads google-t5/t5-small by name. Its text is Python's documentation.
"""

import copy
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

import pathnet
from benchmarks import measure, peers
from pathnet.kernels import oracle

# n, d, m, k, the fraction of active pairs, and whether with the norm
CASES = [(4096, 768, 8192, 768, fraction, False) for fraction in (0.01, 0.05, 0.5)]
CASES += [(100, 784, 10_000, 100, 0.5, True)]
Call = Callable[[], Sequence[Tensor]]


def compared(
    case: str,
    contenders: dict[str, Call],
    exact: Sequence[Tensor],
    device: torch.device,
    budget: float,
) -> Iterator[measure.Row]:
    eager = contenders["eager"]()
    errors = {
        name: measure.verified_error(name, work(), eager, exact)
        for name, work in contenders.items()
    }
    del eager
    timings = measure.race(contenders, device, budget, least_rounds=3, warm_up=False)
    for name, timing in timings.items():
        ratio = timing.median_ms / timings["pathnet"].median_ms
        yield {
            "case": case,
            "contender": name,
            **timing._asdict(),
            "over_pathnet": ratio,
            "error": errors[name],
        }


def saved_megabytes(forward: Callable[[], object], given: Sequence[Tensor]) -> float:
    """What a forward keeps for its backward, other than the input and the weights."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    known = {tensor.untyped_storage().data_ptr() for tensor in given}
    return sum(size for address, size in sizes.items() if address not in known) / 1e6


def run_layer(
    n: int,
    d: int,
    m: int,
    k: int,
    fraction: float,
    with_norm: bool,
    device: torch.device,
    budget: float,
) -> Iterator[measure.Row]:
    torch.manual_seed(0)
    layer = pathnet.TwoLayerReLU(d, m, k, output_bias=True, device=device)
    nn.init.constant_(
        list(layer.parameters())[1], 2**0.5 * statistics.NormalDist().inv_cdf(fraction)
    )
    x, grad_y = torch.randn(n, d, device=device), torch.randn(n, k, device=device) + 0.1
    oracle.clear_of_kink_(x, layer.weights, x.dtype)
    model = layer.to_sequential()

    def plain(model: nn.Sequential) -> Callable[[Tensor], Sequence[Tensor]]:
        return lambda x: [model(x), peers.path_norm(model)] if with_norm else [model(x)]

    def both_passes(
        forward: Callable[[Tensor], Sequence[Tensor]], module: nn.Module
    ) -> Sequence[Tensor]:
        leaves: list[Tensor] = list(module.parameters())
        own_x, grad_outputs = x.to(leaves[0].dtype).detach(), [grad_y.to(leaves[0].dtype)]
        if with_norm:
            grad_outputs.append(grad_outputs[0][0, 0])
        else:
            leaves.append(own_x.requires_grad_())
        outputs = forward(own_x)
        return [*outputs, *torch.autograd.grad(outputs, leaves, grad_outputs)]

    def ours(x: Tensor) -> Sequence[Tensor]:
        return layer(x, True) if with_norm else [layer(x)]

    torch.compiler.reset()
    forwards = {
        "pathnet": ours,
        "eager": plain(model),
        "compile": torch.compile(plain(model), dynamic=False),
    }
    contenders: dict[str, Call] = {
        name: functools.partial(both_passes, f, model) for name, f in forwards.items()
    }
    wide, case = copy.deepcopy(model).double(), f"n={n}, d={d}, m={m}, k={k}, {fraction:.0%} active"
    for row in compared(case, contenders, both_passes(plain(wide), wide), device, budget):
        forward = functools.partial(
            forwards[row["contender"]], x.detach().requires_grad_(not with_norm)
        )
        yield row | {"saved_mb": saved_megabytes(forward, [x, *model.parameters()])}


def run_t5(device: torch.device) -> Iterator[measure.Row]:
    """In training mode. Dropout is off for the comparison with float64, and on for the timing."""
    import transformers

    name = "google-t5/t5-small"
    eager = transformers.T5ForConditionalGeneration.from_pretrained(name).to(device)
    text = " ".join(" ".join(topics.values()).split()[:4000])
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    inputs, labels = tokens[0, : 2 * 8 * 128].view(8, 2, 128).to(device).unbind(1)
    models, calls = {"pathnet": copy.deepcopy(eager), "eager": eager}, {}
    names = [name.removesuffix(".wi") for name in pathnet.fuse(models["pathnet"]).fused]

    def note(name: str, _: nn.Module, arguments: tuple[Tensor]) -> None:
        calls[name] = arguments[0].detach().flatten(0, 1)

    hooks = [
        eager.get_submodule(n).register_forward_pre_hook(functools.partial(note, n)) for n in names
    ]
    eager(input_ids=inputs, labels=labels.contiguous())
    for hook in hooks:
        hook.remove()
    for name, x in calls.items():
        block = eager.get_submodule(name)
        oracle.clear_of_kink_(
            x,
            pathnet.kernels.contract.Weights(block.wi.weight, None, block.wo.weight, None),
            x.dtype,
        )
    models["pathnet"].load_state_dict(eager.state_dict())

    def blocks(modules: Sequence[Any]) -> list[Tensor]:
        results = []
        for module, x in zip(modules, calls.values(), strict=True):
            x = x.to(module.wi.weight.dtype).detach().requires_grad_()
            results += [
                y := module(x),
                *torch.autograd.grad(y, [x, *module.parameters()], y.detach()),
            ]
        return results

    parts = {key: [model.get_submodule(name) for name in names] for key, model in models.items()}
    parts["compile"] = [torch.compile(block, dynamic=False) for block in parts["eager"]]
    exact, theirs = (
        blocks([copy.deepcopy(block).double() for block in parts["eager"]]),
        blocks(parts["eager"]),
    )
    errors = {key: measure.verified_error(key, blocks(parts[key]), theirs, exact) for key in models}
    optimizers = {
        key: torch.optim.AdamW(model.train().parameters(), 1e-6, fused=True)
        for key, model in models.items()
    }

    def step(key: str) -> None:
        optimizers[key].zero_grad()
        models[key](input_ids=inputs, labels=labels.contiguous()).loss.backward()
        optimizers[key].step()

    races: dict[str, dict[str, measure.Work]] = {
        "T5-small's feed-forward blocks": {
            key: functools.partial(blocks, own) for key, own in parts.items()
        },
        "T5-small's training step": {key: functools.partial(step, key) for key in models},
    }
    for case, contenders in races.items():
        timings = measure.race(contenders, device, 0, least_rounds=3)
        for key, timing in timings.items():
            ratio = timing.median_ms / timings["pathnet"].median_ms
            yield {
                "case": case,
                "contender": key,
                **timing._asdict(),
                "over_pathnet": ratio,
                "error": errors.get(key, ""),
            }


def main() -> None:
    options = measure.arguments(__doc__).parse_args()
    cases = [(256, 512, 2048, 200, 0.02, False)] if options.quick else CASES
    rows = measure.reported(row for case in cases for row in run_layer(*case, options.device, 2.0))
    rows += [] if options.quick else measure.reported(run_t5(options.device))
    measure.record(options.out / "outputs.csv", rows, options.device)


if __name__ == "__main__":
    main()

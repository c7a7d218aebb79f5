"""A fault in any one term of any Triton kernel fails the first-use check.

Each is planted in the source and interpreted. CI runs a sample of them.
"""
# ruff: noqa: E501

from collections import Counter

import pytest
import torch

pytest.importorskip("triton")

from pathnet.kernels.contract import Request, Weights
from pathnet.kernels.planning import first_use, plan
from pathnet.kernels.planning.overrides import Choice
from pathnet.kernels.triton.backend import BACKEND
from tests.conftest import INTERPRETING
from tests.kernels.planting import planted

pytestmark = [
    pytest.mark.skipif(not INTERPRETING, reason="runs in Triton's interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

F32, BF16 = torch.float32, torch.bfloat16
CALL = Request(torch.device("cpu"), F32, (F32,) * 4, 100, 784, 10_000, 1, 1, (True,) * 5)
DENSE, HALF = {"k": 10}, {"dtype": BF16, "weight_dtypes": (BF16,) * 4}
ADAM, SPLIT_SAMPLES = {"rule": "adam"}, {"n": 1000, "m": 128}
CENTRED = {**ADAM, "centred": True}

# For each kind of call: the module, the right text and the wrong one.
TERMS = [
    ({}, [
        ("hidden", "bias = tl.load(hidden_bias + neurons).to(tl.float32)", "pass"),
        ("hidden", "return ar.relu(z), sums", "return z, sums"),
        ("hidden", "sums += norms.term(ar.load(hidden_bias + neurons, neurons < m), ORDER)", "pass"),
        ("hidden", "incoming * outgoing", "incoming"),
        ("hidden", "+ neurons, incoming, neurons < m)", "+ neurons, outgoing, neurons < m)"),
        ("arithmetic", "return ~(z <= 0)", "return ~(z < 0)"),
        ("arithmetic", "tl.maximum(z, 0.0, propagate_nan=tl.PropagateNan.ALL)", "tl.where(z > 0, z, 0.0)"),
        ("arithmetic", "short = dot(left_high, low, short)\n        else", "pass\n        else"),
        ("arithmetic", "short = dot(left_low, high, short)", "pass"),
        ("arithmetic", "short = dot(left_high, low, short)\n            short", "short"),
        ("arithmetic", "short = dot(left_middle, middle, short)", "pass"),
        ("arithmetic", "short = dot(left_middle, high, short)", "pass"),
        ("arithmetic", "short = dot(left_high, middle, short)", "pass"),
        ("arithmetic", "total += dot(left_high, high, short)", "total = dot(left_high, high, short)"),
        ("arithmetic", "return 8 * band + within", "return within"),
        ("preactivations", "return sums + tl.sum(", "return tl.sum("),
        ("norms", "else tl.abs(weight)", "else weight"),
        ("norms", "        result = p * other\n", "        result = other\n"),
        ("norms", "        result = p * other\n", "        result = p * own\n"),
        ("norms", "tl.where(weight > 0, 1.0", "tl.where(weight >= 0, 1.0"),
        ("norms", "-1.0, 0.0))", "0.0, 0.0))"),
        ("operand", "(scaled != 0)", "(scaled < 0)"),
        ("operand", "columns, low, mask)", "columns, 0 * low, mask)"),
        ("operand", "columns, middle, mask)", "columns, 0 * middle, mask)"),
        ("operand", "(rows < row_count)[:, None] & (inputs < columns)[None, :]\n    return", "(rows < row_count - 8)[:, None] & (inputs < columns)[None, :]\n    return"),
        ("arithmetic", "totals += load(", "totals = load("),
        ("reduce", "total = scale * ", "total = "),
        ("reduce", "total += ar.load(bias + columns % k, columns < size)", "pass"),
        ("mask.forward", "a[:, None] * activations", "activations"),
        ("mask.forward", "ar.dot(ones, low, None)", "None"),
        ("mask.forward", "sums, tl.abs(a),", "sums, a,"),
        ("mask.input_backward", "output_scale * ar.load(grad_y + samples, samples < n)", "output_scale + 0 * samples"),
        ("mask.input_backward", "(output_scale * ar.load", "(ar.load"),
        ("mask.input_backward", "factors = tl.where(active, 1.0, 0.0)", "factors = tl.where(active, 1.0, 1.0)"),
        ("mask.input_backward", "tl.cdiv(m, DEPTH)", "m // DEPTH"),
        ("mask.weight_backward", "word * 32 + lanes < n)", "word * 32 + lanes < n - 1)"),
        ("mask.weight_backward", "totals += g", "pass"),
        ("mask.weight_backward", "dot += ar.load(hidden_bias + neurons, live) * h", "pass"),
        ("mask.weight_backward", "ar.load(output_weight + neurons, live) * h,", "h,"),
        ("epilogue", "gradient = factor[:, None] * total", "gradient = total"),
        ("epilogue", "output_scale * factor,", "factor,"),
        ("epilogue", "gradient += pull[:, None] * norms.direction(weights, ORDER)", "pass"),
        ("epilogue", "weights * total", "total"),
        ("epilogue", "outgoing = tl.abs(factor)", "outgoing = factor"),
        ("epilogue", "output_scale * tl.load(grad_norm)", "output_scale"),
        ("epilogue", "output_scale * tl.load(grad_norm)", "tl.load(grad_norm)"),
        ("neuron_backward", "output_scale * grad_a", "grad_a"),
        ("neuron_backward", "output_scale * bias_sums_of", "bias_sums_of"),
        ("neuron_backward", "outputs, owned, parts,", "outputs, owned, 1,"),
        ("neuron_backward", "grad_c += pull * norms.direction(c, ORDER)", "pass"),
        ("neuron_backward", "norms.pull(output_scale * p,", "norms.pull(p,"),
        ("neuron_backward", "grad_a += norms.pull(p,", "grad_a += norms.pull(0 * p,"),
        ("neuron_backward", "p, incoming = tl.load(grad_norm),", "p, incoming = 1.0,"),
    ]),
    ({"order": 2}, [
        ("norms", "ar.summand(weight, weight) if", "tl.abs(weight) if"),
        ("norms", "tl.sqrt_rn(total) if", "total if"),
        ("norms", "p * other / tl.where(own == 0, 1.0, own)", "p * other"),
        ("norms", "tl.where(own == 0, 0.0, p * other / tl.where(own == 0, 1.0, own))", "p * other / own"),
    ]),
    ({"n": 8192}, [
        ("preactivations", "_beside(low, high)", "_beside(0 * low, high)"),
        ("preactivations", "_beside(low, high)", "_beside(low, 0 * high)"),
        ("preactivations", "_beside(middle, middle)", "_beside(0 * middle, middle)"),
        ("preactivations", "_beside(middle, middle)", "_beside(middle, 0 * middle)"),
        ("preactivations", "_beside(high, high)", "_beside(0 * high, high)"),
        ("preactivations", "z += ar.dot(_beside", "z = ar.dot(_beside"),
        ("epilogue", "dot + high_dot", "dot"),
    ]),
    ({"tiling": "overlapped"}, [
        ("preactivations", "    z += short\n    for", "    for"),
        ("preactivations", "range(0, columns, SPAN)", "range(0, SPAN, SPAN)"),
        ("norms", "totals += term(ar.load(rows", "totals = term(ar.load(rows"),
    ]),
    ({"tf32": True}, [
        ("arithmetic", "bits + 0xFFF + ((bits >> 13) & 1)", "bits"),
        ("operand", "ar.operand_of(value, tl.float32)", "value"),
        ("arithmetic", "else operand_of(left, dtype)", "else left.to(dtype)"),
        ("operand", "readable = (inputs < d)[None, :]", "readable = (inputs < d - 1)[None, :]"),
        ("mask.samples", "ar.operand_of(g, dtype)", "g"),
    ]),
    (HALF, [
        ("arithmetic", "right_tile, total)", "right_tile, None)"),
        ("mask.forward", "tl.where(first, a[None, :], 0.0)", "tl.where(first, tl.abs(a)[None, :], 0.0)"),
        ("mask.input_backward", "tl.where(active, a, 0.0)", "tl.where(active, tl.abs(a), 0.0)"),
        ("mask.samples", "on[None, :], off[None, :]", "on[None, :], on[None, :]"),
        ("mask.samples", "grad_y + samples, samples < n)", "grad_y + samples, samples < n - 1)"),
    ]),
    ({**HALF, "n": 8192}, [("norms", "ar.dot(tl.abs(weights),", "ar.dot(weights,")]),
    (SPLIT_SAMPLES, [
        ("mask.weight_backward", "begin = sample_range * range_words", "begin = 0 * sample_range"),
        ("neuron_backward", "grad_a += dot[None, :]", "pass"),
        ("neuron_backward", "1.0, tl.float32) * output_scale", "1.0, tl.float32)"),
        ("neuron_backward", "factor *= tl.sum(a, 0)", "pass"),
        ("neuron_backward", "inside, ranges,", "inside, 1,"),
    ]),
    (DENSE, [
        ("dense.forward", "ar.small_matmul(a, activations, dtype)", "ar.small_matmul(tl.abs(a), activations, dtype)"),
        ("dense.forward", "tl.sum(norms.term(a, ORDER), 0)", "tl.sum(a, 0)"),
        ("dense.forward", "at, activations,", "at, 2 * activations,"),
        ("dense.hidden_backward", "tl.where(active, ar.small_matmul(g, a, dtype), 0.0)", "ar.small_matmul(g, a, dtype)"),
        ("dense.hidden_backward", "grad_a += ", "grad_a = "),
        ("dense.hidden_backward", "grad_c += ", "grad_c = "),
        ("dense.hidden_backward", "totals += ", "totals = "),
        ("dense.input_backward", "tl.cdiv(m, DEPTH)", "m // DEPTH"),
        ("dense.input_backward", "output_scale * total", "total"),
        ("dense.weight_backward", "(samples < n)[None, :]", "(samples < n - 1)[None, :]"),
        ("norms", "(outputs < k)[:, None]", "(outputs < k - 1)[:, None]"),
        ("reduce", "columns % k", "0 * columns"),
    ]),
    (ADAM, [
        ("rules", "gradient + tl.load(own + DECAY) * value", "gradient"),
        ("rules", "tl.load(own + KEPT) * value", "value"),
        ("rules", "tl.load(own + STEP_SIZE) * change", "change"),
        ("rules", "(change - mean)", "change"),
        ("rules", "(change * change - square)", "(change * change)"),
        ("rules", "tl.load(own + SQUARE_RATE)", "tl.load(own + MEAN_RATE)"),
        ("rules", " + tl.load(own + EPS)", ""),
        ("rules", "tl.store(means + at, mean, mask)", "pass"),
        ("rules", "tl.store(squares + at, square, mask)", "pass"),
        ("rules", "own = scalars + PARAMETER * ROW", "own = scalars"),
        ("rules", "mask = tl.where(taken, mask, False)", "pass"),
        ("rules", "tl.load(count) + 1", "tl.load(count)"),
        ("rules", "+ COUNT), taken)", "+ COUNT))"),
        ("rules", "lr * root / first", "lr / first"),
        ("rules", "lr * root / first", "lr * root"),
        ("rules", "tl.load(given + 3) * root", "tl.load(given + 3)"),
        ("rules", "0 * tl.load(x_peak).to(tl.float32) + ", ""),
        ("rules", " + 0 * tl.load(grad_y_peak).to(tl.float32)", ""),
        ("rules", "check + 0 * loss", "check"),
        ("rules", " + 0 * tl.load(norm)", ""),
        ("rules", "skipped_before + ", ""),
        ("loss", "norm = output_scale * ", "norm = "),
        ("loss", "norm > allowance", "norm > 0"),
        ("loss", "tl.sum(0 * norm)", "0.0"),
        ("loss", "y = output_scale * ", "y = "),
        ("loss", "y += ar.load(output_bias + outputs[None, :], real)", "pass"),
        ("loss", "(has_weights != 0)", "(has_weights < 0)"),
        ("loss", " * mean_factor", ""),
        ("loss", "terms * weight[:, None]", "terms"),
        ("loss", "derivatives * weight[:, None]", "derivatives"),
        ("loss", "g_checks += 0 * g.to(tl.float32)", "pass"),
        ("loss", "rows * g,", "rows,"),
        ("loss", "tl.where(group == 0, tl.sum(losses), 0.0)", "tl.sum(losses)"),
        ("loss", "error * error, 2 * error", "error * error, error"),
        ("loss", "parameter * parameter", "parameter"),
        ("loss", "derivatives *= tl.where(tl.abs(error) <= parameter, 1.0, 0.0)", "pass"),
        ("loss", "derivatives *= flip", "pass"),
        ("loss", "ar.relu(z) + log1p", "log1p"),
        ("loss", "tl.where(z >= 0, 1.0, small)", "small"),
        ("loss", "parameter + flip * y", "1 + flip * y"),
        ("loss", "tl.where(terms > 0, flip, 0.0)", "flip"),
    ]),
    ({"rule": "momentum"}, [("rules", "tl.load(own + BETA1) * ", "")]),
    (CENTRED, [
        ("epilogue", "gradient -= grad_c[:, None] * origin", "pass"),
        ("epilogue", "ar.summand(fall, origin)", "fall"),
        ("epilogue", "shift + high_shift", "shift"),
        ("epilogue", "grad_c += pull *", "grad_c += 0 * pull *"),
        ("mask.weight_backward", "ar.load(output_weight + neurons, live) * whole_h", "whole_h"),
        ("neuron_backward", "live, shift_parts,", "live, 1,"),
        ("epilogue", "grad_c *= output_scale", "pass"),
        ("rules", "stepped += shift", "pass"),
    ]),
    ({**CENTRED, **DENSE, **SPLIT_SAMPLES}, [("neuron_backward", "shift += own_shift", "shift = own_shift")]),
    ({**CENTRED, **DENSE}, [
        ("dense.weight_backward", "bias_sums_of(sums, parts,", "bias_sums_of(sums, 1,"),
        ("loss", "y = tl.where(real, y, -float(\"inf\"))", "pass"),
        ("loss", "(tl.log(total) - shifted) * target", "-shifted * target"),
        ("loss", " * tl.sum(target, 1)[:, None]", ""),
        ("loss", "labels[:, None] == outputs", "labels[:, None] >= outputs"),
    ]),
    ({**ADAM, "tf32": True}, [
        ("loss", "x_checks += 0 * rows", "pass"),  # in float32, splitting an infinity gives NaN anyway
        ("loss", "put_table(table, tl.reshape(g,", "put_table(table, tl.reshape(2 * g,"),
        ("loss", "operand.put(x_out, rows, ", "operand.put(x_out, rows * g, "),
    ]),
]  # fmt: skip

NORM_TERMS = [
    ("norms.size(sums, ORDER) * outgoing", "norms.size(sums, ORDER)"),
    ("sums += norms.term(ar.load(hidden_bias + neurons, neurons < m), ORDER)", "pass"),
    ("sums += norms.term(bias, ORDER)", "pass"),
    ("gradient += ar.load(to, mask)", "pass"),
    ("neurons < m, tl.load(grad_norm)", "neurons < m, 1.0"),
    ("gradient = pull[:, None] * ", "gradient = "),
    ("pull * norms.direction(bias, ORDER)", "pull"),
    ("pull = norms.pull(p, outgoing, incoming, ORDER)", "pass"),
    ("range(0, d, INPUTS)", "range(0, INPUTS, INPUTS)"),
    ("range(0, k, OUTPUTS)", "range(0, OUTPUTS, OUTPUTS)"),
]


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(first_use, "faults", {})
    monkeypatch.setattr(first_use, "errors", Counter())


def fault_in(call):
    request = CALL._replace(**{name: value for name, value in call.items() if name != "tiling"})
    route = "mask" if request.k == 1 else "dense"
    made = plan._build(request, BACKEND, route, call.get("tiling"), "", Choice())
    return first_use.fault_in_route(request, made, BACKEND.routes[route])


def sampled(cases, every, full_every=1):
    """CI runs one case in `every`, and `make test-full` one in `full_every`."""

    def marks(index):
        if index % every == 0:
            return [pytest.mark.slow]
        return [pytest.mark.full, *([pytest.mark.exhaustive] if index % full_every else [])]

    return [pytest.param(*case, marks=marks(index)) for index, case in enumerate(cases)]


@pytest.mark.parametrize("call", sampled([[call] for call, _ in TERMS], len(TERMS), 3), ids=str)
def test_right_kernels_pass(call):
    assert fault_in(call) is None


@pytest.mark.parametrize(
    ("call", "module", "right", "wrong"),
    sampled([(call, *fault) for call, faults in TERMS for fault in faults], 24, 3),
)
def test_a_fault_in_a_route_is_caught(call, module, right, wrong, monkeypatch):
    # The check ends at its first wrong result, so it ends sooner if the small problems come first.
    shapes = sorted(first_use.SHAPES, key=lambda shape: shape.m)
    monkeypatch.setattr(first_use, "SHAPES", shapes[:1] if module == "loss" else shapes)
    with planted(module, right, wrong):
        fault = fault_in(call)
    assert fault is not None
    assert "wrong result" in fault.message


@pytest.mark.parametrize(("right", "wrong"), sampled(NORM_TERMS, 3))
def test_a_fault_in_the_norms_kernels_is_caught(right, wrong):
    weights = Weights(torch.ones(16, 16), torch.ones(16), torch.ones(16, 16), None)
    neurons = first_use.CheckedNeurons(BACKEND)
    with planted("path_norm", right, wrong):
        norm = neurons.path_norm(weights, 1)
        neurons.path_norm_backward(weights, 1, norm, weights.map(torch.clone), True)
    (fault,) = filter(None, first_use.faults.values())
    assert "wrong result" in fault.message

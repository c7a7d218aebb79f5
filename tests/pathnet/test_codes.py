"""Short codes: the format, the certifier and the search."""

import math
import random
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pathnet
from pathnet.cli.main import main
from pathnet.theory import binomial
from pathnet.theory.codes import bits, network, search
from pathnet.theory.codes.network import Dictionary, Network

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format_1.code"
QUICK = settings(max_examples=60, deadline=None, derandomize=True, database=None)
D = 36


def fit(x, y, **options):
    return pathnet.fit_short_code(x, y, **{"steps": 300, "seed": 0, "progress": False} | options)


@pytest.fixture
def few_recipes(monkeypatch):
    """Each width and each price still has one."""
    every = search._recipes
    monkeypatch.setattr(search, "_recipes", lambda outputs: every(outputs)[::5])


def whole(draw, shape, values):
    count = math.prod(shape)
    return torch.tensor(draw(st.lists(values, min_size=count, max_size=count))).view(shape)


@st.composite
def networks(draw):
    blob = draw(st.integers(0, 3))
    shapes = [(1, 6, 6), (1, 4, 9), (3, 4, 3), (4, 3, 3), (1, 1, 36)] if blob else [(1, 1, D)]
    dictionary = Dictionary(blob, draw(st.sampled_from(shapes)))
    m, k, small = draw(st.integers(1, 4)), draw(st.sampled_from([1, 3])), [0, 0, 0, 1, -1, 2, -90]
    hidden = whole(draw, (m, dictionary.size), st.sampled_from(small))
    exponents = whole(draw, (dictionary.size,), st.integers(0, 0 if blob else 64)) * hidden.any(0)
    outputs = whole(draw, (k, m), st.sampled_from([1, -1] if k == 1 else small))
    biases = whole(draw, (m + k,), st.integers(-(2**24), 2**24))
    biases[:m] = biases[:m].sort().values
    return Network(dictionary, hidden, exponents, outputs, biases, draw(st.integers(-64, 64)))


def sealed(payload, d=D):
    out = bits.Writer(d)
    out.bits = payload
    return out.to_bytes()


def code_of(hidden, outputs, biases, shift=0):
    hidden, outputs, biases = map(torch.tensor, (hidden, outputs, biases))
    identity = Dictionary(0, (1, 1, hidden.shape[1]))
    return network.write(
        Network(identity, hidden, 0 * hidden[0], outputs, biases, shift)
    ).to_bytes()


@QUICK
@given(networks())
def test_a_code_round_trips(original):
    out = network.write(original)
    found, length = network.read(out.to_bytes(), D)
    assert length == len(out.bits)
    assert (found.dictionary, found.shift) == (original.dictionary, original.shift)
    assert all(map(torch.equal, found[1:5], original[1:5]))


@QUICK
@given(networks(), st.text("01", max_size=40))
def test_the_code_is_prefix_free(original, more):
    """Whatever follows a codeword, the reader stops at its end, so none begins with another."""
    word = network.write(original).bits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bits.Reader, "finish", lambda reader: reader.used)
        assert network.read(sealed(word + more + "1"), D)[1] == len(word)
    with pytest.raises(ValueError, match="goes on after its end"):
        network.read(sealed(word + more + "1"), D)


@QUICK
@given(networks())
def test_training_and_the_decoder_agree_on_the_dictionary(original):
    x, hidden = torch.rand(5, D, dtype=torch.float64), original.hidden.double()
    expected = original.dictionary.columns_of(x) @ hidden.T
    torch.testing.assert_close(x @ original.dictionary.weights_of(hidden).T, expected)


def test_any_bits_decode_or_are_refused():
    generator, outcomes = random.Random(0), []
    word = network.write(network.read(FIXTURE.read_bytes(), 64)[0]).bits
    for trial in range(1500):
        size, zeros = generator.choice([3, 30, 300, 30_000]), generator.choice([0.1, 0.5, 0.9])
        tail = "".join(
            generator.choices("01", [zeros, 1 - zeros], k=size if trial % 10 == 0 else 60)
        )
        cut = generator.randrange(len(word))
        flipped = word[:cut] + "10"[int(word[cut])] + word[cut + 1 :]
        payload, d = [(flipped, 64), (word[:cut] + tail, 64), ("1" + tail, 2**16)][trial % 3]
        with suppress(ValueError):
            layer = pathnet.decode(sealed(payload, d), d)
            outcomes.append(all(weight.isfinite().all() for weight in layer.parameters()))
    assert 50 < len(outcomes) < 1000
    assert all(outcomes)


def test_damage_is_refused_by_name():
    code = FIXTURE.read_bytes()
    for place in range(len(code)):
        for damaged in (code[:place], code[:place] + bytes([code[place] ^ 4]) + code[place + 1 :]):
            with pytest.raises(ValueError, match="not a valid short code"):
                pathnet.decode(damaged, 64)
    body = code[:8] + bytes(10**6)
    for given_code, d, message in [
        (body + zlib.crc32(body).to_bytes(4, "big"), 64, "longer than 4096"),
        (code, 65, "for 64 inputs, not 65"),
        (code, 10**6, "at most 65536 inputs"),
        (sealed("010", 64), 64, "format 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            pathnet.decode(given_code, d)


def test_the_bound_is_the_binomial_tail_at_the_codes_length():
    x = torch.rand(1000, 1)
    y, code = x[:, 0] > 0.6, code_of([[1]], [[1]], [0, -1], shift=-1)  # relu(x) − ½
    errors, found = int(((x[:, 0] > 0.5) != y).sum()), pathnet.certify_code(code, x, y)
    assert found.plain == errors / 1000
    assert 8 * (len(code) - 13) < found.bits <= 8 * (len(code) - 12)
    assert found.bound == pytest.approx(binomial.error_bound(errors, 1000, 0.05, found.bits))


@pytest.mark.parametrize(
    ("hidden", "row"),
    [([1, 1, -1], [1, 2.0**-30, 1]), ([2, 1, -2], [3e38, 3e37, 3e38]), ([1, 0, 0], [1e-50, 0, 0])],
    ids=["rounding", "overflow", "underflow"],
)
def test_a_row_that_only_float32_gets_wrong_counts(hidden, row):
    code, x = code_of([hidden], [[1]], [0, 0]), torch.tensor([row], dtype=torch.float64)
    assert not sum((x.float() * torch.tensor(hidden))[0]) > 0
    found = pathnet.certify_code(code, x, [1], input_bound=math.inf)
    assert (found.plain, found.empirical) == (0, 1)


@pytest.mark.parametrize("noise", [0.1, 0.5], ids=["noisy", "random labels"])
@pytest.mark.slow
def test_coverage_over_draws(noise, few_recipes):
    """The network is chosen on the rows that certify it, and the bound still holds."""
    fresh = torch.rand(20_000, 6)
    for seed in range(5):
        x = torch.rand(150, 6)
        y = (x[:, 0] > 0.5) ^ (torch.rand(150) < noise)
        result = fit(x, y, seed=seed, steps=60)
        wrong = ((result.layer(fresh)[:, 0] > 0) != (fresh[:, 0] > 0.5)).float().mean()
        assert result.certificate.bound > noise + (1 - 2 * noise) * wrong


def test_coverage_of_the_best_of_many_codes_on_random_labels():
    codes = [code_of([[int(i == j) for i in range(40)]], [[1]], [0, -1], -1) for j in range(40)]
    length, failures, naive = network.read(codes[0], 40)[1], 0, 0
    bound, free = ([binomial.error_bound(e, 30, 0.05, b) for e in range(31)] for b in (length, 0))
    for _ in range(300):
        x, y = torch.rand(30, 40), torch.rand(30) < 0.5
        errors, best = ((x > 0.5) != y[:, None]).sum(0).min(0)
        failures, naive = failures + (bound[errors] < 0.5), naive + (free[errors] < 0.5)
    assert pathnet.certify_code(codes[best], x, y).bound == pytest.approx(bound[errors])
    assert failures <= 15 < naive


@pytest.mark.slow
def test_a_table_in_unlike_units_pays_for_its_scales(few_recipes):
    z = torch.randn(3000, 4, dtype=torch.float64)
    x = z * torch.tensor([1e-4, 1e3, 1, 0]) + torch.tensor([1e-3, -5e4, 0, 7])
    result = fit(x.numpy(), np.where(z[:, 0] > z[:, 1], 1, -1), input_bound=math.inf)
    assert result.certificate.bound < 0.06
    assert torch.equal(pathnet.decode(result.code, 4).hidden_weight, result.layer.hidden_weight)


@pytest.mark.slow
def test_several_classes_with_a_seed_that_repeats(few_recipes):
    x = torch.rand(3000, 3)
    with torch.inference_mode():
        result = fit(x.clone(), x.argmax(1))
    assert result.layer.out_features == 3
    assert result.certificate.bound < 0.1
    assert fit(x.T.contiguous().T, x.argmax(1)).code == result.code


@pytest.mark.parametrize("x", [torch.zeros(20, 3), torch.rand(1, 3), torch.rand(20, 1)])
def test_degenerate_data(x):
    """With one class, the code that is found makes no error, and pays only for its bits."""
    found = fit(x, torch.ones(len(x)), steps=20)
    assert (found.layer(x) > 0).all()
    assert found.certificate.empirical == 0
    no_error = 1 - (0.05 * 2.0**-found.certificate.bits) ** (1 / len(x))
    assert found.certificate.bound == pytest.approx(no_error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_shape": (3, 3)}, "image_shape"),
        ({"input_bound": 0.1}, "beyond input_bound"),
        ({"y": torch.full((20,), 0.5)}, "labels must be"),
        ({"y": torch.full((20,), 1e9)}, "at most 256 classes"),
        ({"x": torch.rand(20)}, "x has shape"),
        ({"steps": 0}, "steps"),
        ({"delta": 1}, "delta"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"x": torch.rand(20, 4), "y": torch.ones(20)} | options)


def test_the_command_checks_a_code_of_format_1(capsys):
    assert main(["certify", str(FIXTURE), "--data", "digits"]) == 0
    assert "bound               0.1816" in capsys.readouterr().out


def test_the_command_checks_a_checkpoint_as_train_reported_it(tmp_path, capsys):
    path = str(tmp_path / "run.safetensors")
    assert main(["train", "--width", "50", "--steps", "200", "--out", path]) == 0
    sentence = capsys.readouterr().out.splitlines()[0]
    assert sentence.startswith("With probability 0.95, the error on new data is at most")
    assert main(["certify", path, "--data", "digits"]) == 0
    assert capsys.readouterr().out.startswith(sentence)
    Path(path).write_bytes(b"neither")
    assert main(["certify", path, "--data", "digits"]) == 2

"""From width 10,000 to a small ONNX model of handwritten digits. Needs the onnx and plot extras."""

import argparse
import functools
import statistics
import timeit
from pathlib import Path

import onnxruntime
import torch

import pathnet

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", choices=["mnist", "digits"], default="mnist")
parser.add_argument("--data-dir", type=Path, help="MNIST's folder (default: download)")
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--out", type=Path, default=Path("results"))
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)

x, labels, x_test, test_labels = pathnet.data.load(options.data, options.data_dir, classes=10)
n, d = x.shape
layer = pathnet.TwoLayerReLU(d, 10_000, 10, output_bias=True)
penalty = pathnet.experiment_penalty(0.01, n, d)

# `fit` would drop dead neurons as it goes. Here they stay, as they do in a loop of your own.
wide = pathnet.fit(
    layer, x, labels, penalty=penalty, loss="cross_entropy", steps=options.steps, shrink=False
).layer

# No logit moves by more than the tolerance, on any image with pixels within ±1.
small = pathnet.prune(wide, tolerance=0.1, input_bound=1)

models = {"wide": wide, "pruned": small}
paths = {name: options.out / f"{name}.onnx" for name in models}
for name, model in models.items():
    torch.onnx.export(
        model.eval(),
        (x[:2],),
        paths[name],
        dynamic_shapes=[{0: "n"}],
        external_data=False,
        verbose=False,
    )

settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = 1
sessions = {name: onnxruntime.InferenceSession(path, settings) for name, path in paths.items()}
seconds: dict[str, list[float]] = {name: [] for name in models}
for _ in range(50):
    for name, session in sessions.items():
        batch = functools.partial(session.run, None, {"x": x_test[:100].numpy()})
        seconds[name].append(timeit.timeit(batch, number=1))

logits = {name: session.run(None, {"x": x_test.numpy()})[0] for name, session in sessions.items()}
for name, model in models.items():
    print(
        f"{name:>6}: width {model.width:5}, {paths[name].stat().st_size / 1e6:6.2f} MB, "
        f"test accuracy {(logits[name].argmax(1) == test_labels.numpy()).mean():.2%}, "
        f"{1e3 * statistics.median(seconds[name]):.3f} ms for 100 images"
    )
print(f"largest change of a logit {abs(logits['wide'] - logits['pruned']).max():.4f}")
print(f"median certified radius {pathnet.certified_radius(small, x_test).median():.4f}")

side = round(d**0.5)
pathnet.plot_neurons(small, (side, side)).savefig(options.out / "neurons.png")
pathnet.plot_masses(wide).savefig(options.out / "masses.png")

"""Certified error against test accuracy on MNIST. Writes certificate.csv and a plot."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

import pathnet
from benchmarks import measure, plots

HINGE_PENALTIES = (0.005, 0.01, 0.02, 0.033, 0.05)


def run(data: pathnet.data.Dataset, steps: int) -> Iterator[measure.Row]:
    x, signs, x_test, test_signs = (2 * tensor - 1 for tensor in data)

    def hinge(penalty: float) -> pathnet.FitResult:
        torch.manual_seed(0)
        layer, loss = pathnet.TwoLayerReLU(x.shape[1], 64, device=x.device), pathnet.Hinge(0.25)
        return pathnet.fit(layer, x, signs, penalty=penalty, loss=loss, steps=steps, progress=False)

    for penalty in (None, *HINGE_PENALTIES):
        start = time.perf_counter()
        if penalty is None:
            result = pathnet.fit_for_certificate(x, signs, seed=0, steps=steps, progress=False)
        else:
            result = hinge(penalty)
        certificate = pathnet.certify_classifier(result.layer, x, signs)
        yield {
            "method": "fit_for_certificate" if penalty is None else f"hinge, penalty {penalty}",
            "seconds": time.perf_counter() - start,
            "certified_error": certificate.bound,
            "level": certificate.level,
            "test_accuracy": float((result.layer(x_test)[:, 0] * test_signs > 0).float().mean()),
            "larger_class_error": certificate.baseline,
        }


def main() -> None:
    parser = measure.arguments(__doc__)
    parser.add_argument("--data-dir", type=Path, help="the data's folder (default: download)")
    options = parser.parse_args()
    data = pathnet.data.load("digits" if options.quick else "mnist", options.data_dir)
    data = pathnet.data.Dataset._make(tensor.to(options.device) for tensor in data)
    rows = measure.reported(run(data, 100 if options.quick else 8000))
    measure.record(options.out / "certificate.csv", rows, options.device)
    plots.certificate(options.out / "certificate.csv")


if __name__ == "__main__":
    main()

"""Bound the error of a stored short code or checkpoint on one of the data sets."""

import argparse
from pathlib import Path

import pathnet
from pathnet import data
from pathnet.theory.codes.bits import MAGIC, MOST_BYTES
from pathnet.theory.statement import Certificate, rounded_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a short code, or a checkpoint")
    parser.add_argument("--data", choices=data.NAMES, required=True, help="the data set")
    parser.add_argument("--data-dir", type=Path, help="the data's folder (default: download)")
    parser.add_argument(
        "--delta",
        type=float,
        default=0.05,
        help="the probability that a bound fails (default: 0.05)",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="the value that divides the classes, for a checkpoint with one output "
        "(default: 0.5, or 0 after the logistic or the hinge loss)",
    )


def held_out_sentence(held_out: Certificate) -> str:
    """Describe a held-out bound in a sentence."""
    return (
        f"With probability {1 - held_out.delta:.10g}, the error on new data is at most "
        f"{rounded_up(held_out.bound):.2%}; it is {held_out.plain:.2%} on {held_out.n} held-out "
        f"examples.{'' if held_out.beats_a_guess else ' That is no better than a guess.'}"
    )


def path_norm_line(found: Certificate) -> str:
    """Describe a path norm's bound in a line."""
    verdict = "" if found.beats_a_guess else ", which is no better than a guess"
    return f"{rounded_up(found.bound):.2%} from the path norm and the training data alone{verdict}"


def run(options: argparse.Namespace) -> int:
    with options.file.open("rb") as file:
        head = file.read(MOST_BYTES + 1)
    x, y, x_test, y_test = data.load(options.data, options.data_dir)
    is_code, threshold, delta = head.startswith(MAGIC), options.threshold, options.delta
    if is_code and threshold is not None:
        raise ValueError(
            f"--threshold is for checkpoints, and a short code decides at 0; "
            f"leave out --threshold {threshold}"
        )
    layer = pathnet.decode(head, x.shape[1]) if is_code else pathnet.load_layer(options.file)
    if layer.out_features == 10:
        x, y, x_test, y_test = data.load(options.data, options.data_dir, classes=10)
    elif layer.out_features != 1:
        raise ValueError(
            f"{options.file} has {layer.out_features} outputs, and these data sets need 1 or 10; "
            "for other data, call pathnet.certify_held_out"
        )
    elif is_code or (threshold is None and layer.gives_scores):
        threshold = 0.0

    held_out = pathnet.certify_held_out(layer, x_test, y_test, threshold=threshold, delta=delta)
    print(held_out_sentence(held_out))
    if is_code:
        print(f"\n{pathnet.certify_code(head, x, y, delta=delta)}")
    elif layer.out_features == 1:
        print(f"\n{pathnet.certify_classifier(layer, x, y, threshold=threshold, delta=delta)}")
    return 0

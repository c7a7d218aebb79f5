"""The `pathnet` command, which runs a subcommand and prints its errors as one line."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

import pathnet
from pathnet.cli import certify, check, reproduce, train, tune

COMMANDS = {
    "train": train,
    "certify": certify,
    "check": check,
    "tune": tune,
    "reproduce": reproduce,
}
OUT_OF_MEMORY = ("allocate memory", "out of memory", "bad_alloc")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every encoding has λ and √
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="pathnet", description="Wide two-layer ReLU networks with path-norm regularisation."
    )
    parser.add_argument("--version", action="version", version=f"pathnet {pathnet.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(arguments)

    def say(message: object, *_: object) -> None:
        print(f"pathnet {options.command}: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = say  # type: ignore[assignment]
            return COMMANDS[options.command].run(options)
    except (ValueError, OSError, FloatingPointError) as error:
        say(error)
    except (MemoryError, RuntimeError) as error:
        # On a CPU, PyTorch's failure to allocate has no class of its own.
        text = str(error).strip().partition("\n")[0]
        if not isinstance(error, MemoryError) and not any(word in text for word in OUT_OF_MEMORY):
            raise
        say(f"not enough memory: {text.rpartition('Allocator: ')[2]}")
    except KeyboardInterrupt:
        return 130
    return 2

"""The entry point."""

import argparse
import sys
from collections.abc import Sequence

from pathnet.cli import check, reproduce, train

COMMANDS = {"train": train, "check": check, "reproduce": reproduce}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pathnet", description="Wide two-layer ReLU networks with path-norm regularisation."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(arguments)
    try:
        return COMMANDS[options.command].run(options)
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"pathnet {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130

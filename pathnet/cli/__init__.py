"""The `pathnet` command. Each subcommand has `add_arguments` and `run`."""

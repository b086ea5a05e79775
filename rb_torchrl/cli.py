"""The `rb-torchrl` command. It imports nothing heavy until a subcommand is chosen."""

import argparse
import sys
from importlib import import_module

COMMANDS = {
    "fit": ("rb_torchrl.agent.fit", "train one agent, or a population of independent runs"),
    "play": ("rb_torchrl.agent.play", "score a checkpoint's greedy policy, and film it"),
    "sweep": ("rb_torchrl.studies.commands", "tune, on this machine or on a Ray cluster"),
    "reproduce": ("rb_torchrl.studies.commands", "make the paper's tables and figures"),
    "report": ("rb_torchrl.studies.commands", "make tables and plots from any runs"),
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="rb-torchrl",
        description="Recency-weighted prioritized replay for TorchRL and Lightning.",
        epilog="Start with `rb-torchrl fit --config blocking_maze`. Each command has a --help.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    name = parser.parse_args(argv[:1]).command
    try:
        getattr(import_module(COMMANDS[name][0]), name)(argv[1:])
    except (ValueError, OSError) as error:
        parser.exit(2, f"rb-torchrl {name}: error: {error}\n")
    except MemoryError as error:
        parser.exit(2, f"rb-torchrl {name}: error: out of memory. {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"rb-torchrl {name}: interrupted\n")


if __name__ == "__main__":
    main()

"""What a command line's configs say before they are parsed: the module, and their order."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from rb_torchrl.own_code import find_modules
from rb_torchrl.shipped import config_folder


class Layer(NamedTuple):
    """One config or option, with its settings by the name that an option would have."""

    name: str
    settings: dict[str, Any]
    path: Path | None = None

    @property
    def is_task(self) -> bool:
        return self.path is not None and "model.env" in self.settings

    @property
    def shipped(self) -> bool:
        return self.path is not None and self.path.resolve().is_relative_to(config_folder())


def module_named(arguments: Sequence[str]) -> Any:
    """The last `module` that the arguments or their configs name, if any."""
    named = [layer.settings["module"] for layer in _layers(arguments) if "module" in layer.settings]
    return named[-1] if named else None


def find_own_classes(arguments: Sequence[str]) -> None:
    """Let the arguments name classes that lie beside any of their configs."""
    layers = list(_layers(arguments))
    folders = [layer.path.parent for layer in layers if layer.path and not layer.shipped]
    for layer in layers:
        find_modules(layer.settings, *([layer.path.parent] if layer.path else []), *folders)


def check_order(arguments: Sequence[str]) -> None:
    """Refuse an agent's config that a later task would overwrite, and warn of such an option.

    Between two files of the user's own, the later one simply wins.
    """
    layers = list(_layers(arguments))
    for position, earlier in enumerate(layers):
        for task in (layer for layer in layers[position + 1 :] if layer.is_task):
            lost = [
                name
                for name, value in earlier.settings.items()
                if name.startswith("model.") and _differ(value, task.settings.get(name, value))
            ]
            if not lost or earlier.is_task or not (earlier.shipped or task.shipped):
                continue
            problem = f"{task.name} comes after {earlier.name} and overwrites {', '.join(lost)}"
            if earlier.path is not None:
                raise ValueError(f"{problem}; give the task's config first")
            warnings.warn(f"{problem}; give options after the configs", stacklevel=2)


def _layers(arguments: Sequence[str]) -> Iterator[Layer]:
    """Each config must be one argument, `--config=PATH`."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = argument.partition("=")
        if flag == "--config" and value:
            path = Path(value)
            yield Layer(path.name, dict(_settings(yaml.safe_load(path.read_bytes()))), path)
        elif flag.startswith("--"):
            yield Layer(flag, dict(_settings({flag[2:]: value if equals else following})))


def _settings(options: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in options.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".replace(".init_args", "").removesuffix(".class_path"), value


def _differ(first: Any, second: Any) -> bool:
    """Options are still text, and PyYAML leaves 1e-3 as text too."""
    try:
        return float(first) != float(second)
    except (TypeError, ValueError):
        return str(first).lower() != str(second).lower()

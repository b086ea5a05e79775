"""Lets a config name the user's own classes, as in `class_path: mymaze.Door`."""

import re
import sys
from collections.abc import Iterator
from importlib import invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

WHERE = "put it beside the config or in the working folder, or add its folder to PYTHONPATH"


def find_modules(settings: Any, *folders: Path) -> list[Path]:
    """Let the modules that `settings` name be imported from `folders` or the working folder.

    Gives those that are single files. An installed module is never hidden by one of them.
    """
    files = []
    for name in dict.fromkeys(_module_names(settings)):
        for folder in (folder.resolve() for folder in (*folders, Path())):
            file = folder / f"{name}.py"
            if not (file.is_file() or (folder / name).is_dir()):
                continue
            if str(folder) not in sys.path:
                sys.path.append(str(folder))
            if file.is_file():
                _require_found(name, file)
                files.append(file)
                break
    return files


def _require_found(name: str, file: Path) -> None:
    invalidate_caches()
    origin = getattr(find_spec(name), "origin", None)
    if origin is None or Path(origin).resolve() != file.resolve():
        raise ValueError(f"{file} cannot be imported, since {name} is {origin}; rename the file")


def _module_names(value: Any) -> Iterator[str]:
    """The first part of each class path, and of each Gymnasium id of the form `module:id`."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _module_names(item)
    elif isinstance(value, str) and (match := re.match(r"([^\W\d]\w*)[.:]", value)):
        yield match[1]

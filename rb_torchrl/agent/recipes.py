"""A module's arguments as plain data, from which it can be built again without running the file.

A recipe names classes, and a class is code. So a name is only looked up in what is imported
already, and is used only if its class is known to do nothing but build a part of an agent. Text is
never taken for a name, which is why the parser of configs is not used here.
"""

import inspect
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrl.data import ReplayBuffer, Writer
from torchrl.data.replay_buffers import Sampler

PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
# Environments, algorithms and networks are all modules.
PARTS = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    ReplayBuffer,
    Sampler,
    Writer,
)
# Where libraries keep parts that import, start and write nothing, whatever their arguments.
SAFE_MODULES = (
    "rb_torchrl.agent.layers",
    "rb_torchrl.agent.off_policy.standard",
    "rb_torchrl.envs",
    "rb_torchrl.replay",
    "torch.nn.modules",
    "torch.optim",
    "torchrl.data.replay_buffers",
    "torchrl.modules.models.models",
    "gymnasium.wrappers",
)
UNSAFE_WORDS = ("ray", "remote", "rendering")
# A buffer has other options that start a service.
SAFE_BUFFER_OPTIONS = ("batch_size", "prefetch", "pin_memory", "priority_key", "compilable")
# The public homes of parts. These alone may be imported, and may import what they offer.
PUBLIC_MODULES = (
    "gymnasium.wrappers",
    "rb_torchrl",
    "rb_torchrl.agent",
    "rb_torchrl.envs",
    "rb_torchrl.rivals",
)


def describe(arguments: Mapping[str, Any], owner: type) -> dict[str, Any]:
    """The recipe for `owner(**arguments)`. It lists as "missing" those that are no plain data."""
    recipe: dict[str, Any] = {"arguments": {}, "missing": []}
    for name, parameter in inspect.signature(owner).parameters.items():
        try:
            recipe["arguments"][name] = _described(arguments[name])
        except TypeError:
            if arguments[name] is not parameter.default:
                recipe["missing"].append(name)
    return recipe


def _described(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if type(value) in PLAIN:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_described, value))
    if type(value) is dict and "class_path" not in value:
        return {_described(key): _described(item) for key, item in value.items()}
    if not isinstance(value, partial):
        return {"class_path": _path_of(value)}
    function, positional = value.func, value.args
    if getattr(function, "__module__", "").startswith("jsonargparse"):  # It calls the class.
        function, positional = positional[-1], ()
    if positional:
        raise TypeError("a partial with positional arguments")
    return {"class_path": _path_of(function), "init_args": _described(value.keywords)}


def _path_of(value: Any) -> str:
    if not (inspect.isclass(value) or inspect.isfunction(value)) or "<" in value.__qualname__:
        raise TypeError("an instance, a lambda or a local class")
    return f"{value.__module__}.{value.__qualname__}"


def flattened(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A recipe's arguments by names such as "sampler.tau". A class is given by its bare name."""
    for name, value in options.items():
        if isinstance(value, dict) and "class_path" in value:
            yield prefix + name, value["class_path"].rpartition(".")[2]
            yield from flattened(value.get("init_args", {}), f"{prefix}{name}.")
        else:
            yield prefix + name, value


def rebuild(saved: Any, trusted: Collection[str]) -> Any:
    """One saved argument. Names within the `trusted` modules are imported and used unchecked."""
    if isinstance(saved, list | tuple):
        return type(saved)(rebuild(item, trusted) for item in saved)
    if not isinstance(saved, dict):
        return saved
    if "class_path" not in saved:
        return {key: rebuild(item, trusted) for key, item in saved.items()}
    options = rebuild(saved.get("init_args", {}), trusted)
    found = _resolve(str(saved["class_path"]), options, trusted)
    return partial(found, **options) if "init_args" in saved else found


def _resolve(path: str, options: Mapping[str, Any], trusted: Collection[str]) -> Any:
    module, _, name = path.rpartition(".")
    if _within(module, trusted):
        return getattr(import_module(module), name)
    homes = [home for home in PUBLIC_MODULES[::-1] if _within(module, [home])]
    found = getattr(import_module(homes[0]), name, None) if homes else None
    if module in sys.modules:
        found = vars(sys.modules[module]).get(name, found)
    if not (inspect.isclass(found) and _is_part(found) and _is_safe(found)):
        raise _refusal(f"names {path}", module)
    if issubclass(found, ReplayBuffer):
        for option, value in options.items():
            if option not in SAFE_BUFFER_OPTIONS and not _is_default(found, option, value):
                raise _refusal(f"gives {path} the option {option}", module)
    # Gymnasium imports the module that an id starts with.
    registrar, colon, _ = str(options.get("id", "")).rpartition(":")
    if colon and registrar not in sys.modules and not _within(registrar, trusted):
        raise _refusal(f"names the task {options['id']}", registrar)
    return found


def _is_default(owner: type, option: str, value: Any) -> bool:
    signatures = (
        inspect.signature(vars(c)["__init__"]) for c in owner.__mro__ if "__init__" in vars(c)
    )
    defaults = (s.parameters[option].default for s in signatures if option in s.parameters)
    return value is None or value == next(defaults, None)


def _is_part(found: type) -> bool:
    gymnasium = sys.modules.get("gymnasium")
    return issubclass(found, (*PARTS, *([gymnasium.Wrapper] if gymnasium else [])))


def _is_safe(found: type) -> bool:
    """Whether it is a library's harmless class, or one from the user's own files."""
    words = f"{found.__module__}.{found.__name__}".lower().replace("_", ".").split(".")
    if _within(found.__module__, SAFE_MODULES):
        return not any(word.startswith(UNSAFE_WORDS) for word in words)
    file = getattr(sys.modules.get(found.__module__), "__file__", None)
    if file is None:
        return found.__module__ == "__main__"
    installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    library = installed or Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return not (library or _within(found.__module__, ["rb_torchrl", "torch", "torchrl"]))


def _within(module: str, packages: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _refusal(what: str, module: str) -> ValueError:
    return ValueError(
        f"the checkpoint {what}, and a checkpoint may not choose code to run. If you trust it, "
        f"give trusted=[{module!r}], or `--trust {module}` on the command line"
    )

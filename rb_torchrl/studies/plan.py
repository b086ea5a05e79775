"""From trials to runs, and from runs to the populations that train them.

Only `resolve` loads torch, so the process that leaves it to a worker starts quickly.
"""

import copy
import hashlib
import inspect
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args

from tqdm import tqdm

from rb_torchrl.limits import SLOT_BYTES
from rb_torchrl.own_code import find_modules
from rb_torchrl.shipped import find_config
from rb_torchrl.studies.results import MODEL_PER_RUN, SEEDING
from rb_torchrl.studies.sweep_file import Trial

DEFAULT_MODULE = "sarsa"


@dataclass(frozen=True)
class Run:
    """`shared` is its resolved config as JSON, less the settings in `own`."""

    trial: Trial
    seed: int
    shared: str
    own: dict[str, float]
    episodes: int
    trains_alone: bool = False  #: whether its module has no populations
    capacity: int = 1

    @cached_property
    def key(self) -> str:
        """Equal for two runs only if they must give the same result."""
        identity = json.dumps(
            [self.shared, self.own, self.seed, self.trial.step_limit], sort_keys=True
        )
        return hashlib.sha256(identity.encode()).hexdigest()


@dataclass(frozen=True)
class Population:
    """Runs that differ only in their seeds and their `own` settings."""

    runs: Sequence[Run]

    @property
    def cost(self) -> float:
        return sum(run.trial.cost * run.episodes for run in self.runs)

    @property
    def job(self) -> tuple[dict[str, Any], list[str], int | None]:
        """What a worker needs: the config, the runs' keys and the step limit."""
        return self._config(), [run.key for run in self.runs], self.runs[0].trial.step_limit

    def _config(self) -> dict[str, Any]:
        config, trial = json.loads(self.runs[0].shared), self.runs[0].trial
        config["folders"] = list(map(str, _folders(trial.folder, trial.configs)))
        if self.runs[0].trains_alone:
            config["model"]["seed"] = self.runs[0].seed
            return config
        config["model"] |= {"runs": len(self.runs), "seeds": [run.seed for run in self.runs]}
        for name in self.runs[0].own:
            _holder(config, name)[name] = [run.own[name] for run in self.runs]
        return config


def resolve(trials: Iterable[Trial]) -> list[Run]:
    """Every trial's runs. A config that cannot be read fails here, before any work is done."""
    from rb_torchrl.agent.config import load_config

    @cache  # parsing is slow, and most trials differ only in numbers that need none
    def parsed(configs: tuple[str, ...], overrides: str) -> dict[str, Any]:
        try:
            return load_config(*configs, overrides=json.loads(overrides))
        except ValueError as error:
            cause = str(error).replace("unrecognized arguments: --", "there is no setting ")
            raise ValueError(f"{' + '.join(configs)} with {overrides}: {cause}") from None

    runs, folders_of = [], cache(_folders)
    for trial in tqdm(trials, "Reading configs", delay=5, leave=False, disable=None):
        settings = trial.fixed | trial.searched
        find_modules(settings, *(folders := folders_of(trial.folder, trial.configs)))
        others = {k: v for k, v in settings.items() if not (_is_number(v) and _may_vary(k))}
        names = _per_run(parsed(trial.configs, json.dumps(others, default=str)))
        numbers = {k: v for k, v in settings.items() if k not in others and _name(k) in names}
        others = {key: value for key, value in settings.items() if key not in numbers}
        config = _what_counts(parsed(trial.configs, json.dumps(others, default=str)))
        for key, value in numbers.items():
            _holder(config, _name(key))[_name(key)] = value
        own = {
            name: float(_holder(config, name).pop(name))
            for name in names
            if _is_number(_holder(config, name).get(name))
        }
        # An edit of the user's own classes makes new runs, as an edit of their settings does.
        if files := find_modules(config["model"], *folders):
            config["code"] = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
        rest = config["trainer"]["max_epochs"], "module" in config, config["model"]["capacity"]
        shared = json.dumps(config, sort_keys=True)
        runs += [Run(trial, seed, shared, own, *rest) for seed in trial.seeds]
    return runs


def pack(
    runs: Iterable[Run], workers: int, size: int, memory: float = math.inf
) -> list[Population]:
    """Few populations of at most `size` runs, yet enough for all `workers`; the dearest first.

    A population pays a fixed price for every step of its longest run. So runs of like step size,
    and hence like length, stay together, unless that would leave a worker idle. The workers'
    buffers get at most half of `memory`, since their observations are not counted.
    """
    alike = defaultdict(list)
    for run in {run.key: run for run in runs}.values():
        alike[run.shared, tuple(run.own), run.trial.step_limit].append(run)
    populations = []
    for group in alike.values():
        group.sort(key=lambda run: run.own.get("lr", 0.0))
        fitting = memory / 2 / workers / max(group[0].capacity * SLOT_BYTES, 1)
        most = 1 if group[0].trains_alone else max(1, int(min(size, fitting)))
        length = math.ceil(len(group) / math.ceil(len(group) / most))
        populations += [Population(group[n : n + length]) for n in range(0, len(group), length)]
    share = sum(population.cost for population in populations) / workers
    dealt = []
    for population in populations:
        # Each part pays the fixed price again, which a slight imbalance is not worth.
        split = len(populations) < workers or population.cost > 1.5 * share
        parts = min(len(population.runs), math.ceil(population.cost / share - 1e-9)) if split else 1
        dealt += [Population(population.runs[n::parts]) for n in range(parts)]
    return sorted(dealt, key=lambda population: -population.cost)


def _folders(folder: Path, configs: tuple[str, ...]) -> list[Path]:
    """Where the user's own classes may be: beside the sweep file, or beside a config."""
    return [folder.resolve(), *(find_config(name).resolve().parent for name in configs)]


def _what_counts(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of the parts of a config that a run's result depends on."""
    trainer = {name: config["trainer"][name] for name in ("max_epochs", "accelerator", "devices")}
    if (trainer["max_epochs"] or 0) < 1:
        raise ValueError(f"trainer.max_epochs is {trainer['max_epochs']}; a sweep needs 1 or more")
    model = {key: value for key, value in config["model"].items() if key not in SEEDING}
    # The default module goes unnamed, so that the keys of finished runs stay as they were.
    module = {"module": config["module"]} if config["module"] != DEFAULT_MODULE else {}
    return module | {"trainer": trainer, "model": copy.deepcopy(model)}


def _may_vary(key: str) -> bool:
    return key.removeprefix("model.") in MODEL_PER_RUN or key.startswith("model.sampler.")


def _name(key: str) -> str:
    return key.rpartition(".")[2]


def _per_run(config: dict[str, Any]) -> list[str]:
    """The settings that may differ by run. Of the sampler's, their types say which."""
    if config["module"] != DEFAULT_MODULE:
        return []
    sampler = config["model"]["sampler"]
    if not isinstance(sampler, dict):
        return list(MODEL_PER_RUN)
    arguments = inspect.signature(resolve_name(sampler["class_path"]).__init__).parameters
    listed = (name for name, a in arguments.items() if Sequence[float] in get_args(a.annotation))
    return [*MODEL_PER_RUN, *listed]


def _holder(config: dict[str, Any], name: str) -> dict[str, Any]:
    """The part of `config` that has the setting `name`."""
    return config["model"] if name in MODEL_PER_RUN else config["model"]["sampler"]["init_args"]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)

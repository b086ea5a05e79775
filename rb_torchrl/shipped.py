"""Finds a fit's config or a sweep file, by its path or by the name that it ships under."""

from pathlib import Path

import yaml

# The folders that hold sweep files. All other shipped files are configs of a fit.
SWEEP_FOLDERS = ("paper", "sweeps")


def config_folder() -> Path:
    """The shipped files: inside an installed package, or beside a checked-out one."""
    package = Path(__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str | Path) -> Path:
    """The file at `name`, or else the shipped config of that name, such as `agents/per`."""
    path = _find(name, "config")
    # The parser's own complaint would not say which file it is about.
    try:
        with path.open("rb") as file:
            content = yaml.safe_load(file)
            file.seek(0)
            refuse_repeated_keys(yaml.compose(file))
    except yaml.YAMLError as error:
        raise ValueError(f"config must be valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"config {path} must be a mapping of options, got {content!r}")
    if content.keys() & {"axes", "grid", "random", "set", "seeds"}:
        raise ValueError(f"{name} is a sweep file; run it with `rb-torchrl sweep {name}`")
    return path


def find_sweep(name: str | Path) -> Path:
    """The file at `name`, or else the shipped sweep of that name, such as `paper/tuning`."""
    return _find(name, "sweep")


def refuse_repeated_keys(node: yaml.Node | None) -> None:
    """PyYAML would keep the last of them, and drop the settings under the others."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            refuse_repeated_keys(item)
    elif isinstance(node, yaml.MappingNode):
        seen = []
        for key, value in node.value:
            if key.value in seen and key.value != "<<":
                problem = f"found {key.value!r} a second time; put its settings in one place"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.append(key.value)
            refuse_repeated_keys(value)


def _find(name: str | Path, kind: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    folder = config_folder()
    shipped = {
        path.relative_to(folder).with_suffix("").as_posix(): path for path in folder.rglob("*.yaml")
    }
    key = Path(name).as_posix().removeprefix("configs/").removesuffix(".yaml")
    if key in shipped:
        return shipped[key]
    names = [n for n in shipped if (Path(n).parent.name in SWEEP_FOLDERS) == (kind == "sweep")]
    raise FileNotFoundError(
        f"there is no file {str(name)!r}; give a {kind} file, or one of {', '.join(sorted(names))}"
    )

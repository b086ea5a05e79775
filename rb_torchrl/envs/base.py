"""The base class of an environment whose options can be set in a config."""

from typing import Any, Self

from torchrl.envs import EnvBase


class ConfigurableEnv(EnvBase):
    """An `EnvBase` whose subclasses' `__init__` arguments are visible to jsonargparse.

    `EnvBase.__new__` is a classmethod, so jsonargparse takes every subclass for one that has its
    own `__new__`, and reads the options from there. A plain `__new__` is seen as inherited.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return super().__new__(cls)

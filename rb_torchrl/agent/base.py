"""What both modules share: episodes as epochs, checkpoints, and the test of the greedy policy."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from PIL.Image import Image
from tensordict.nn import TensorDictModule

from rb_torchrl.agent import checkpoints, checks, recipes
from rb_torchrl.agent.episodes import Episode, Tally
from rb_torchrl.agent.evaluation import Act, play_episode
from rb_torchrl.agent.files import EpisodeFiles
from rb_torchrl.agent.monitor import Monitor
from rb_torchrl.agent.task import Task, base_of, offers, seed_env
from rb_torchrl.limits import any_size
from rb_torchrl.replay.samplers.base import BaseSampler
from rb_torchrl.replay.saving.migrations import FORMAT

# The diagnostics of learning are means over this many of the latest updates.
RECENT_UPDATES = 32
# A greedy policy may never end an episode of a task that has no time limit. It gets this many
# steps, or twice the longest episode of training if that is more.
TEST_STEPS = 10_000
# Keeps the seeds of test episodes apart from those of training.
TEST_SALT = 2**32 - 1


class AgentModule(LightningModule):
    """Epoch k is one call of `training_step`, and ends when every run has ended k episodes."""

    KIND: ClassVar[str]  #: Its name in a config and in a checkpoint.
    TAKES_MAX_STEPS: ClassVar[bool] = False
    task: Task
    memory: Any
    #: The episodes of each run that `trainer.test` plays.
    test_episodes = 10

    def __init__(self, runs: int, arguments: dict[str, Any], owner: type) -> None:
        super().__init__()
        maker = 'a task\'s class or a partial, such as partial(GymTask, id="CartPole-v1")'
        checks.require(callable(arguments["env"]), "env", arguments["env"], maker)
        self.automatic_optimization = False
        self.runs, self.tally = runs, Tally(runs)
        # Not `hparams`: LightningCLI would let those override the command line on resuming.
        self.recipe = recipes.describe(arguments, owner)
        #: Each is called as a run ends an episode, which may be epochs before the slowest does.
        self.episode_hooks: list[Callable[[Episode], None]] = []

    # What a subclass provides

    def advance(self, epoch: int) -> None:
        """Act and learn until every run has ended `epoch` episodes, or has diverged."""
        raise NotImplementedError

    def policy(self, run: int = 0) -> TensorDictModule:
        """A copy of a run's greedy policy, on the CPU, for the task's own observations."""
        raise NotImplementedError

    def structure(self) -> dict[str, Any]:
        """The settings that the saved state depends on. All others may change on resuming."""
        raise NotImplementedError

    def diagnostics(self, episode: int) -> dict[str, float]:
        """How run 0 has been learning, by tag."""
        raise NotImplementedError

    def pictures(self, episode: int) -> dict[str, Image]:
        return {}

    def greedy(self) -> Act:
        """The greedy policy of all of the task's copies."""
        policy = self.policy()
        return lambda current: policy(current.cpu())

    # Training

    @property
    def episodes(self) -> list[Episode]:
        """Every finished episode, by run and then by episode."""
        return [episode for ended in self.tally.by_run for episode in ended]

    @property
    def diverged(self) -> dict[int, int]:
        """The episode in which each run that was stopped had an error that was not finite."""
        return self.tally.diverged

    @property
    def sampler(self) -> BaseSampler | None:
        """The sampler, if batches are drawn and it is one of this package."""
        sampler = self.memory.sampler
        return sampler if self.memory.draws and isinstance(sampler, BaseSampler) else None

    def training_step(self, *_: Any) -> None:
        before = self.global_step
        self.advance(self.current_epoch + 1)
        if self.global_step == before:
            # No torch optimiser has stepped, and ModelCheckpoint saves only if that count moves.
            loop = self.trainer.fit_loop.epoch_loop
            loop.manual_optimization.optim_step_progress.increment_completed()
        if len(self.diverged) == self.runs:
            self.trainer.should_stop = True

    def setup(self, stage: str) -> None:
        if stage == "fit":
            checks.check_trainer(self.trainer, self.TAKES_MAX_STEPS)

    def train_dataloader(self) -> range:
        return range(1)

    def configure_callbacks(self) -> list[Callback]:
        trainer: Any = self.trainer
        if trainer.world_size == 1:  # Or a SLURM_PROCID in the environment silences the loggers.
            rank_zero_only.rank = 0  # type: ignore[attr-defined]
        wanted = [Monitor] * (not trainer.barebones) + [EpisodeFiles] * bool(trainer.loggers)
        present = trainer.callbacks
        return [kind() for kind in wanted if not any(isinstance(c, kind) for c in present)]

    # Testing

    def score(
        self, episodes: int, seed: int = 0, watch: Callable[[torch.Tensor], object] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The greedy policy's steps and returns, [runs, episodes]. Training can go on afterwards.

        A task that changes is held as it was in the last episode of training. `watch` is called
        before each step of each copy's first episode, with the copies that are still playing.
        """
        checks.require_counts(episodes=episodes)
        env, copies = self.task.env, self.task.env.batch_size.numel()
        most_steps = max([TEST_STEPS, *(2 * episode.steps for episode in self.episodes)])
        with torch.inference_mode(False), torch.no_grad():
            act, saved = self.greedy(), deepcopy(self.task.state_dict())
            try:
                if offers(env, "hold_changes"):
                    base_of(env).hold_changes()
                seed_env(env, self.task.seeds, TEST_SALT, seed)
                rounds = range(math.ceil(episodes * self.runs / copies))
                played = [play_episode(env, act, most_steps, None if n else watch) for n in rounds]
            finally:
                self._load_task(saved)
        steps, returns = (torch.cat(part).view(-1, self.runs) for part in zip(*played, strict=True))
        return steps.T[:, :episodes], returns.T[:, :episodes]

    def test_step(self, *_: Any) -> None:
        healthy = [run for run in range(self.runs) if run not in self.diverged]
        steps, returns = (part[healthy].mean().item() for part in self.score(self.test_episodes))
        self.log_dict({"test/steps": steps, "test/return": returns}, batch_size=1)

    def test_dataloader(self) -> range:
        return range(1)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["rb_torchrl"] = {
            "format": FORMAT,
            "module": self.KIND,
            "recipe": self.recipe,
            "structure": self.structure(),
            **{name: getattr(self, name).state_dict() for name in ("memory", "task", "tally")},
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer = self._trainer
        episodes = trainer.max_epochs if trainer and trainer.state.fn == TrainerFn.FITTING else None
        checkpoints.check_checkpoint(checkpoint, self, episodes)
        state = checkpoint["rb_torchrl"]
        # Lightning loads a checkpoint before it moves the module to its device.
        self.memory.open(trainer.strategy.root_device if trainer else self.device)
        self.memory.load_state_dict(state["memory"])
        self.tally.load_state_dict(state["tally"])
        self._load_task(state["task"])

    def _load_task(self, state: dict[str, Any]) -> None:
        self.task.load_state_dict(state)
        if not self.task.resumable:
            self.tally.abandon()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: checkpoints.Source,
        map_location: str | torch.device | None = None,
        *,
        strict: bool | None = None,
        weights_only: bool | None = None,
        trusted: Sequence[str] = (),
        **arguments: Any,
    ) -> Self:
        """The module that saved a checkpoint. No code from the file is run.

        Args:
            checkpoint_path: The file.
            map_location: The device for the networks. By default, the CPU.
            strict: Whether the file must hold every weight and no other.
            weights_only: Has no effect: the file is always read that way.
            trusted: Modules whose classes and functions the file may name, besides the safe ones.
            arguments: Arguments of the module, in place of the saved ones.
        """
        checkpoint = checkpoints.read_checkpoint(checkpoint_path)
        checkpoints.check_kind(checkpoint, cls.KIND)
        trusted = [trusted] if isinstance(trusted, str) else trusted
        saved = checkpoints.saved_arguments(checkpoint, checkpoint_path, cls, arguments, trusted)
        with any_size():
            module = cls(**saved | arguments)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=strict is not False)
        return module if map_location is None else module.to(map_location)

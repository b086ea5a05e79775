"""A LightningModule over an environment, a TorchRL loss and a replay buffer."""

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler, Writer
from torchrl.data.replay_buffers import Sampler
from torchrl.envs import EnvBase

from rb_torchrl.agent.arithmetic import flushed_denormals
from rb_torchrl.agent.base import RECENT_UPDATES, AgentModule
from rb_torchrl.agent.buffers import BufferFactory, build_buffer, build_sampler
from rb_torchrl.agent.checks import require, require_counts
from rb_torchrl.agent.off_policy.algorithm import Algorithm
from rb_torchrl.agent.off_policy.collector import Collector
from rb_torchrl.agent.off_policy.memory import Memory
from rb_torchrl.agent.off_policy.optimisation import MakeOptimizer, MakeScheduler, Optimisation
from rb_torchrl.agent.off_policy.randomness import Randomness
from rb_torchrl.limits import MOST_RUNS, require_room
from rb_torchrl.replay import RecencyPrioritizedSampler


class OffPolicyModule(AgentModule):
    """One run of any off-policy TorchRL loss. Epoch k ends with its k-th episode.

    In Python, `env`, `algorithm`, `buffer` and `optimizer` may also be given ready built, and
    `optimizer` may then be a list.

    Args:
        env: Makes the task, given the number of copies.
        algorithm: Makes the policy and its loss, given the task: SAC, TD3, DQN or your own.
        optimizer: Makes the optimiser, given the loss's parameters.
        scheduler: Makes a scheduler of the step size, which steps after each episode.
        sampler: Makes the sampler, given the capacity.
        writer: Makes the writer. By default it is the buffer's own.
        buffer: Makes the buffer, given storage, sampler and writer. Default: RecencyReplayBuffer.
        copies: The copies of the task that step together. All feed the one learner.
        seed: By default, the global seed.
        capacity: The transitions that are kept.
        batch_size: The transitions in an update.
        warm_up: The first transitions, in which actions are random and nothing is learned.
        replay_period: The steps of each copy between rounds of updates. Longer ones are faster.
        updates_per_step: The updates for each later transition. 0.25 is one for every fourth.
        max_grad_norm: Gradients are scaled down to this norm.
        compile: Whether the loss goes through `torch.compile`, or that function's options.
    """

    KIND, TAKES_MAX_STEPS = "off_policy", True
    task: Collector
    memory: Memory

    def __init__(
        self,
        env: Callable[[int], EnvBase],
        algorithm: Callable[[EnvBase], Algorithm],
        optimizer: MakeOptimizer = torch.optim.Adam,
        scheduler: MakeScheduler | None = None,
        sampler: Callable[[int], Sampler] = lambda capacity: RecencyPrioritizedSampler(
            capacity, alpha=0.5, beta=0.5
        ),
        writer: Callable[[], Writer] | None = None,
        buffer: BufferFactory | None = None,
        copies: int = 1,
        seed: int | None = None,
        capacity: int = 1_000_000,
        batch_size: int = 256,
        warm_up: int = 1000,
        replay_period: int = 1,
        updates_per_step: float = 1.0,
        max_grad_norm: float | None = None,
        compile: bool | dict[str, Any] = False,
    ) -> None:
        seed = torch.initial_seed() % 2**32 if seed is None else seed
        super().__init__(1, dict(locals()), OffPolicyModule)
        require_counts(copies=copies, capacity=capacity, batch_size=batch_size)
        require_counts(replay_period=replay_period)
        require(copies <= MOST_RUNS, "copies", copies, f"at most {MOST_RUNS:,}")
        for name, count in (("seed", seed), ("warm_up", warm_up)):
            require(0 <= count < 2**63, name, count, "a whole number from 0 up")
        for name, size in (
            ("updates_per_step", updates_per_step),
            ("max_grad_norm", max_grad_norm),
        ):
            require(size is None or 0 < size < math.inf, name, size, "finite and above 0")
        self.warm_up, self.replay_period = warm_up, replay_period
        self.updates_per_step = updates_per_step
        self.max_grad_norm, self.randomness = max_grad_norm, Randomness(seed)

        with self.randomness.use(self.device):
            task: EnvBase = env if isinstance(env, EnvBase) else env(copies)
            built = task.batch_size.numel()
            require(copies in (1, built), "copies", copies, f"{built}, as the env's batch size")
            self.task = Collector(task, np.random.SeedSequence(seed).generate_state(built).tolist())
            self.algorithm = algorithm if isinstance(algorithm, Algorithm) else algorithm(task)
        self.optimisation = Optimisation(self.algorithm.loss, optimizer, scheduler)
        replay: Any = buffer
        if isinstance(replay, ReplayBuffer):
            if writer or "sampler" in (*self.recipe["arguments"], *self.recipe["missing"]):
                raise ValueError("sampler and writer must be left out when buffer is ready built")
        else:
            require_room(1, capacity, batch_size, self.task.observation_bytes)
            storage = LazyTensorStorage(capacity)
            replay = build_buffer(
                buffer, storage, build_sampler(sampler, capacity), writer and writer()
            )
            replay.set_rng(torch.default_generator)  # Or TorchRL's samplers draw from NumPy.
        self.memory = Memory(replay, batch_size)
        if isinstance(replay.sampler, SliceSampler):
            require(
                built == 1, "copies", built, "1 for a slice sampler, whose steps must be in a row"
            )
        if self.algorithm.weight_key is None and getattr(replay.sampler, "beta", None):
            name = type(self.algorithm.loss).__name__
            warnings.warn(f"{name} takes no importance weights; set beta to 0", stacklevel=2)

        self.evaluate = self.algorithm.evaluate
        if compile is not False:
            self.evaluate = torch.compile(self.evaluate, **({} if compile is True else compile))
        self._first_scalars = _scalar_buffers(self)
        self._recent: deque[tuple[dict[str, Tensor], Any, Any]] = deque(maxlen=RECENT_UPDATES)

    def advance(self, epoch: int) -> None:
        """Act and learn until an episode has ended. Copies that end together wait their turn."""
        task, memory = self.task, self.memory
        with self.randomness.use(self.device), flushed_denormals():
            if memory.unranked:
                with torch.no_grad():
                    memory.rank(lambda batch: self.algorithm.evaluate(batch)[1])
            while len(self.tally.short_of(epoch)) and not task.ended:
                done = self._updates_due()
                if (random := math.ceil((self.warm_up - task.transitions) / len(task.seeds))) > 0:
                    rows = task.collect(min(random, self.replay_period), None, self.device)
                else:
                    rows = task.collect(self.replay_period, self.algorithm.explore, self.device)
                memory.write(rows)
                if not all(self._learn() for _ in range(self._updates_due() - done)):
                    self.tally.stop(np.array([0]))
        if len(self.tally.short_of(epoch)):
            episode = self.tally.add(0, *task.ended.popleft())
            for hook in self.episode_hooks:
                hook(episode)
            self.optimisation.schedule(self.tally.by_run[0])

    def _learn(self) -> bool:
        """One update. It is left out, and False is returned, if its loss is not finite."""
        batch, weights = self.memory.sample()
        if weights is not None and self.algorithm.weight_key is not None:
            batch.set(self.algorithm.weight_key, weights)  # The loss weighs each row by it.
        outputs, priorities = self.evaluate(batch)
        loss = sum(term for name, term in outputs.items() if name.startswith("loss"))
        if not math.isfinite(loss.item()):  # type: ignore[union-attr]
            return False
        self.manual_backward(loss)  # type: ignore[arg-type]
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.optimisation.weights, self.max_grad_norm)
        for optimizer in self._steppers:
            optimizer.step()
            optimizer.zero_grad()
        self.algorithm.finish_update()
        self.memory.prioritise(priorities)
        scalars = {name: value.detach() for name, value in outputs.items() if not value.ndim}
        self._recent.append((scalars, priorities, weights))
        return True

    def _updates_due(self) -> int:
        return math.floor(max(self.task.transitions - self.warm_up, 0) * self.updates_per_step)

    def policy(self, run: int = 0) -> TensorDictModule:
        require(run == 0, "run", run, "0, since this module trains one run")
        return self.algorithm.greedy(self.task.env)

    def diagnostics(self, episode: int) -> dict[str, float]:
        values, least = defaultdict(list), math.inf
        for scalars, priorities, weights in self._recent:
            for name, value in scalars.items():
                values[f"learning/{name}"].append(value.item())
            if priorities is not None:
                values["learning/td_error"].append(priorities.mean().item())
            if weights is not None:
                values["replay/importance_weight"].append(weights.mean().item())
                least = min(least, weights.min().item())
        means = {tag: fmean(numbers) for tag, numbers in values.items()}
        if terms := [mean for tag, mean in means.items() if tag.startswith("learning/loss")]:
            means["learning/loss"] = sum(terms)
        if least < math.inf:
            means["replay/importance_weight_min"] = least
        if self.algorithm.epsilon is not None:
            means["learning/epsilon"] = self.algorithm.epsilon
        return means | {"learning/lr": float(self.optimisation.optimizers[0].param_groups[0]["lr"])}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.memory.open(self.trainer.strategy.root_device)

    def configure_optimizers(self) -> Any:
        self.optimisation.load()
        return self.optimisation.optimizers, self.optimisation.schedulers

    def on_train_start(self) -> None:
        self.memory.open(self.device)
        # Lightning's wrappers count `global_step`, and call the callbacks' hooks.
        wrapped = self.optimizers()
        self._steppers: list[Any] = wrapped if isinstance(wrapped, list) else [wrapped]

    def structure(self) -> dict[str, Any]:
        return {
            "model.seed (or seed_everything)": self.randomness.seed,
            "model.env": type(self.task.env).__name__,
            "model.copies": len(self.task.seeds),
            "model.algorithm": type(self.algorithm.loss).__name__,
            "the shapes of model.algorithm's weights": [tuple(w.shape) for w in self.parameters()],
            "model.optimizer": [type(each).__name__ for each in self.optimisation.optimizers],
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["rb_torchrl"]["randomness"] = dict(self.randomness.states)
        checkpoint["rb_torchrl"]["first_scalars"] = self._first_scalars

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint["rb_torchrl"]
        self.randomness.states = dict(state["randomness"])
        # TorchRL keeps settings such as gamma among the weights. A changed one must not come back.
        for name, value in self._first_scalars.items():
            if value != state["first_scalars"].get(name, value):
                checkpoint["state_dict"][name] = torch.tensor(value)
        # Nor must the saved step sizes, so Lightning is left nothing to restore.
        self.optimisation.load(checkpoint.get("optimizer_states"))
        self.optimisation.schedule(self.tally.by_run[0])
        checkpoint["optimizer_states"], checkpoint["lr_schedulers"] = [], []


def _scalar_buffers(module: torch.nn.Module) -> dict[str, float]:
    saved = module.state_dict()
    return {
        name: buffer.item()
        for name, buffer in module.named_buffers(remove_duplicate=False)
        if name in saved and not buffer.ndim
    }

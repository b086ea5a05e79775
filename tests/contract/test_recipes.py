"""The recipes that the manual gives in words, as whole programs."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import HERReplayBuffer, LazyTensorStorage, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler

HYDRA_CONFIG = """
defaults:
  - trainer: dqn
  - collector@trainer.collector: sync
  - env@trainer.collector.create_env_fn: gym
  - model@trainer.value_network: qvalue
  - network@trainer.value_network.network: mlp
  - loss@trainer.loss_module: dqn
  - optimizer@trainer.optimizer: adam
  - target_net_updater@trainer.target_net_updater: soft
  - replay_buffer@trainer.replay_buffer: tensordict
  - storage@trainer.replay_buffer.storage: lazy_tensor
  - sampler@trainer.replay_buffer.sampler: prioritized
  - _self_
trainer:
  collector: {_partial_: true, frames_per_batch: 200, create_env_fn: {env_name: CartPole-v1}}
  value_network: {action_space: one_hot, network: {in_features: 4, out_features: 2}}
  loss_module: {_partial_: true, action_space: one_hot}
  target_net_updater: {_partial_: true}
  replay_buffer:
    batch_size: 32
    storage: {max_size: 1000, ndim: 1}
    sampler: {max_capacity: 1000, alpha: 0.6, beta: 0.4}
  total_frames: 600
  optim_steps_per_batch: 2
  logger: null
  save_trainer_file: null
  progress_bar: false
  enable_logging: false
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def team_steps(gains):
    """Three agents move in a plane, each with a motor of its own."""
    place, push = torch.randn(2, 250, 3, 2)
    moved = place + torch.tensor(gains)[:, None] * push
    reward = -moved.norm(dim=-1, keepdim=True)
    agents = TensorDict(observation=place, action=push, batch_size=[250, 3])
    after = TensorDict(observation=moved, reward=reward, batch_size=[250, 3])
    return TensorDict(agents=agents, next={"agents": after}, batch_size=250)


def test_several_agents():
    sampler = RecencyPrioritizedSampler(4000, alpha=1.0, beta=0.4, reduction="mean")
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4000), sampler=sampler, batch_size=32)
    for _ in range(10):
        buffer.extend(team_steps([1, 1, 1]))
    batch = buffer.sample()
    batch["td_error"] = torch.tensor([[1.0], [2.0], [6.0]]).expand(32, 3, 1)  # One for each agent.
    buffer.update_tensordict_priority(batch)

    chances = sampler.probabilities()[:2500]
    assert round(float(chances.max() / chances.min()), 3) == 3
    assert "causes=[('agents', 'observation'), ('agents', 'action')]" in repr(sampler)
    assert not sampler.changes()

    for _ in range(2):
        buffer.extend(team_steps([1, 1, -1]))  # The third agent's motor is reversed.
    assert sampler.changes()[0].variable // 2 == 2
    assert sampler.probabilities()[:2500].sum() < 0.2


def reached(steps):
    miss = steps["next", "achieved_goal"] - steps["desired_goal"]
    return (miss.norm(dim=-1, keepdim=True) < 0.1).float()


def walks(hindsight):
    """Ten random walks of 25 steps. In hindsight, each one's goal is where it ended."""
    action = torch.randn(10, 25, 2)
    place = torch.randn(10, 1, 2) + 0.05 * action.cumsum(1)
    goal = (place[:, -1:] if hindsight else torch.randn(10, 1, 2)).expand(10, 25, 2)
    done = (torch.arange(25) == 24).expand(10, 25)[..., None]
    now = {"achieved_goal": place - 0.05 * action, "desired_goal": goal, "action": action}
    after = {"achieved_goal": place, "desired_goal": goal, "done": done}
    steps = TensorDict(**now, next=after, batch_size=[10, 25]).reshape(-1)
    return steps.set(("next", "reward"), reached(steps))


def test_goals_and_hindsight():
    sampler = RecencyPrioritizedSampler(5000, alpha=0.6, beta=0.4)
    buffer = HERReplayBuffer(reached, storage=LazyTensorStorage(5000), sampler=sampler)
    for _ in range(10):
        buffer.extend(walks(hindsight=False))
    assert (
        buffer["next", "reward"].mean() < 0.02 < 0.2 < buffer.sample(256)["next", "reward"].mean()
    )

    for _ in range(10):
        buffer.extend(walks(hindsight=True))
    assert buffer["next", "reward"][2500:].mean() > 0.1
    assert "causes=['achieved_goal', 'desired_goal', 'action']" in repr(sampler)
    assert not sampler.changes()
    assert sampler.stats()["faded"] == 0


def test_a_hydra_trainer(tmp_path):
    hydra = pytest.importorskip("hydra")
    pytest.importorskip("torchrl.trainers.algorithms.configs")  # It registers the config groups.
    (tmp_path / "dqn.yaml").write_text(HYDRA_CONFIG)
    overrides = [
        "trainer.replay_buffer.sampler._target_=rb_torchrl.RecencyPrioritizedSampler",
        "+trainer.replay_buffer.sampler.importance=full",
    ]
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        trainer = hydra.utils.instantiate(hydra.compose("dqn", overrides).trainer)
    trainer.train()

    sampler = trainer.replay_buffer.sampler
    assert sampler.stats()["effective_sample_size"] < 599 < sampler.stats()["rows"]
    assert "causes=['observation', 'action']" in repr(sampler)
    assert not sampler.changes()

"""DQN on CartPole, from TorchRL's own parts but for the sampler.

python examples/dqn_cartpole.py --seed 0 --sampler recency
tensorboard --logdir logs/dqn_cartpole
"""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from jsonargparse import auto_cli
from tensordict.nn import TensorDictSequential
from torch.utils.tensorboard import SummaryWriter
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, PrioritizedSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from rb_torchrl import RecencyPrioritizedSampler

FRAMES_PER_BATCH, UPDATES_PER_BATCH, WARM_UP = 100, 30, 500


def main(
    seed: int = 0,
    frames: int = 8000,
    sampler: Literal["recency", "stock"] = "recency",
    log_dir: str = "logs/dqn_cartpole",
) -> list[float]:
    """Train, and return each episode's return.

    Args:
        seed: Seeds the task, the network and the draws.
        frames: How many steps to take.
        sampler: This package's sampler, or TorchRL's PrioritizedSampler.
        log_dir: Where TensorBoard's events go.
    """
    torch.manual_seed(seed)
    np.random.seed(seed)  # TorchRL's sampler draws from NumPy.
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    env.set_seed(seed)

    kind = RecencyPrioritizedSampler if sampler == "recency" else PrioritizedSampler  # The swap.
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(frames), sampler=kind(frames, alpha=0.5, beta=0.5), batch_size=128
    )

    network = MLP(4, 2, num_cells=[128, 128], activation_class=torch.nn.ReLU)
    actor = QValueActor(network, spec=env.action_spec)
    explore = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=2000)
    loss = DQNLoss(actor, action_space=env.action_spec, double_dqn=True)
    loss.make_value_estimator(gamma=0.99)
    target = SoftUpdate(loss, tau=0.05)
    optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3, fused=True)
    collector = Collector(
        env,
        TensorDictSequential(actor, explore),
        frames_per_batch=FRAMES_PER_BATCH,
        total_frames=frames,
        auto_register_policy_transforms=False,
    )

    returns, score = [], 0.0
    with SummaryWriter(Path(log_dir, f"{sampler}_{seed}")) as board:
        for steps in collector:
            buffer.extend(steps.select("observation", "action", "next"))
            explore.step(len(steps))
            for _ in range(UPDATES_PER_BATCH if len(buffer) >= WARM_UP else 0):
                batch = buffer.sample()
                optimizer.zero_grad()
                loss(batch)["loss"].backward()
                optimizer.step()
                target.step()
                buffer.update_tensordict_priority(batch)

            for reward, done in zip(steps["next", "reward"], steps["next", "done"], strict=True):
                score += reward.item()
                if done:
                    board.add_scalar("episode/return", score, buffer.write_count)
                    returns.append(score)
                    score = 0.0
            if sampler == "recency":
                for name, value in buffer.sampler.stats().items():
                    board.add_scalar(f"replay/{name}", value, buffer.write_count)
    collector.shutdown()
    return returns


if __name__ == "__main__":
    torch.set_num_threads(1)  # More only slow a network this small.
    print("Last returns:", auto_cli(main)[-10:])

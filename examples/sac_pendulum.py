"""SAC on Pendulum, from TorchRL's own parts but for the sampler.

python examples/sac_pendulum.py --seed 0 --sampler recency
tensorboard --logdir logs/sac_pendulum
"""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from jsonargparse import auto_cli
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch.utils.tensorboard import SummaryWriter
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, PrioritizedSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

from rb_torchrl import RecencyPrioritizedSampler

EPISODE, UPDATES_PER_EPISODE, WARM_UP = 200, 120, 600


def main(
    seed: int = 0,
    frames: int = 5000,
    sampler: Literal["recency", "stock"] = "recency",
    log_dir: str = "logs/sac_pendulum",
) -> list[float]:
    """Train, and return each episode's return.

    Args:
        seed: Seeds the task, the networks and the draws.
        frames: How many steps to take; an episode has 200.
        sampler: This package's sampler, or TorchRL's PrioritizedSampler.
        log_dir: Where TensorBoard's events go.
    """
    torch.manual_seed(seed)
    np.random.seed(seed)  # TorchRL's sampler draws from NumPy.
    env = GymEnv("Pendulum-v1")
    env.set_seed(seed)

    kind = RecencyPrioritizedSampler if sampler == "recency" else PrioritizedSampler  # The swap.
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(frames), sampler=kind(frames, alpha=0.5, beta=0.5), batch_size=256
    )

    policy = MLP(3, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    value = MLP(4, 1, num_cells=[64, 64], activation_class=torch.nn.ReLU)
    policy.append(NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(policy, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        default_interaction_type=InteractionType.RANDOM,
    )
    loss = SACLoss(actor, ValueOperator(value, ["observation", "action"]), alpha_init=0.02)
    loss.make_value_estimator(gamma=0.98)
    target = SoftUpdate(loss, tau=0.1)
    optimizer = torch.optim.Adam(loss.parameters(), lr=5e-3, fused=True)
    collector = Collector(
        env,
        actor,
        frames_per_batch=EPISODE,
        total_frames=frames,
        auto_register_policy_transforms=False,
    )

    returns = []
    with SummaryWriter(Path(log_dir, f"{sampler}_{seed}")) as board:
        for steps in collector:
            returns.append(steps["next", "reward"].sum().item())
            steps["next", "reward"] /= 10  # Small values are learned sooner.
            buffer.extend(steps.select("observation", "action", "next"))
            for _ in range(UPDATES_PER_EPISODE if len(buffer) >= WARM_UP else 0):
                batch = buffer.sample()
                losses = loss(batch)
                optimizer.zero_grad()
                (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_alpha"]).backward()
                optimizer.step()
                target.step()
                buffer.update_tensordict_priority(batch)

            board.add_scalar("episode/return", returns[-1], buffer.write_count)
            if sampler == "recency":
                for name, number in buffer.sampler.stats().items():
                    board.add_scalar(f"replay/{name}", number, buffer.write_count)
    collector.shutdown()
    return returns


if __name__ == "__main__":
    torch.set_num_threads(1)  # More only slow networks this small.
    print("Last returns:", [round(value) for value in auto_cli(main)[-10:]])

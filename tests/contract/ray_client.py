"""Run as a script, with the address of a Ray on loopback and a folder to save in."""

import sys
from functools import partial

import ray
import torch
from torchrl.data import LazyTensorStorage, RayReplayBuffer, TensorDictReplayBuffer

from rb_torchrl import RecencyPrioritizedSampler, RecencyReplayBuffer
from tests.contract.parts import ALPHA, BETA, TAU, Model, exercise, new_sampler, rows


class Remote:
    """Reads the actor's sampler through its saved state."""

    def __init__(self, buffer, key):
        self.buffer, self.key = buffer, key

    def __getattr__(self, name):
        sampler = RecencyPrioritizedSampler(8, 0, 0)
        sampler.load_state_dict(self.buffer.state_dict()[self.key])
        return getattr(sampler, name)


def check(key, folder, **options):
    storage, model = partial(LazyTensorStorage, 8), Model()
    buffer = RayReplayBuffer(storage=storage, remote_config={"num_cpus": 1}, **options)
    sampler = Remote(buffer, key)
    exercise(buffer, model, sampler=sampler)

    batch = buffer.client().sample(4).set("td_error", torch.rand(4))
    buffer.update_tensordict_priority(batch)
    model.draw(batch["index"])
    model.update(batch["index"], batch["td_error"])
    buffer.dumps(folder)
    buffer.extend(rows([9, 9]))
    buffer.loads(folder)
    exercise(buffer, model, sampler=sampler)
    return buffer


if __name__ == "__main__":
    address, folder = sys.argv[1:]
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray would look beyond loopback"
    with ray.init(address=address, logging_level="ERROR"):
        stock = {"replay_buffer_cls": TensorDictReplayBuffer, "sampler": new_sampler()}
        check("_sampler", f"{folder}/stock", **stock).close()
        ours = {"replay_buffer_cls": RecencyReplayBuffer, "alpha": ALPHA, "beta": BETA, "tau": TAU}
        buffer = check("sampler", f"{folder}/ours", **ours)
        assert buffer.client().sampler_stats()["rows"] == 8
        buffer.close()

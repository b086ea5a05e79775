import os

# Ray reads these when TorchRL imports it. They keep it on loopback, and quiet.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import pytest
import torch
from hypothesis import HealthCheck, settings

from rb_torchrl.replay import RecencyPrioritizedSampler
from rb_torchrl.replay.stores.dense import DenseStore

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
torch.set_num_threads(1)

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def pytest_collection_modifyitems(items):
    """The sweeps' tests are by far the longest. Run last, they would leave a worker idle."""
    items.sort(key=lambda item: item.path.name != "test_sweep.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


class DenseSampler(RecencyPrioritizedSampler):
    """The store that serves CUDA, on any device."""

    def new_store(self, capacity, rule, device):
        return DenseStore(capacity, rule, self.max_within_buffer, device)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["tree", "dense", CUDA])
def make_sampler(request):
    """Builds samplers with each store. Their storage belongs on `make_sampler.device`."""

    def make(*args, **kwargs):
        kind = DenseSampler if request.param == "dense" else RecencyPrioritizedSampler
        return kind(*args, **kwargs)

    make.device = torch.device("cuda" if request.param == "cuda" else "cpu")
    return make

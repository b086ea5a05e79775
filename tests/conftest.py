import os
from functools import partial

# Ray reads these when TorchRL imports it. They keep it on loopback, and quiet.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import pytest
import torch
from hypothesis import HealthCheck, settings

from rb_torchrl.replay import RecencyPrioritizedSampler
from tests.pretend_gpu import PretendGpu

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")
torch.set_num_threads(1)

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)


def pytest_collection_modifyitems(items):
    """The sweeps' tests are by far the longest. Run last, they would leave a worker idle."""
    items.sort(key=lambda item: item.path.name != "test_sweep.py")


@pytest.fixture(autouse=True)
def gpu(request):
    """Tests that are marked `cuda` run on a pretend GPU where there is no real one."""
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        if request.node.get_closest_marker("slow_to_pretend"):
            pytest.skip("needs a GPU")
        with PretendGpu() as pretend:
            yield pretend
    else:
        yield None


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["cpu", CUDA])
def make_sampler(request):
    """Builds samplers, whose storage belongs on `make_sampler.device`."""
    make = partial(RecencyPrioritizedSampler)
    make.device = torch.device(request.param)
    return make

import math
import runpy
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLES = Path(__file__).parents[1] / "examples"
pytest.importorskip("gymnasium")


@pytest.mark.parametrize("sampler", ["recency", "stock"])
@pytest.mark.parametrize("example", ["dqn_cartpole", "sac_pendulum"])
def test_an_example_trains_and_logs(example, sampler, tmp_path):
    if sampler == "stock":
        pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    main = runpy.run_path(str(EXAMPLES / f"{example}.py"))["main"]
    returns = main(seed=3, frames=600, sampler=sampler, log_dir=str(tmp_path))

    events = EventAccumulator(str(tmp_path / f"{sampler}_3")).Reload()
    assert len(returns) >= 3
    assert all(map(math.isfinite, returns))
    assert [event.value for event in events.Scalars("episode/return")] == pytest.approx(returns)
    if sampler == "recency":
        assert events.Scalars("replay/rows")[-1].value == 600
        # Until priorities are updated, every row is equally likely.
        assert 1 < events.Scalars("replay/effective_sample_size")[-1].value < 590

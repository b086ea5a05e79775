"""The slice sampler against a naive reference, and against TorchRL's own."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from scipy.stats import chisquare
from tensordict import TensorDict
from torchrl.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    PrioritizedReplayBuffer,
    PrioritizedSliceSampler,
    SliceSampler,
    TensorDictMaxValueWriter,
    TensorStorage,
)
from torchrl.data.replay_buffers import Sequence
from torchrl.envs import CatFrames

from rb_torchrl import RecencyPrioritizedSliceSampler, RecencyWriter
from tests.contract.parts import ALPHA, BETA, EPS, TAU, new_buffer, new_sampler, numbers, rows
from tests.contract.test_saving import every_route

both_buffers = pytest.mark.parametrize("kind", ["tensordict", "recency"])


def slices(capacity, make=RecencyPrioritizedSliceSampler, **options):
    return make(capacity, ALPHA, BETA, **options)


def steps(done, episode, first_time=0):
    """Rows of shape [..., time]. Each has its time, and is in one of three groups."""
    done = torch.as_tensor(done)
    time = (torch.arange(done.shape[-1]) + first_time).expand(done.shape)
    data = rows(time % 3, time=time, episode=torch.as_tensor(episode))
    data["is_init"] = torch.zeros_like(done)[..., None]
    data["next"].update(
        {"done": done[..., None], "terminated": (done & (time % 2 == 0))[..., None]}
    )
    return data


def episodes(lengths, envs=None):
    episode = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    data = steps(episode.diff(append=episode[-1:] + 1) > 0, episode)
    return data if envs is None else torch.stack([data.clone() for _ in range(envs)])


class Machine(RuleBasedStateMachine):
    """The reference keeps each slot's episode and time, and looks for every start anew."""

    @initialize(
        kind=st.sampled_from(["tensordict", "recency"]),
        times=st.sampled_from([1, 4, 9, 23]),
        envs=st.sampled_from([1, 1, 3]),
        length=st.sampled_from([1, 2, 3, 5]),
        size=st.sampled_from(["slice_len", "num_slices"]),
        key=st.sampled_from([{"traj_key": "episode"}, {"end_key": ("next", "done")}]),
        strict=st.booleans(),
        span=st.sampled_from([False, False, True, 1]),
        tau=st.sampled_from([TAU, "auto"]),
        min_weight=st.sampled_from([0, 0.4]),
    )
    def build(self, kind, times, envs, length, size, key, strict, span, tau, min_weight):
        times += envs > 1
        self.length, self.span = length + (span is not True and span), span
        options = {size: self.length if size == "slice_len" else 4, "strict_length": strict} | key
        options |= {"span": (0, span), "tau": tau, "min_weight": min_weight}
        options |= {"similarity": "none" if tau == "auto" else "exact"}
        self.make = lambda: new_buffer(
            kind,
            storage=LazyTensorStorage(times * envs, ndim=1 + (envs > 1), device=self.device),
            sampler=slices(times * envs, **options),
        )
        self.buffer, self.shape, self.resizes = self.make(), (times, envs), size == "num_slices"
        self.strict, self.tau, self.floor = strict, tau, min_weight
        self.time, self.episode = np.full((2, times, envs), -1)
        self.priority, self.count = np.zeros((2, times, envs))
        self.now, self.largest, self.current = 0, 1.0, np.arange(envs) * 1000

    @rule(seed=st.integers(0, 99), count=st.integers(1, 12), rate=st.sampled_from([0, 0.2, 0.6]))
    def write(self, seed, count, rate):
        times, envs = self.shape
        count += envs > 1  # TorchRL's buffer cannot take one step of several environments.
        done = np.random.default_rng(seed).random((envs, min(count, times))) < rate
        episode = self.current[:, None] + done.cumsum(1) - done
        data = steps(done, episode, self.now)
        if envs > 1:
            self.buffer.extend(data)
        else:
            self.buffer.add(data[0, 0]) if count == 1 else self.buffer.extend(data[0])
        for column in episode.T:
            at = self.now % times
            self.time[at], self.episode[at], self.priority[at] = self.now, column, self.largest
            self.count[at], self.now = 0, self.now + 1
        self.current = self.current + done.sum(1)

    def slice_from(self, at, env):
        """The slots of the slice that starts there, or None if none may."""
        times, envs = self.shape

        def is_on(step):
            there = (at + step) % times, env
            same = self.episode[there] == self.episode[at, env]
            return same and 0 <= self.time[there] == self.time[at, env] + step

        found = next((step for step in range(self.length) if not is_on(step)), self.length)
        needed = min(2, self.length) if self.span is True else self.length - self.span
        if found >= needed or (found and not self.strict and not is_on(-1)):
            return [(at + step) % times * envs + env for step in range(found)]
        return None

    def chances(self):
        allowed = [self.slice_from(*place) is not None for place in np.ndindex(self.shape)]
        decay = self.count * (0 if self.tau == "auto" else self.tau)
        weights = np.maximum(np.exp(-decay) * (self.priority + EPS) ** ALPHA, self.floor)
        weights = weights.ravel() * allowed
        return weights / max(weights.sum(), 1e-300)

    @precondition(lambda self: self.now)
    @rule(seed=st.integers(0, 99), longer=st.booleans())
    def draw_and_update(self, seed, longer):
        self.length += longer and self.resizes and self.length < 7
        if not self.chances().any():
            assert not self.buffer.can_sample(4 * self.length)
            with pytest.raises(RuntimeError, match="long enough"):
                self.buffer.sample(4 * self.length)
            return
        batch = self.buffer.sample(4 * self.length).cpu()
        slots = numbers(
            batch["index"] @ torch.tensor([self.shape[1], 1][-batch["index"].shape[1] :])
        )
        firsts = np.flatnonzero(numbers(batch["is_init"]))
        parts = np.split(slots, firsts[1:])
        assert [part.tolist() for part in parts] == [
            self.slice_from(*divmod(part[0], self.shape[1])) for part in parts
        ]
        assert len(parts) == 4
        assert np.flatnonzero(numbers(batch["next", "truncated"])).tolist() == [
            *(firsts[1:] - 1),
            len(slots) - 1,
        ]
        np.testing.assert_array_equal(batch["time"], self.time.flat[slots])
        weights = (
            np.maximum((self.priority.flat[slots[firsts]] + EPS) ** ALPHA, self.floor) ** -BETA
        )
        expected = np.repeat(weights / weights.max(), list(map(len, parts)))
        np.testing.assert_allclose(batch["priority_weight"], expected, 1e-5)
        for slot in slots:
            alike = self.time % 3 == self.time.flat[slot] % 3
            own = np.arange(self.time.size).reshape(self.shape) == slot
            self.count += own if self.tau == "auto" else alike & (self.time >= 0)
        errors = np.random.default_rng(seed).random(self.time.size, np.float32)[slots] * 3
        self.buffer.update_tensordict_priority(batch.set("td_error", torch.tensor(errors)))
        self.priority.flat[slots], self.largest = errors, max(self.largest, errors.max())

    @precondition(lambda self: self.now and self.shape[1] == 1)
    @rule(number=st.integers(0, 99))
    def mark_a_row_as_new(self, number):
        at = number % min(self.now, self.shape[0])
        self.buffer.mark_update(torch.tensor([at]))
        self.priority[at], self.count[at] = self.largest, 0

    @precondition(lambda self: self.now and hasattr(self.buffer, "sampler_stats"))
    @rule()
    def save_and_load(self):
        state, self.buffer = self.buffer.state_dict(), self.make()
        self.buffer.load_state_dict(state)

    @invariant()
    def starts_follow_the_rule(self):
        sampler, chances = self.buffer.sampler, self.chances()
        starts = sampler.count_starts(self.buffer.storage, 4 * self.length)
        assert starts == np.count_nonzero(chances)
        np.testing.assert_allclose(sampler.probabilities().cpu(), chances, 1e-5)
        np.testing.assert_array_equal(sampler.counts().cpu(), self.count.ravel())


def test_any_sequence_of_operations_follows_the_reference(device):
    machine, examples = (
        type("Machine", (Machine,), {"device": device}),
        90 if device.type == "cpu" else 12,
    )
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=20)
    )


@pytest.mark.parametrize("options", [{}, {"tau": TAU}, {"tau": TAU, "min_weight": 0.8}])
def test_starts_pass_a_chi_square_test(options):
    buffer = new_buffer(capacity=100, sampler=slices(100, slice_len=4, **options))
    buffer.extend(episodes([30, 3, 4, 41, 9, 2, 40])[:90])
    buffer.extend(episodes([30, 3, 4, 41, 9, 2, 40])[90:])
    buffer.update_priority(torch.arange(100), torch.linspace(0.2, 2, 100))
    buffer.sample(8)
    with buffer.sampler.frozen():
        starts = buffer.sample(200_000)["index"][::4, 0].bincount(minlength=100).numpy()
    chances = buffer.sampler.probabilities().numpy()
    assert np.count_nonzero(chances) == 1 + 38 + 6 + 37
    assert not starts[chances == 0].any()
    assert chisquare(starts[chances > 0], 50_000 * chances[chances > 0]).pvalue > 1e-3
    assert chisquare(starts[chances > 0]).pvalue < 1e-9


def test_it_takes_the_stock_samplers_arguments():
    ours, stock = (
        [(p.name, p.default, p.kind) for p in inspect.signature(kind.__init__).parameters.values()]
        for kind in (RecencyPrioritizedSliceSampler, PrioritizedSliceSampler)
    )
    assert ours[: len(stock)] == stock
    sampler = slices(8, slice_len=2, eps=None, reduction=None)
    assert (sampler.eps, sampler.reduction) == (EPS, "max")
    assert isinstance(sampler, SliceSampler)


def seen(buffer):
    """Each different slice that a buffer gives, with all that the batch says of it."""
    batch, info = buffer.sample(1800, return_info=True)
    batch = batch.exclude("write_stamp")
    ends = batch["next", "truncated"].flatten().nonzero().flatten().add(1).tolist()
    table = torch.cat(
        [v.reshape(len(batch), -1).float() for _, v in sorted(batch.items(True, True), key=str)], 1
    )
    form = {key: (value.shape[1:], value.dtype) for key, value in batch.items(True, True)}
    found = {tuple(part.flatten().tolist()) for part in table.tensor_split(ends[:-1])}
    return found, form, info.keys() - {"write_stamp"}, len(info["index"])


@both_buffers
@pytest.mark.parametrize("envs", [None, 2])
@pytest.mark.parametrize("capacity", [40, 17])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"end_keys": [("next", "terminated"), ("next", "done"), "absent"]},
        {"traj_key": "episode", "strict_length": False, "init_key": None},
        {"span": (0, True)},
        {"span": (0, 1)},
    ],
    ids=str,
)
def test_the_slices_keys_and_flags_are_the_stock_samplers(kind, envs, capacity, options):
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    found, size = [], capacity * (envs or 1)
    for make, own in (
        (PrioritizedSliceSampler, "tensordict"),
        (RecencyPrioritizedSliceSampler, kind),
    ):
        storage = LazyTensorStorage(size, ndim=2 if envs else 1)
        buffer = new_buffer(
            own, storage=storage, sampler=slices(size, make, slice_len=3, **options)
        )
        for part in episodes([5, 2, 1, 7, 3, 6], envs).split(5, -1):
            buffer.extend(part)
        found.append(seen(buffer))
    assert found[0] == found[1]


@both_buffers
@pytest.mark.parametrize("storage", [LazyMemmapStorage, LazyStackStorage])
def test_other_storages(kind, storage):
    buffer = new_buffer(kind, storage=storage(20), sampler=slices(20, slice_len=3))
    buffer.extend(episodes([4, 2, 3]))
    assert set(buffer.sample(90)["time"][::3].tolist()) == {0, 1, 6}


@pytest.mark.parametrize("argument", ["ends", "trajectories"])
def test_episodes_that_are_given_for_a_fixed_data_set(argument):
    data = episodes([4, 2, 3])
    given = {"ends": data["next", "done"][:, 0], "trajectories": data["episode"]}[argument]
    sampler = slices(9, num_slices=30, cache_values=True, **{argument: given})
    buffer = new_buffer(storage=TensorStorage(data.exclude("episode", "next")), sampler=sampler)
    assert set(buffer.sample(90)["time"][::3].tolist()) == {0, 1, 6}


@every_route
@both_buffers
@pytest.mark.parametrize("tau", ["auto", TAU])
def test_a_saved_buffer_goes_on_as_its_twin(route, kind, tau, tmp_path):
    def build():
        return new_buffer(kind, 30, sampler=slices(30, slice_len=3, tau=tau))

    def run(buffer, parts):
        drawn = []
        for part in parts:
            buffer.extend(part.clone())
            batch = buffer.sample(12)
            buffer.update_tensordict_priority(batch.set("td_error", batch["time"] % 4 + 0.5))
            drawn += batch["time"].tolist()
        return drawn

    parts, buffer, twin = episodes([9, 2, 14, 30, 5, 20]).split(8), build(), build()
    run(buffer, parts[:6]), run(twin, parts[:6])
    assert run(route(buffer, build, tmp_path), parts[6:]) == run(twin, parts[6:])


def test_the_cursor_is_followed_by_a_sampler_that_hears_of_writes_late():
    sampler, storage = slices(10, slice_len=3), LazyTensorStorage(10)
    buffer = PrioritizedReplayBuffer(alpha=1, beta=1, storage=storage, sampler=sampler, sync=False)
    for part in episodes([99]).split([10, 14, 13, 62])[:3]:
        [buffer.extend(piece) for piece in part.split(5)]
        assert (buffer.sample(300)["time"].view(-1, 3).diff() == 1).all()


def test_starts_survive_a_switch_of_tau_and_a_late_priority_is_dropped():
    buffer = new_buffer(capacity=9, sampler=slices(9, slice_len=3))
    buffer.extend(episodes([4, 2, 3]))
    for tau in (0.0, "auto"):
        buffer.sampler.tau = tau
        assert buffer.sampler.probabilities().nonzero().flatten().tolist() == [0, 1, 6]
    batch, info = buffer.sample(90, return_info=True)
    buffer.extend(episodes([3]).set("episode", torch.full([3], 9)))
    buffer.update_priority(info["index"], torch.zeros(90))
    buffer.update_priority(batch["index"], torch.zeros(90))
    assert buffer.sampler.probabilities()[0] > 0.99


def test_slices_of_a_world_that_has_changed_fade():
    buffer = new_buffer(capacity=900, sampler=slices(900, slice_len=5))
    data = episodes([30] * 30)
    data["next", "reward"][600:] += 5
    for part in data.split(30):
        buffer.extend(part)
    assert (buffer.sample(1000)["time"] < 600).float().mean() < 0.1


@pytest.mark.parametrize("envs", [None, 2])
def test_a_slice_fades_with_any_of_its_rows_and_returns_with_it(envs):
    size = 1000 * (envs or 1)
    storage = LazyTensorStorage(size, ndim=2 if envs else 1)
    buffer = new_buffer(storage=storage, sampler=slices(size, num_slices=50))
    data = episodes([8] * 180, envs)
    data["observation"] = (data["time"] % 8)[..., None]
    data["next", "observation"], data["action"] = data["observation"] + 1, data["time"] * 0
    data["next", "reward"] = ((data["time"] % 8 == 4) & (data["time"] // 240 == 4))[..., None] * 1.0
    for part in data[..., :1200].split(24, -1):
        buffer.extend(part)
    for length in (3, 2):
        buffer.sample(50 * length)
        time = storage[:]["time"].flatten()
        reaches_the_change = (4 - length < time % 8) & (time % 8 <= 4) & (time < 960)
        assert torch.equal(buffer.sampler.decay() > 3, reaches_the_change)
    for part in data[..., 1200:].split(24, -1):
        buffer.extend(part)
    assert buffer.sampler.decay()[storage[:]["time"].flatten() < 960].max() < 3


@both_buffers
@pytest.mark.parametrize("tau", ["auto", TAU])
def test_every_row_of_a_sequence_unit_counts_as_drawn(kind, tau):
    sampler = new_sampler(9, tau=tau, similarity="none")
    buffer = new_buffer(kind, 9, sampler=sampler, sample_unit=Sequence(3, burn_in=1))
    buffer.extend(episodes([4, 2, 3]))
    batch = buffer.sample(20)
    real = batch["index"][batch["validity_mask"]]
    assert 20 < len(real) < len(batch)
    assert sampler.counts().tolist() == real.bincount(minlength=9).tolist()


@both_buffers
def test_a_row_sampler_under_a_transform_that_needs_slices_is_refused(kind):
    def stacked(data):
        frames = CatFrames(2, dim=-1, in_keys=["observation"])
        buffer = new_buffer(kind, 9, transform=frames)
        buffer.extend(data.set(("next", "observation"), data["observation"]))
        return buffer.sample(4)

    with pytest.raises(TypeError, match=r"CatFrames.*RecencyPrioritizedSliceSampler"):
        stacked(episodes([4, 2, 3]))
    assert stacked(episodes([4], 2).refine_names(None, "time"))["observation"].shape == (4, 4, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "num_slices or slice_len"),
        ({"slice_len": 2, "num_slices": 2}, "num_slices or slice_len"),
        ({"slice_len": 0}, "slice_len"),
        ({"num_slices": 1.5}, "num_slices"),
        ({"slice_len": 2, "span": 2}, "span"),
        ({"slice_len": 2, "end_key": "a", "end_keys": ["b"]}, "end_key and end_keys"),
        ({"slice_len": 2, "traj_key": "a", "ends": torch.ones(8)}, "ends and traj_key"),
    ],
)
def test_a_bad_argument_is_named(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        slices(8, **options)


def test_set_ups_that_cannot_give_slices_are_refused():
    buffer = new_buffer(sampler=slices(8, slice_len=3))
    with pytest.raises(KeyError, match="traj_key="):
        buffer.extend(TensorDict(observation=torch.ones(4), batch_size=4))
    assert not len(buffer)
    buffer.extend(episodes([4]))
    with pytest.raises(ValueError, match="slice_len=3, got 4"):
        buffer.sample(4)
    for writer in (RecencyWriter(evict="redundant"), TensorDictMaxValueWriter(rank_key="time")):
        with pytest.raises(ValueError, match="order of time"):
            new_buffer(sampler=slices(8, slice_len=3), writer=writer).extend(episodes([4]))

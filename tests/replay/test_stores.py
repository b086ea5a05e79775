"""Every weight store against the sampling rule, written out in NumPy."""

import pickle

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
from scipy.special import softmax
from scipy.stats import chisquare

from rb_torchrl.replay.stores.base import RULE
from rb_torchrl.replay.stores.device import DeviceStore
from rb_torchrl.replay.stores.flat import FlatStore
from rb_torchrl.replay.stores.grouped import GroupedStore

# The same torch code runs on the CPU, where a pretend GPU would only slow it.
BLOCKS_ON = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
BLOCKS = [
    pytest.param(kind, marks=[pytest.mark.cuda] * torch.cuda.is_available())
    for kind in ("blocks", "blocks auto")
]
DECAYS = st.sampled_from([0.0, 0.0, 3.0, 800.0, 1e5])
ONLY = np.zeros(1, np.int64)
TAUS = st.sampled_from([0.0, 0.03, 1.0, 90.0, 2000.0])
ALPHAS = st.sampled_from([0.0, 0.6, 1.0, 7.0])
PRIORITIES = st.sampled_from([0.0, 1e-30, 0.3, 1.0, 2.5, 1e30])


@pytest.fixture(params=["flat", "grouped", *BLOCKS])
def make_store(request):
    def make(capacity, within=False, kind=request.param, **values):
        record = np.zeros(1, RULE)
        for name, value in ({"alpha": 0.6, "beta": 0.5, "eps": 1e-8} | values).items():
            record[name] = value
        if kind in ("flat", "blocks auto"):
            record["auto"], record["tau"] = True, 0
        if kind in ("flat", "grouped"):
            return {"flat": FlatStore, "grouped": GroupedStore}[kind](capacity, record, within)
        return DeviceStore(capacity, record, within, BLOCKS_ON)

    return make


def write(store, slots, keys):
    store.write(np.array(slots), np.array(keys))


def draw(store, uniforms, fade=True):
    """A store that takes two numbers a draw gets each one twice, unless they come in pairs."""
    uniforms = torch.as_tensor(uniforms, dtype=torch.float64)
    pairs = uniforms.reshape(len(uniforms), -1).expand(-1, 2)
    uniforms = pairs[:, : store.numbers_a_draw].contiguous().view(-1)  # Kernels read by address.
    return [result.cpu().numpy() for result in store.draw(ONLY, uniforms, fade, torch.float64)]


def update(store, slots, priorities):
    store.update(torch.tensor(slots), torch.tensor(priorities, dtype=torch.float64), None)


def grid_shares(store, count=4000):
    """The share of [0, 1) that leads to each row: what the store draws, not what it reports."""
    grid = (np.arange(count) + 0.5) / count
    slots, _ = draw(store, grid, fade=False)
    if store.numbers_a_draw == 1:
        return np.bincount(slots, minlength=store.filled[0]) / count
    # The first number picks a block. For each block, hold it and sweep the second.
    _, first, hits = np.unique(slots // store.width, return_index=True, return_counts=True)
    count = min(count, 200_000 // len(first))
    pairs = np.stack(np.meshgrid(grid[first], (np.arange(count) + 0.5) / count, indexing="ij"), -1)
    slots, _ = draw(store, pairs.reshape(-1, 2), fade=False)
    return np.bincount(slots, hits.repeat(count), store.filled[0]) / (count * len(grid))


class Machine(RuleBasedStateMachine):
    make_store = None

    @initialize(
        capacity=st.sampled_from([1, 3, 7, 8, 9, 30, 65]),
        groups=st.sampled_from([1, 3, 12, 1000]),
        tau=TAUS,
        alpha=ALPHAS,
        min_weight=st.sampled_from([0.0, 0.0, 0.05]),
        full=st.booleans(),
        within=st.booleans(),
    )
    def build(self, capacity, groups, tau, alpha, min_weight, full, within):
        self.rule = {"tau": tau, "alpha": alpha, "min_weight": min_weight, "full_importance": full}
        self.store = self.make_store(capacity, within, **self.rule)
        self.capacity, self.groups, self.within = capacity, groups, within
        self.key, self.priority, self.count, self.decay, self.serial = np.zeros((5, capacity))
        self.barred = np.zeros(capacity, bool)
        self.filled, self.writes, self.largest = 0, 0, 1.0

    def log_weights(self, faded=True):
        logs = self.rule["alpha"] * np.log(self.priority + 1e-8) - faded * self.decay
        with np.errstate(divide="ignore"):
            logs = np.maximum(logs, np.log(self.rule["min_weight"]))
        return np.where(self.barred, -np.inf, logs)[: self.filled]

    @rule(seed=st.integers(0, 999), count=st.integers(1, 40))
    def write(self, seed, count):
        """Fills the next slots, then overwrites any, the newest included."""
        rng = np.random.default_rng(seed)
        slots = np.arange(self.filled, self.filled + count)
        slots = np.where(slots < self.capacity, slots, rng.integers(self.capacity, size=count))
        self.put(slots, rng.integers(self.groups, size=count))

    def put(self, slots, keys):
        if self.within:
            self.largest = max(
                np.delete(self.priority[: self.filled], slots[slots < self.filled]), default=1.0
            )
        for slot, key in zip(slots, keys, strict=True):
            self.writes += 1
            self.key[slot], self.priority[slot], self.serial[slot] = key, self.largest, self.writes
            self.count[slot] = self.decay[slot] = 0
        self.filled = max(self.filled, slots.max(initial=-1) + 1)
        write(self.store, slots, keys)

    @precondition(lambda self: self.filled)
    @rule(uniforms=st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=12))
    def draw(self, uniforms):
        slots, weights = draw(self.store, uniforms)
        logs = self.log_weights()
        assert (logs[slots] > logs.max() - 1500).all()
        chosen = self.log_weights(faded=self.rule["full_importance"])[slots]
        np.testing.assert_allclose(weights, np.exp(0.5 * (chosen.min() - chosen)), 1e-8, 1e-300)
        assert (weights > 0).all()
        self.note_draws(slots)

    def note_draws(self, slots):
        if self.store.grouped:
            similar = (self.key[:, None] == self.key[slots]).sum(1)
            self.count += similar
            self.decay += self.rule["tau"] * similar
        else:
            np.add.at(self.count, slots, 1)

    @precondition(lambda self: self.filled)
    @rule(entries=st.lists(st.tuples(st.integers(0, 99), PRIORITIES), min_size=1, max_size=20))
    def update(self, entries):
        slots = [number % (self.filled + 1) - 1 for number, _ in entries]
        for slot, (_, priority) in zip(slots, entries, strict=True):
            if slot != -1:
                self.priority[slot], self.largest = priority, max(self.largest, priority)
        update(self.store, slots, [priority for _, priority in entries])

    @rule(seed=st.integers(0, 999), share=st.sampled_from([0.2, 1]), decay=DECAYS)
    def raise_or_lower_decays(self, seed, share, decay):
        rng = np.random.default_rng(seed)
        slots = rng.permutation(np.flatnonzero(rng.random(self.filled) < share))
        self.decay[slots] = decay + rng.random(len(slots))
        self.store.set_decay(slots, self.decay[slots])

    @rule(seed=st.integers(0, 999))
    def regroup(self, seed):
        rng = np.random.default_rng(seed)
        rows = np.flatnonzero(rng.random(self.filled) < 0.6)
        self.key[rows] = rng.integers(self.groups + 1, size=len(rows))
        self.store.set_keys(0, rows, self.key[rows].astype(np.int64))

    @precondition(lambda self: self.filled == self.capacity)
    @rule(seed=st.integers(0, 999))
    def overwrite_in_order(self, seed):
        """As a large `extend` does, in which new rows take over the places of old ones."""
        rng = np.random.default_rng(seed)
        slots = np.flatnonzero(rng.random(self.capacity) < 0.7)
        self.put(slots, rng.integers(self.groups + 1, size=len(slots)))

    @precondition(lambda self: self.filled)
    @rule(seed=st.integers(0, 999))
    def bar_all_but_some(self, seed):
        rng = np.random.default_rng(seed)
        self.barred[: self.filled] = rng.permutation(self.filled) >= rng.integers(self.filled) + 1
        self.store.bar(np.arange(self.filled), self.barred[: self.filled])

    @precondition(lambda self: self.filled)
    @rule(numbers=st.lists(st.integers(0, 99), max_size=9))
    def count_rows_as_drawn(self, numbers):
        slots = np.array(numbers, int) % self.filled
        self.store.count_draws(torch.tensor(slots, device=self.store.device))
        self.note_draws(slots)

    @rule(back=st.integers(0, 70), count=st.integers(0, 70))
    def find_rows_by_serial(self, back, count):
        first, serials = max(self.writes - back, 1), self.serial[: self.filled].tolist()
        wanted = np.arange(first, min(first + count, self.writes + 1), 1 + count % 3)
        expected = [serials.index(serial) for serial in wanted if serial in serials]
        assert self.store.rows_with(0, wanted).tolist() == expected

    @rule(tau=TAUS, alpha=ALPHAS, min_weight=st.sampled_from([0.0, 0.0, 0.05]))
    def assign(self, tau, alpha, min_weight):
        settings = {"tau": tau * self.store.grouped, "alpha": alpha, "min_weight": min_weight}
        self.rule |= settings
        for name, value in settings.items():
            self.store.assign(name, np.array([value]))

    @rule(through=st.sampled_from(["itself", "pickle", "flat", "grouped", "blocks"]))
    def save_and_restore(self, through):
        uniforms = np.linspace(0.001, 0.999, 50)
        before = draw(self.store, uniforms, fade=False)[0] if self.filled else None
        snapshot = self.store.snapshot(0)
        if through == "pickle":
            self.store = pickle.loads(pickle.dumps(self.store))
        elif through == "itself":
            self.store.restore(0, snapshot)
        else:
            other = self.make_store(self.capacity, self.within, kind=through, **self.rule)
            other.restore(0, snapshot)
            self.store.restore(0, other.snapshot(0))
            return
        if self.filled:
            np.testing.assert_array_equal(draw(self.store, uniforms, fade=False)[0], before)

    @invariant()
    def follows_the_rule(self):
        assert self.store.filled[0] == self.filled
        if self.filled:
            expected = softmax(self.log_weights())
            np.testing.assert_allclose(self.store.probabilities(0).cpu(), expected, 1e-8, 1e-200)
            counts = self.store.column("count", 0).cpu()
            np.testing.assert_array_equal(counts, self.count[: self.filled])
            decays = self.store.column("decay", 0).cpu()
            np.testing.assert_allclose(decays, self.decay[: self.filled], 1e-9, 1e-8)
            tolerance = 0.04 if self.rule["min_weight"] else 3e-4  # The floor draws by rejection.
            np.testing.assert_allclose(grid_shares(self.store), expected, atol=tolerance)


def test_any_sequence_of_operations_follows_the_rule(make_store):
    machine = type("Machine", (Machine,), {"make_store": staticmethod(make_store)})
    run_state_machine_as_test(machine, settings=settings(max_examples=60, stateful_step_count=25))


@pytest.mark.parametrize("min_weight", [0.0, 0.2])
@pytest.mark.parametrize("groups", [1, 40, 10**9])
def test_draws_pass_a_chi_square_test(make_store, groups, min_weight):
    rng = np.random.default_rng(0)
    store = make_store(600, tau=0.003, min_weight=min_weight)
    for start in range(0, 1500, 100):
        write(store, np.arange(start, start + 100) % 600, rng.integers(groups, size=100))
        update(store, draw(store, rng.random(60))[0], rng.exponential(size=60) + 0.05)
    slots, _ = draw(store, rng.random((400_000, 2)), fade=False)
    expected = store.probabilities(0).cpu().numpy() * len(slots)
    assert expected.min() > 5
    assert chisquare(np.bincount(slots, minlength=600), expected).pvalue > 1e-3
    assert chisquare(np.bincount(slots, minlength=600)).pvalue < 1e-9


@pytest.mark.parametrize("filled", [1, 3, 63, 64, 65])
@pytest.mark.parametrize("groups", [1, 5, 100])
def test_the_extreme_random_numbers_draw_rows_with_weight(make_store, filled, groups):
    store = make_store(65, alpha=40.0)
    write(store, np.arange(filled), np.arange(filled) % groups)
    update(store, np.arange(filled), [0.0] * filled)
    update(store, [filled // 2], [1e30])
    assert draw(store, [0.0, np.nextafter(1, 0)])[0].tolist() == [filled // 2] * 2


def test_older_rows_return_when_the_newest_of_their_group_is_overwritten(make_store):
    store = make_store(40, alpha=1.0, tau=1000.0)
    if not store.grouped:
        pytest.skip("draws fade nothing here")
    write(store, np.arange(30), [7] * 30)
    update(store, np.arange(30), np.arange(1.0, 31))
    draw(store, [0.5] * 5)
    write(store, [30], [7])
    assert grid_shares(store)[30] == 1
    write(store, [30], [8])
    draw(store, [0.5] * 9)
    np.testing.assert_allclose(grid_shares(store)[:30], np.arange(1, 31) / 465, atol=3e-4)


def test_decay_does_not_drift_when_an_old_group_is_drawn_for_long():
    """A running sum of 0.03 near 3e9 would be out by 0.1 after these draws."""
    record = np.zeros(1, RULE)
    record["alpha"], record["tau"] = 1.0, 0.03
    store = GroupedStore(2, record, False)
    write(store, [0], [0])
    store.tree.groups["offset"][0, 0] = 3e9
    write(store, [1], [0])
    write(store, [0], [1])
    rng = np.random.default_rng(0)
    for _ in range(10_000):
        draw(store, rng.random(100))
    counts = store.column("count", 0).numpy()
    assert counts.sum() == 10**6
    np.testing.assert_allclose(store.probabilities(0), softmax(-0.03 * counts), rtol=1e-5)
    np.testing.assert_allclose(grid_shares(store), softmax(-0.03 * counts), atol=3e-4)


def test_a_million_rewrites_leave_no_rounding_behind(make_store):
    rng = np.random.default_rng(1)
    store = make_store(1000, alpha=1.0, eps=0.0)
    write(store, np.arange(1000), rng.integers(30, size=1000))
    for _ in range(100):
        update(store, rng.integers(1000, size=10_000), 10 ** rng.uniform(-30, 30, 10_000))
    last = rng.uniform(1, 2, 1000) * 1e-30
    update(store, np.arange(1000), last)
    np.testing.assert_allclose(store.probabilities(0).cpu(), last / last.sum(), rtol=1e-12)
    np.testing.assert_allclose(grid_shares(store, 10**5), last / last.sum(), atol=2e-5)


@pytest.mark.parametrize("make_store", ["flat", "grouped", "blocks auto"], indirect=True)
def test_slots_past_two_to_the_24_are_drawn_as_often_as_they_should_be(make_store):
    size = 2**24 + 2
    store = make_store(size, alpha=1.0)
    write(store, np.arange(size), np.zeros(size, np.int64))
    update(store, [size - 2, size - 1], [2.0**23, 2.0**23])
    slots, _ = draw(store, np.c_[np.arange(1000) + 0.5, np.arange(1000) % 2 * 500 + 250] / 1000)
    assert [(slots == size - 2).sum(), (slots == size - 1).sum()] == pytest.approx(
        [250, 250], abs=1
    )


def test_groups_that_are_born_and_die_fit_in_the_pools():
    """Pairs need the most nodes, and single rows the most groups."""
    record = np.zeros(1, RULE)
    store = GroupedStore(101, record, False)
    for start in range(0, 20_000, 50):
        turns = np.arange(start, start + 50)
        write(store, turns % 101, turns // (1 + start // 500 % 3))
        np.testing.assert_allclose(grid_shares(store), 1 / store.filled[0], atol=3e-4)
    assert store.tree.head["nodes"].item() <= 50
    assert store.table.ids["issued"].item() <= 101

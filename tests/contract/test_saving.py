"""A restored buffer goes on as its twin does, or the load is refused and changes nothing."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ListStorage

from rb_torchrl import RecencyPrioritizedSampler, RecencyWriter
from tests.contract.parts import (
    Model,
    exercise,
    groups_of,
    new_buffer,
    new_sampler,
    observed,
    rows,
    seeded,
)


def by_state(buffer, build, path):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    state, restored = torch.load(io.BytesIO(file.getvalue()), weights_only=True), build()
    for _ in range(2):
        restored.load_state_dict(state)
    return restored


def by_files(buffer, build, path):
    restored = build()
    for _ in range(2):
        buffer.dumps(path)
        restored.loads(path)
    return restored


def by_pickle(buffer, build, path):
    return pickle.loads(pickle.dumps(buffer))


def by_read_only_pickle(buffer, build, path):
    """As Ray sends objects."""
    blocks = []
    data = pickle.dumps(buffer, protocol=5, buffer_callback=blocks.append)
    return pickle.loads(data, buffers=[bytes(block.raw()) for block in blocks])


def by_deepcopy(buffer, build, path):
    return copy.deepcopy(buffer)


every_route = pytest.mark.parametrize(
    "route", [by_state, by_files, by_pickle, by_read_only_pickle, by_deepcopy]
)


def run(buffer, steps, make=rows):
    """Train for some steps, and return all that was seen."""
    random, seen = seeded(steps), []
    for _ in range(steps):
        buffer.synchronize()
        seen.append(buffer.extend(make(torch.randint(6, (3,), generator=random))).tolist())
        batch = buffer.sample(4).set("td_error", torch.rand(4, generator=random) * 3)
        buffer.synchronize()
        buffer.update_tensordict_priority(batch)
        seen += [groups_of(batch).tolist(), batch["priority_weight"].tolist()]
        seen += [buffer.sampler.probabilities().tolist(), buffer.sampler.stats()]
    return seen


@every_route
@pytest.mark.parametrize("kind", ["tensordict", "recency"])
@pytest.mark.parametrize("steps", [0, 1, 5], ids=["empty", "part full", "wrapped"])
def test_twins_continue_equally(route, kind, steps, make_sampler, gpu, tmp_path):
    if (kind, steps) == ("tensordict", 0) and route in (by_state, by_files):
        pytest.skip("TorchRL cannot save and load a storage that was never written")

    if gpu and steps < 5:
        pytest.skip("the wrapped case is enough for a pretend GPU")

    def build():
        return new_buffer(kind, make=make_sampler, sampler=make_sampler(8, 0.6, 0.4))

    buffer, twin = build(), build()
    for one in (buffer, twin):
        run(one, steps)
        one.sampler.beta = 0.9
    restored = route(buffer, build, tmp_path)
    if make_sampler.device.type == "cuda":  # TorchRL's own load forgets the storage's device.
        restored.can_sample(1)
    assert run(restored, 6) == run(buffer, 6) == run(twin, 6)


def continuous(groups):
    return rows(groups, observation=torch.stack([groups / 7, groups.cumsum(0) / 3], -1))


SET_UPS = {
    "prefetch": lambda: {"prefetch": 1, "batch_size": 4},
    "memmap": lambda: {"storage": LazyMemmapStorage(8)},
    "list": lambda: {"storage": ListStorage(8)},
    "two dimensions": lambda: {"storage": LazyTensorStorage(8, ndim=2)},
    "redundant": lambda: {"writer": RecencyWriter(evict="redundant")},
    "generations": lambda: {"writer": RecencyWriter(track_generations=True)},
    "cells": lambda: {"sampler": RecencyPrioritizedSampler(8, 1, 1, similarity="hashed")},
    "cosine": lambda: {"sampler": new_sampler(similarity="cosine")},
    "maximum": lambda: {"sampler": new_sampler(max_priority_within_buffer=True, min_weight=0.3)},
}


@every_route
@pytest.mark.parametrize("set_up", SET_UPS)
def test_twins_continue_equally_in_every_set_up(route, set_up, tmp_path):
    def build():
        return new_buffer(**SET_UPS[set_up]())

    def make(groups):
        return continuous(groups).expand(3, 3).clone() if "two" in set_up else continuous(groups)

    if set_up == "memmap" and route not in (by_state, by_files):
        pytest.skip("TorchRL cannot pickle a temporary memory map")
    buffer, twin = build(), build()
    for one in (buffer, twin):
        run(one, 5, make)
    restored = route(buffer, build, tmp_path)
    assert run(restored, 6, make) == run(buffer, 6, make) == run(twin, 6, make)


@every_route
def test_prefetched_batches_stay_on_their_device(route, device, tmp_path):
    def build():
        return new_buffer(storage=LazyTensorStorage(8, device=device), prefetch=1, batch_size=4)

    run(buffer := build(), 2)
    assert route(buffer, build, tmp_path).sample().device == buffer.sample().device


@pytest.mark.parametrize("route", [by_state, by_files])
def test_text_is_saved(route, tmp_path):
    buffer = new_buffer()
    buffer.extend(rows([0, 1, 2], text=NonTensorStack("a", "b", "c")))
    assert list(route(buffer, new_buffer, tmp_path)[:]["text"]) == ["a", "b", "c"]


def test_a_state_is_a_copy_that_a_used_buffer_can_go_back_to(make_sampler):
    buffer, twin = new_buffer(make=make_sampler), new_buffer(make=make_sampler)
    for one in (buffer, twin):
        run(one, 1)
    state = buffer.state_dict()
    run(buffer, 5, lambda groups: rows(groups, td_error=torch.ones(3)))
    buffer.load_state_dict(state)
    assert run(buffer, 5) == run(twin, 5)


def test_only_filled_rows_are_saved(tmp_path):
    buffer = new_buffer(capacity=100_000)
    run(buffer, 1)
    buffer.dumps(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 50_000


def test_a_state_moves_between_stores(make_sampler):
    source, model = new_buffer(), Model()
    exercise(source, model)
    for make in (make_sampler, None):
        buffer = new_buffer(make=make)
        buffer.load_state_dict(source.state_dict())
        exercise(source := buffer, model)


def test_the_storages_own_hooks_are_used(tmp_path):
    buffer, restored, calls = new_buffer(), new_buffer(), []
    buffer.register_save_hook(lambda data, path=None: calls.append("save") or data)
    run(buffer, 4)
    buffer.dumps(tmp_path)
    restored.loads(tmp_path)
    assert calls == ["save"]
    assert run(restored, 3) == run(buffer, 3)


def paths(state, path=()):
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        yield (*path, key)
        if isinstance(value, dict) or (key == "partitions" and isinstance(value, list)):
            yield from paths(value, (*path, key))


@pytest.mark.parametrize("damage", ["missing", "text"])
@pytest.mark.slow_to_pretend
def test_a_damaged_state_loads_whole_or_not_at_all(damage, make_sampler):
    source, buffer = new_buffer(make=make_sampler), new_buffer(make=make_sampler)
    run(source, 5)
    run(buffer, 2)
    before, refusals = buffer.state_dict(), 0
    untouched = observed(buffer)
    for path in paths(source.state_dict()):
        part = state = source.state_dict()
        for key in path[:-1]:
            part = part[key]
        if damage == "missing":
            del part[path[-1]]
        else:
            part[path[-1]] = "text"
        try:
            buffer.load_state_dict(state)
        except (ValueError, KeyError):
            refusals += 1
            assert observed(buffer) == untouched, path
        else:
            assert observed(buffer)[::3] == observed(source)[::3], path
            buffer.load_state_dict(before)
    assert refusals > 30


@pytest.mark.parametrize("group", [-1, 0, 2, 3, 8, 2**31 - 1])
def test_a_row_in_the_wrong_group_is_refused(group):
    buffer = new_buffer()
    buffer.extend(rows([0, 1, 1, 2]))
    untouched, state = observed(buffer), buffer.sampler.state_dict()
    state["partitions"][0]["tree_group"][1] = group
    with pytest.raises(ValueError, match="contradict"):
        buffer.sampler.load_state_dict(state)
    assert observed(buffer) == untouched


@pytest.mark.parametrize(
    ("options", "make", "cause"),
    [
        (lambda: {"capacity": 9}, rows, "max_capacity=9"),
        (lambda: {"storage": LazyTensorStorage(5)}, rows, "size"),
        (lambda: {"storage": ListStorage(8)}, rows, "kind"),
        (lambda: {"sampler": new_sampler(similarity="none")}, rows, "similarity=none"),
        (lambda: {"sampler": new_sampler(in_keys=["action"])}, rows, "in_keys"),
        (lambda: {"prefetch": 1, "batch_size": 4}, rows, "prefetch"),
        (dict, lambda groups: rows(groups, observation=torch.ones(3, 5)), "observation"),
        (dict, lambda groups: rows(groups, action=groups / 8), "action"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(options, make, cause):
    source, buffer, twin = new_buffer(**options()), new_buffer(), new_buffer()
    run(source, 4, make)
    for one in (buffer, twin):
        run(one, 2)
    with pytest.raises(ValueError, match=cause):
        buffer.load_state_dict(source.state_dict())
    assert run(buffer, 3) == run(twin, 3)


@pytest.mark.parametrize("part", [lambda buffer: buffer, lambda buffer: buffer.sampler])
def test_bad_files_and_other_formats_are_refused(part, tmp_path):
    source, buffer = new_buffer(), new_buffer()
    run(source, 4)
    run(buffer, 2)
    before = observed(buffer)
    with pytest.raises(FileNotFoundError):
        part(buffer).loads(tmp_path)
    part(source).dumps(tmp_path)
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    for size in (0, 10, len(whole) // 2, len(whole) - 30):
        file.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=file.name):
            part(buffer).loads(tmp_path)
    for state in (part(source).state_dict() | {"format": 99}, {"_alpha": 1}, None):
        with pytest.raises(ValueError, match="format"):
            part(buffer).load_state_dict(state)
    assert observed(buffer) == before


def test_a_save_of_the_stock_buffer_carries_over(tmp_path):
    source, buffer = new_buffer("tensordict"), new_buffer()
    run(source, 5)
    run(buffer, 2)
    source.dumps(tmp_path)
    buffer.loads(tmp_path)
    for one in (source, buffer):
        one.extend(rows([3, 2, 1]))
    assert groups_of(buffer[:]).tolist() == groups_of(source[:]).tolist()
    assert torch.equal(buffer.sampler.probabilities(), source.sampler.probabilities())


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "lost", ["sampler/*", "writer/*", "buffer_metadata.json", "storage/*.json"]
)
def test_torchrls_folders_load_whole_or_not_at_all(lost, steps, tmp_path):
    source, buffer, twin = new_buffer("tensordict"), new_buffer(), new_buffer()
    run(source, 5)
    for one in (buffer, twin):
        run(one, steps)
    source.dumps(tmp_path)
    for file in tmp_path.glob(lost):
        file.unlink()
    with pytest.raises(FileNotFoundError):
        buffer.loads(tmp_path)
    assert run(buffer, 3) == run(twin, 3)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda groups: rows(groups, action=groups / 8), "action"),
        (lambda groups: rows(groups, observation=torch.ones(3, 5)), "observation"),
        (lambda groups: rows(groups, more=groups), "more"),
    ],
)
def test_torchrls_folders_with_other_columns_are_refused(make, cause, tmp_path):
    source, buffer, twin = new_buffer("tensordict"), new_buffer(), new_buffer()
    run(source, 4, make)
    for one in (buffer, twin):
        run(one, 2)
    source.dumps(tmp_path)
    with pytest.raises(ValueError, match=cause):
        buffer.loads(tmp_path)
    assert run(buffer, 3) == run(twin, 3)


def test_torchrls_folders_are_never_unpickled(tmp_path):
    source, buffer = new_buffer("tensordict"), new_buffer()
    source.extend(rows([0, 1]))
    source.dumps(tmp_path / "plain")
    (tmp_path / "plain" / "prefetch.pkl").write_text("no pickle")
    buffer.loads(tmp_path / "plain")
    assert len(buffer) == 2
    source = new_buffer("tensordict")
    source.extend(rows([0, 1], note=NonTensorStack(range(1), range(2))))
    source.dumps(tmp_path / "objects")
    with pytest.raises(RuntimeError, match="pickle"):
        new_buffer().loads(tmp_path / "objects")


def test_a_stock_samplers_folder_is_named_as_such(tmp_path):
    (tmp_path / "sumtree.memmap").touch()
    with pytest.raises(ValueError, match="set_sampler"):
        new_sampler().loads(tmp_path)


def test_a_failed_save_leaves_the_last_one(tmp_path, monkeypatch):
    def full_disk(state, file):
        file.write(b"half")
        raise OSError("No space left on device")

    run(buffer := new_buffer(), 2)
    buffer.dumps(tmp_path)
    saved = observed(buffer)
    run(buffer, 2)
    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert observed(buffer) == saved
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("thing", [Path("a"), date(2020, 1, 2), np.str_("a"), [1, Path("a")], len])
def test_a_save_that_would_not_load_is_refused_by_key(thing, storage, tmp_path):
    def with_note(note):
        return rows(0).set_non_tensor(("next", "note"), note)

    buffer, restored = new_buffer(storage=storage(8)), new_buffer(storage=storage(8))
    buffer.add(with_note({"plain": ["text", 1.5, None]}))
    buffer.dumps(tmp_path)
    buffer.add(with_note(thing))
    with pytest.raises(ValueError, match=r"\('next', 'note'\)"):
        buffer.dumps(tmp_path)
    restored.loads(tmp_path)
    assert restored[0]["next", "note"] == {"plain": ["text", 1.5, None]}
    assert len(restored) == 1


def test_writers_at_one_folder_leave_one_whole_save(tmp_path):
    def save_often(group):
        buffer = new_buffer(capacity=20_000)
        buffer.extend(rows([group] * 20_000))
        for _ in range(15):
            buffer.dumps(tmp_path)
            (reader := new_buffer(capacity=20_000)).loads(tmp_path)
            assert len(groups_of(reader[:]).unique()) == 1

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save_often, (1, 2)))
    assert [file.name for file in tmp_path.iterdir()] == ["buffer.pt"]


def test_a_damaged_detector_is_refused_and_one_of_another_version_is_rebuilt():
    def build():
        return new_buffer(capacity=400, sampler=RecencyPrioritizedSampler(400, 1, 1))

    (source := build()).extend(rows(torch.arange(300) % 3))
    state, buffer = source.state_dict(), build()
    saved = state["sampler"]["detectors"][0]
    max(saved["arrays"].values(), key=torch.numel).view(-1)[0] += 1
    with pytest.raises(ValueError, match="damaged"):
        buffer.load_state_dict(state)
    saved["version"] = -1
    buffer.load_state_dict(state)
    buffer.extend(rows(torch.arange(99) % 3).set(("next", "reward"), torch.full((99, 1), -5.0)))
    assert buffer.sampler.probabilities()[:300].sum() < 0.2

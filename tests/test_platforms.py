"""Read-only installs, small shared memory, and what Windows does with open files."""

import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
from numba.core import caching

import rb_torchrl
from rb_torchrl import RecencyPrioritizedSampler
from rb_torchrl.agent.checkpoints import read_checkpoint
from rb_torchrl.agent.files import write_csv
from rb_torchrl.jit import kernel
from rb_torchrl.replay.saving import files
from tests.contract.parts import new_buffer, rows

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mapped_bytes(folder):
    """How much of the files in a folder this process has mapped."""
    maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [entry[0].split("-") for entry in maps if entry[5:] and entry[5].startswith(folder)]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_kernels_work_where_no_cache_can_be_written(monkeypatch):
    def refuse(self):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert kernel(lambda number: number + 1)(1) == 2
    sources = Path(rb_torchrl.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "cache=True" in path.read_text("utf-8")] == ["jit.py"]


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("tau", ["auto", 0.1])
def test_a_shared_sampler_of_a_million_rows_needs_little_shared_memory(tau):
    sampler, before = RecencyPrioritizedSampler(10**6, 1, 1, tau=tau), mapped_bytes("/dev/shm")
    (buffer := new_buffer(sampler=sampler)).extend(rows([0, 1]))
    sampler.share_memory_()
    assert mapped_bytes("/dev/shm") - before < 4e6
    child = multiprocessing.get_context("fork").Process(
        target=buffer.update_priority, args=([1], [3.0])
    )
    child.start()
    child.join(60)
    assert sampler.probabilities()[:2].tolist() == pytest.approx([0.25, 0.75])


@on_linux
@pytest.mark.parametrize("read", [files.read, lambda path: read_checkpoint(path, mapped=True)])
def test_on_windows_a_file_that_was_read_can_be_replaced(read, tmp_path, monkeypatch):
    torch.save({"weights": torch.ones(4096)}, path := tmp_path / "last.ckpt")
    with monkeypatch.context() as patch:
        patch.setattr("rb_torchrl.atomic.sys", type("Windows", (), {"platform": "win32"}))
        state = read(path)
    assert state["weights"].all()
    assert not mapped_bytes(str(tmp_path))


def test_results_go_beside_a_table_that_a_spreadsheet_holds_open(tmp_path, monkeypatch):
    path, replace = tmp_path / "episodes.csv", Path.replace

    def as_on_windows(source, target):
        if target == path:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_on_windows)
        with pytest.warns(UserWarning, match="episodes.new.csv"):
            write_csv(path, ["run"], [[1]])
    assert (tmp_path / "episodes.new.csv").read_text() == "run\n1\n"
    write_csv(path, ["run"], [[2]])
    assert list(tmp_path.iterdir()) == [path]

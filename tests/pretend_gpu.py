"""A pretend GPU, so that code for CUDA can be tested on a machine without one.

    with PretendGpu() as gpu:
        torch.ones(3, device="cuda").sum().item()
    assert (gpu.launches, len(gpu.waits)) == (2, 1)

Tensors stay in the host's memory, and their storage is labelled with a device. Operations are then
held to CUDA's rules, and counted. It knows nothing of time, and its arithmetic is the CPU's.
"""

import threading
import traceback
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from tensordict import MemoryMappedTensor
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

CPU = torch.device("cpu")
ABOUT_DEVICES = {"device", "is_cpu", "is_cuda", "is_mps"}
# These touch only the entries that they are pointed to in their first argument.
GATHERS = {"index", "index_select", "gather", "searchsorted"}
SCATTERS = {"index_put_", "index_add_", "index_copy_", "index_fill_", "scatter_reduce_"}
# The result of these, or its shape, depends on values, which the host must wait for.
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def memory(tensor):
    """The labels of a tensor's storage, which its views share."""
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_batchedtensor(tensor):  # Inside vmap.
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return vars(tensor.untyped_storage())


def home(tensor):
    return memory(tensor).get("home", CPU)


def tensors_in(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def numbered(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return (
        device if device.type in ("cpu", "meta") else torch.device(device.type, device.index or 0)
    )


class Stream:
    def __init__(self):
        self.launches, self.waited_for = 0, {}

    def wait_stream(self, other):
        self.waited_for |= other.waited_for | {other: other.launches}


class Graph:
    """Repeats the captured operations, on the same memory and with the same host numbers."""

    def __init__(self):
        self.steps, self.overwritten = [], []

    def replay(self):
        for operation, args, kwargs, results in self.steps:
            for result, new in zip(results, tensors_in(operation(*args, **kwargs)), strict=True):
                result.copy_(new)


class Context(threading.local):
    device = CPU  # Where new tensors go.
    stream = graph = None
    unchecked = False


class PretendGpu(ExitStack):
    """Counts `launches` and the `bytes` that they move. `waits` has the call stack of each wait."""

    def __init__(self):
        super().__init__()
        self.now, self.default_stream, self.refuses_waits = Context(), Stream(), False
        self.downloads = []  # Copies to the host arrive only once it has waited.
        self.finished = {}  # Each stream's launches at the host's last wait for it.
        self.reset()

    def reset(self):
        self.launches, self.bytes, self.waits = 0, 0, []

    def current_stream(self, device=None):
        return self.now.stream or self.default_stream

    @contextmanager
    def setting(self, name, value):
        before = getattr(self.now, name)
        setattr(self.now, name, value)
        try:
            yield
        finally:
            setattr(self.now, name, before)

    def wait(self, device=None):
        if self.refuses_waits or self.now.graph:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.waits.append([frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)])
        stream = self.current_stream()
        self.finished |= stream.waited_for | {stream: stream.launches}
        with self.setting("unchecked", True), torch.inference_mode():
            while self.downloads:
                Tensor.copy_(*self.downloads.pop(0))

    @contextmanager
    def capture(self, graph):
        self.wait()
        try:
            with self.setting("graph", graph):
                yield
        finally:  # A capture only records, so what it has written is undone.
            with self.setting("unchecked", True):
                for tensor, before in reversed(graph.overwritten):
                    tensor.copy_(before)

    def __enter__(self):
        run_thread, nothing = threading.Thread.run, lambda *_: None

        def run_with_modes(thread):
            with Labels(self), Rules(self):
                run_thread(thread)

        def load(storage, location):
            if location.startswith("cuda"):
                storage.home = numbered(location)
                return storage

        cuda = {"is_available": lambda: True, "is_initialized": lambda: True}
        cuda |= {"device_count": lambda: 1, "current_device": lambda: 0, "synchronize": self.wait}
        cuda |= {"Stream": Stream, "current_stream": self.current_stream}
        cuda |= {"stream": lambda stream: self.setting("stream", stream)}
        cuda |= {"Event": lambda: SimpleNamespace(record=nothing, synchronize=self.wait)}
        cuda |= {"CUDAGraph": Graph, "graph": self.capture}
        cuda |= {"is_current_stream_capturing": lambda: self.now.graph is not None}
        cuda |= {"set_sync_debug_mode": lambda m: setattr(self, "refuses_waits", m == "error")}
        cuda |= {"default_generators": (torch.Generator(),), "get_rng_state_all": list}
        cuda |= {"get_device_capability": lambda *_: (7, 0)}
        cuda |= dict.fromkeys(("set_device", "empty_cache", "manual_seed_all"), nothing)
        saving = (0, lambda storage: str(vars(storage).get("home", "")), load)
        for context in (
            patch.multiple(torch.cuda, **cuda),
            patch.object(torch._C, "_cuda_clearCublasWorkspaces", nothing, create=True),
            patch("torch.accelerator.current_accelerator", lambda **_: None),
            # torch cannot make a tensor of a subclass inside a dispatch mode.
            patch.object(
                MemoryMappedTensor, "__new__", _disable_current_modes()(MemoryMappedTensor.__new__)
            ),
            patch.object(threading.Thread, "run", run_with_modes),
            patch(
                "torch.serialization._package_registry",
                [saving, *torch.serialization._package_registry],
            ),
            Labels(self),
            Rules(self),
        ):
            self.enter_context(context)
        return self


class Labels(TorchFunctionMode):
    """Answers what Python asks about devices, and turns moves between them into copies."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and (asked := function.__self__.__name__) in ABOUT_DEVICES:
            return home(args[0]) if asked == "device" else asked == f"is_{home(args[0]).type}"
        if name in ("__get__", "__len__", "numel", "dim", "size", "device", "_parse_to"):
            return function(*args, **kwargs)
        tensor = args[0] if args and isinstance(args[0], Tensor) else None
        if tensor is not None and name in ("to", "cpu", "cuda", "as_tensor"):
            return self.move(tensor, name, args[1:], kwargs)
        if name == "is_pinned":
            return memory(tensor).get("pinned", False)
        if name == "pin_memory":
            function, kwargs = Tensor.clone, {"pin_memory": True}
        if tensor is not None and home(tensor) != CPU:
            if name in ("data_ptr", "share_memory_"):  # No kernel on the host may read there.
                return function(tensor) + 2**62 if name == "data_ptr" else tensor
            if name in ("numpy", "__array__") and not kwargs.get("force"):
                raise TypeError(f"can't convert {home(tensor)} device type tensor to numpy")
            if name in ("numpy", "tolist"):
                return function(self.move(tensor.detach(), "cpu", (), {}))
            if name == "__deepcopy__":
                with self.gpu.setting("unchecked", True):
                    memory(copy := function(*args))["home"] = home(tensor)
                return copy
        pinned, wanted = kwargs.pop("pin_memory", False), kwargs.get("device")
        if wanted is None:
            device = next((d for d in map(home, tensors_in(*args)) if d != CPU), CPU)
        elif (device := numbered(wanted)).type != "meta":
            kwargs["device"] = CPU
        if name in ("tensor", "as_tensor", "new_tensor") and device != CPU:
            return self.move(function(*args, **kwargs), "to", (device,), {})
        with self.gpu.setting("device", device):
            result = function(*args, **kwargs)
        if pinned:
            memory(result)["pinned"] = True
        return result

    def move(self, tensor, name, args, kwargs):
        if args and isinstance(args[0], Tensor):
            args = (home(args[0]), args[0].dtype)
        copy = kwargs.pop("copy", False)
        args = (name,) if name in ("cpu", "cuda") else args
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        device, dtype = numbered(device or home(tensor)), dtype or tensor.dtype
        with self.gpu.setting("device", device):
            if device.type == "meta" or device == home(tensor):
                return tensor.to(device if device.type == "meta" else CPU, dtype, copy=copy)
            moved = torch.empty_like(tensor, dtype=dtype, device=CPU)
        memory(moved)["pinned"] = non_blocking and device == CPU
        return moved.copy_(tensor, non_blocking)


class Rules(TorchDispatchMode):
    """Checks, counts and labels each of torch's own operations."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and guarding against it is slow.

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, kwargs or {}, operation.overloadpacket.__name__
        if gpu.now.unchecked or operation.is_view or name in ("set_", "_unsafe_view"):
            return operation(*args, **kwargs)
        if name == "_foreach_copy_":
            for pair in zip(*args[:2], strict=True):
                self.__torch_dispatch__(torch.ops.aten.copy_.default, types, (*pair, *args[2:]))
            return None
        inputs = list(tensors_in(*args, *kwargs.values()))
        allocates = "device" in kwargs and name != "_to_copy"
        devices = ({gpu.now.device} if allocates else set(map(home, inputs))) - {CPU}
        if not devices or name == "_has_compatible_shallow_copy_type":
            return operation(*args, **kwargs)
        if not allocates:
            self.check(operation, name, args, inputs, devices)
        written = inputs[:1] if name.endswith("_") else list(tensors_in(kwargs.get("out")))
        if gpu.now.graph:
            gpu.now.graph.overwritten += [(tensor, tensor.clone()) for tensor in written]
        if name == "copy_" and home(args[0]) == CPU and self.is_asynchronous(*args):
            gpu.downloads += [] if gpu.now.graph else [(args[0], args[1].clone())]
            result = args[0]
        else:
            result = operation(*args, **kwargs)
        outputs = list(tensors_in(result))
        for tensor in outputs if not written else ():
            memory(tensor)["home"] = device = next(iter(devices))
            if device.type == "mps" and tensor.dtype is torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        if outputs and "empty" not in name:
            self.launch(name, [] if allocates else inputs, outputs)
            if gpu.now.graph:
                gpu.now.graph.steps.append((operation, args, kwargs, outputs))
        return result

    @staticmethod
    def is_asynchronous(target, source, non_blocking=False):
        """A copy between the host and the device is so only if the host's side is pinned."""
        return non_blocking and (memory(target).get("pinned") or memory(source).get("pinned"))

    def check(self, operation, name, args, inputs, devices):
        on_host = [tensor for tensor in inputs if home(tensor) == CPU]
        if name == "copy_":
            waits = on_host and not self.is_asynchronous(*args)
        elif name in ("index", "index_put_", "index_put"):
            values = args[2] if name != "index" else args[0]
            if home(args[0]) == CPU or len(devices) > 1 or (home(values) == CPU and values.ndim):
                raise RuntimeError("indices and values should be on the indexed tensor's device")
            waits = on_host or any(index.dtype is torch.bool for index in tensors_in(args[1]))
        elif len(devices) > 1 or any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        else:
            waits = READS_VALUES.intersection(operation.tags)
        stream = self.gpu.current_stream()
        for tensor in inputs if not self.gpu.now.graph else ():
            writer, launch = memory(tensor).get("written", (stream, 0))
            seen = max(stream.waited_for.get(writer, 0), self.gpu.finished.get(writer, 0))
            if writer is not stream and launch > seen:
                raise RuntimeError(f"{name} reads what another stream may still be writing")
        if waits:
            self.gpu.wait()

    def launch(self, name, inputs, outputs):
        gpu, stream = self.gpu, self.gpu.current_stream()
        gpu.launches, stream.launches = gpu.launches + 1, stream.launches + 1
        for tensor in outputs:
            if home(tensor) != CPU:
                memory(tensor)["written"] = (stream, stream.launches)
        if name in GATHERS:
            inputs, outputs = inputs[1:], 2 * outputs
        elif name in SCATTERS:
            inputs, outputs = inputs[1:], inputs[-1:]
        gpu.bytes += sum(tensor.nbytes for tensor in inputs + outputs)

"""Builds and drives the simulated device.

FLOPSX_SIMULATOR is "sim" for a device of its own, or "cuda" for the stand-in CUDA runtime.
"""

import contextlib
import ctypes
import types
from pathlib import Path

import torch

from tests.building import WITH_TORCH, build_folder, compile_library

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"


def build(kind):
    """Returns the paths of the runtime and of the torch back end, compiled once."""
    parts = [HERE / "runtime.cpp", HERE / "cupti.cpp", CSRC / "core" / "clock.cpp"]
    others = [HERE / "backend.cpp", HERE / "runtime.h", CSRC / "core" / "clock.h"]
    folder = build_folder(f"simulator-{kind}", parts + others)
    flags = ["-DSTAND_IN"] if kind == "cuda" else []
    name = "libcuda.so.1" if kind == "cuda" else "libsimruntime.so"
    runtime = compile_library(folder / name, *flags, f"-I{CSRC}", *parts, f"-Wl,-soname,{name}")
    backend = compile_library(folder / "libsimbackend.so", *flags, others[0], runtime, *WITH_TORCH)
    return runtime, backend


class Simulator:
    def __init__(self, kind):
        self.kind = kind
        runtime, backend = build(kind)
        ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
        self._library = ctypes.CDLL(str(backend))
        self._library.sim_violations.restype = ctypes.c_char_p
        self._library.sim_count.restype = ctypes.c_long
        self._library.sim_host_takes.restype = ctypes.c_double
        if kind == "cuda":
            torch.cuda._lazy_init = lambda: None  # it would start the allocator and the driver
            torch.cuda.is_initialized = lambda: True
            torch.cuda.manual_seed_all = lambda seed: None  # the stand-in has no generators
            torch.accelerator.max_memory_allocated = lambda: 0
        else:
            torch.utils.rename_privateuse1_backend(kind)
            module = types.ModuleType(kind)
            module.is_initialized = module.is_available = lambda: True
            module.current_device = lambda: 0
            module.device_count = lambda: 2
            module._is_in_bad_fork = lambda: False
            module.get_amp_supported_dtype = lambda: [torch.float16]
            module.manual_seed_all = lambda seed: None
            torch._register_device_module(kind, module)
        self._library.sim_register()

    def device(self, index=0):
        return torch.device(self.kind, index)

    def reset(self):
        self._library.sim_cupti_reset()
        self._library.sim_reset()
        self._library.sim_clear_durations()

    def share_clock(self, on=True):
        """Gives flopsx the simulator's clock, on which the host's time passes only when told to."""
        from flopsx.capture.native import native

        function = ctypes.cast(self._library.sim_host_nanoseconds, ctypes.c_void_p)
        native.replace_clock(function.value if on else 0)

    def host_takes(self, milliseconds):
        """Returns the time at the end."""
        return self._library.sim_host_takes(ctypes.c_double(milliseconds))

    def launches_take(self, milliseconds, latency=0.0):
        """The host spends this before each launch, and work reaches the device `latency` later."""
        self._library.sim_set_delays(ctypes.c_double(milliseconds), ctypes.c_double(latency))

    def new_stream(self):
        return self._library.sim_stream(0, True)

    def use_stream(self, stream):
        self._library.sim_use_stream(stream)

    def hold(self, stream, until):
        self._library.sim_hold(stream, ctypes.c_double(until))

    def launch_at(self, stream, start, end, name, by_driver):
        times = ctypes.c_double(start), ctypes.c_double(end)
        self._library.sim_launch_given(stream, *times, name.encode(), by_driver)

    def kernels_take(self, **milliseconds):
        for op, duration in milliseconds.items():
            self._library.sim_set_duration(f"aten::{op}".encode(), ctypes.c_double(duration))

    def launch_unseen(self, milliseconds, name="unseen", device=-1):
        self._library.sim_launch_unseen(ctypes.c_double(milliseconds), name.encode(), device)

    def launch_in_backward(self, tensor, milliseconds):
        """Makes the tensor the result of a C++ function, whose backward bypasses the dispatcher."""
        address = ctypes.c_void_p(tensor._cdata)
        self._library.sim_add_cpp_function(address, ctypes.c_double(milliseconds))
        return tensor

    def set_cupti(self, **settings):
        for name, value in settings.items():
            self._library.sim_cupti_set(name.replace("_", " ").encode(), ctypes.c_long(value))

    def cupti(self, name):
        return self._library.sim_cupti_get(name.encode())

    def other_client(self, on):
        self._library.sim_other_client(on)

    def ignore_capture_modes(self):
        self._library.sim_ignore_modes()

    def wait_for(self, stream):
        """The current stream does, from C++."""
        self._library.sim_wait_stream(self._library.sim_stream(0, False), stream)

    def graph_methods(self):
        """In place of CUDAGraph's, for any object that stands for a graph."""
        library = self._library

        def capture_end(graph):
            assert not library.sim_capture(library.sim_stream(0, False), False), "it was broken"
            graph.number = library.sim_last_graph()

        return {
            "capture_begin": lambda _: library.sim_capture(library.sim_stream(0, False), True),
            "capture_end": capture_end,
            "replay": lambda graph: library.sim_replay(graph.number),
        }

    def idle(self, milliseconds):
        self._library.sim_idle(ctypes.c_double(milliseconds))

    def complete_late(self):
        self._library.sim_complete_late()

    def fault(self):
        self._library.sim_fault()

    def count(self, name):
        return self._library.sim_count(name.encode())

    def violations(self):
        return self._library.sim_violations().decode().splitlines()

    @contextlib.contextmanager
    def side_stream(self, joined=False):
        """With `joined`, the stream that was current waits for this one at the end."""
        previous, stream = (self._library.sim_stream(0, fresh) for fresh in (False, True))
        self._library.sim_use_stream(stream)
        try:
            yield stream
        finally:
            self._library.sim_use_stream(previous)
            if joined:
                self._library.sim_wait_stream(previous, stream)

    @contextlib.contextmanager
    def capture(self):
        """In global mode, as `torch.cuda.graph` does it."""
        with self.side_stream() as stream:
            self._library.sim_capture(stream, True)
            try:
                yield
            finally:
                broken = self._library.sim_capture(stream, False)
            assert not broken, "the capture was invalidated"

"""Writes small traces by hand, in the layout of torch.profiler. Times are microseconds."""

import itertools
import json

import flopsx

H100 = "NVIDIA H100 80GB HBM3"
GEMM = "void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_64x64>(Params)"
ADD = "void at::native::vectorized_elementwise_kernel<4, Add<float>>(int, Add<float>)"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


class Trace:
    def __init__(self, device=H100, rank=None, world_size=2):
        self.events, self.header = [], {"schemaVersion": 1}
        self.ids = itertools.count(1000)
        if device is not None:
            self.header["deviceProperties"] = [{"id": 0, "name": device}]
        if rank is not None:
            self.header["distributedInfo"] = {
                "backend": "nccl",
                "rank": rank,
                "world_size": world_size,
            }

    def event(self, cat, name, start, duration, thread=1, pid=77, args=None):
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": thread}
        self.events.append(event | {"ts": 1e9 + start, "dur": duration, "args": dict(args or {})})

    def op(self, name, start, duration, *shapes, dtype="c10::BFloat16", thread=1, args=None):
        if shapes:
            args = {"Input Dims": shapes, "Input type": [dtype] * len(shapes), **(args or {})}
            args.setdefault("Concrete Inputs", [""] * len(shapes))
        self.event("cpu_op", name, start, duration, thread, args=args)

    def forward(self, name, start, duration, *shapes, sequence):
        args = {"Sequence number": sequence, "Fwd thread id": 0}
        self.op(name, start, duration, *shapes, args=args)

    def node(self, name, start, duration, sequence, thread=2):
        args = {"Sequence number": sequence, "Fwd thread id": 1}
        wrapper = f"autograd::engine::evaluate_function: {name}"
        self.op(wrapper, start, duration, thread=thread, args=args)
        self.op(name, start, duration, thread=thread, args=args)

    def range(self, name, start, duration, thread=1):
        self.event("user_annotation", name, start, duration, thread)

    def steps(self, *times):
        for index, (start, end) in enumerate(itertools.pairwise(times)):
            self.range(f"ProfilerStep#{index}", start, end - start)

    def module(self, name, start, duration, thread=1):
        self.event("python_function", f"nn.Module: {name}", start, duration, thread)

    def launch(self, at, thread=1, name="cudaLaunchKernel"):
        """A call of 1 µs. Returns its correlation id."""
        correlation = next(self.ids)
        self.event("cuda_runtime", name, at, 1, thread, args={"correlation": correlation})
        return correlation

    def kernel(self, name, start, duration, correlation, stream=7, cat="kernel", args=None):
        args = {"correlation": correlation, **(args or {})}
        self.event(cat, name, start, duration, stream, pid=0, args=args)

    def run(self, name, at, start, duration, *shapes, kernel=GEMM, thread=1, **options):
        """An op of 4 µs on the host, with one kernel."""
        self.op(name, at, 4, *shapes, thread=thread, **options)
        self.kernel(kernel, start, duration, self.launch(at + 1, thread))

    def all_reduce(self, at, start, duration, elements=1000, group_size=2):
        facts = {"Collective name": "allreduce", "dtype": "Float", "Group size": group_size}
        facts |= {"In msg nelems": elements, "Out msg nelems": elements}
        self.op("c10d::allreduce_", at, 6)
        self.op("record_param_comms", at + 1, 4, args=facts | {"Process Group Name": "3"})
        self.range("nccl:all_reduce", at + 2, 3)
        self.kernel(NCCL, start, duration, self.launch(at + 3), stream=20)

    def text(self, **options):
        return json.dumps(self.header | {"traceEvents": self.events}, **options)

    def save(self, folder, name="trace.json"):
        (folder / name).write_text(self.text())
        return folder / name

    def load(self, folder):
        return flopsx.load(self.save(folder))


def one_product(**options):
    """A step of 100 µs, with a product of 64 × 32 × 16 whose kernel takes 50 µs."""
    trace = Trace(**options)
    trace.steps(0, 100)
    trace.module("Linear_0", 5, 20)
    trace.run("aten::mm", 10, 20, 50, [64, 32], [32, 16])
    return trace


def microseconds(seconds):
    return round(seconds * 1e6, 3)


def finding_kinds(profile):
    return [each.kind for each in profile.analysis.findings]

"""The list of the probes of every session. A new feature of capture is added here."""

from flopsx.capture.compile.aot_models import AotModels
from flopsx.capture.compile.compiled_graphs import CompiledGraphs
from flopsx.capture.compile.compiler import Compiler
from flopsx.capture.compile.dynamo_graphs import DynamoGraphs
from flopsx.capture.compile.scripted_costs import ScriptedCosts
from flopsx.capture.custom_functions import CustomFunctions
from flopsx.capture.device.direct_launches import DirectLaunches
from flopsx.capture.device.graph_replays import GraphReplays
from flopsx.capture.device.kernel_records import KernelRecords
from flopsx.capture.device.stream_waits import StreamWaits
from flopsx.capture.distributed.fsdp import Fsdp
from flopsx.capture.distributed.rank import Ranks
from flopsx.capture.distributed.waits import Waits
from flopsx.capture.hangs.watch import HangWatch
from flopsx.capture.libraries.functions import LibraryFunctions
from flopsx.capture.lines import Lines
from flopsx.capture.memory.allocations import Allocations
from flopsx.capture.memory.slot import ProfilerSlot
from flopsx.capture.meta.emulation import DeviceEmulation
from flopsx.capture.modules.checkpoints import Checkpoints
from flopsx.capture.modules.child_weights import ChildWeights
from flopsx.capture.modules.gradients import Gradients
from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.modules.ranges import Ranges
from flopsx.capture.probe.base import Probe
from flopsx.capture.steps.figures import StepFigures
from flopsx.capture.steps.sources.garbage import GcProbe
from flopsx.capture.steps.sources.generation import Generating
from flopsx.capture.steps.sources.loading import Loading
from flopsx.capture.steps.updates import Updates
from flopsx.capture.steps.warm_up import WarmUps
from flopsx.capture.taps import Taps
from flopsx.capture.tasks import Tasks
from flopsx.capture.timeline.recorder import TimelineRecorder

# Probes get each event in this order, and stop in the reverse order.
PROBES: list[type[Probe]] = [
    Taps,
    LibraryFunctions,
    ModuleCalls,
    CustomFunctions,
    ChildWeights,
    Compiler,
    CompiledGraphs,
    DynamoGraphs,
    AotModels,
    ScriptedCosts,
    GraphReplays,
    KernelRecords,
    DirectLaunches,
    Checkpoints,
    DeviceEmulation,
    Updates,
    Waits,
    StreamWaits,
    Fsdp,
    Ranges,
    Tasks,
    Loading,
    GcProbe,
    Generating,
    Ranks,
    HangWatch,
    ProfilerSlot,
    Allocations,
    TimelineRecorder,
    StepFigures,  # reads the module tree, so it follows the probes that add to the nodes
    WarmUps,  # corrects the step times, so it follows StepFigures
    Lines,  # names the slow steps' lines, so it follows both
    Gradients,  # may raise at the end of a step, so it comes last
]

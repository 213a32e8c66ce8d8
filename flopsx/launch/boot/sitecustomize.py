"""Runs first in every Python process of a job, and starts the agent once that process has a model.

Any interpreter may import this, with or without flopsx. So it imports nothing that Python's own
start-up has not loaded, and flopsx only when it starts the agent.
"""

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAME = "_flopsx_boot"  # of this module in sys.modules, and of `enter` in the watched modules
FOLDER = os.environ.get("FLOPSX_JOB")
STARTED = time.time()

# The first call of any of these shows that the process runs a model.
_SIGNS = (
    ("torch.nn.modules.module", "Module", "register_parameter"),
    ("torch.nn.modules.module", "Module", "_call_impl"),
)
_watched: "dict[int, tuple[Any, Any]]" = {}  # each function, and a copy that has its own code
_is_waiting = True
_starting = _thread.RLock()
_PATIENCE_SECONDS = 20  # for another thread's start, which may wait for this thread's import
_Function: "Any" = type(lambda: None)


class _TorchWatch:
    """A finder that finds nothing. It only notices that torch has defined its modules."""

    has_seen = False

    def find_spec(self, *_: object) -> None:
        if _is_waiting and not self.has_seen and all(_owner(*sign[:2]) for sign in _SIGNS):
            self.has_seen = True
            watch()


def _owner(module: str, name: str) -> "Any":
    return getattr(sys.modules.get(module), name, None)


def restart() -> None:
    """A forked child gets an agent of its own, if it runs a model."""
    global STARTED, _is_waiting, _starting
    STARTED, _is_waiting, _starting = time.time(), True, _thread.RLock()
    watch()


def watch() -> None:
    """Replace the functions' code, not the functions, which torch.compile knows by identity."""
    for number, (module, owner, name) in enumerate(_SIGNS):
        function: Any = getattr(_owner(module, owner), name, None)
        if isinstance(function, _Function) and not function.__closure__:
            if number not in _watched:
                _watched[number] = function, _Function(function.__code__, function.__globals__)
            function.__globals__[NAME] = enter
            source = "lambda *args, **kwargs: " + NAME + "(" + str(number) + ", args, kwargs)"
            function.__code__ = compile(source, __file__, "eval").co_consts[0]


def enter(number: int, args: "Any", kwargs: "Any") -> "Any":
    torch = sys.modules["torch"]
    function, copy = _watched[number]
    if getattr(torch.__spec__, "_initializing", False) or torch.compiler.is_compiling():
        return copy(*args, **kwargs)
    start()
    _restore_code()
    return function(*args, **kwargs)


def _restore_code() -> None:
    for function, copy in _watched.values():
        function.__code__ = copy.__code__


def start() -> None:
    """Start the agent, unless this process has one, is a loader's worker or lacks flopsx."""
    global _is_waiting
    if _starting.acquire(timeout=_PATIENCE_SECONDS):
        try:
            if _is_waiting:
                _is_waiting = False
                _start_agent()
        finally:
            _restore_code()
            _starting.release()


def _start_agent() -> None:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    if worker and worker.get_worker_info() is not None:
        return
    try:
        agent = _with_libraries(_import_agent)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name == "flopsx"):
            print("flopsx: the program runs without profiling:", error, file=sys.stderr)
        return
    agent.start(sys.modules[NAME])


def _import_agent() -> "Any":
    # The launcher may have been started from a checkout, which is not on this program's path.
    if os.environ.get("FLOPSX_PREFIX") == sys.prefix:
        sys.path.append(os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)))
    agent = __import__("flopsx.launch.agent", fromlist=["agent"])
    agent.prepare()
    return agent


def _with_libraries(function: "Any") -> "Any":
    """Call a function whose imports must find libraries, though the program has an html.py.

    Afterwards the program finds its own modules again, also those that it has yet to import.
    """
    finder = __import__("importlib.machinery", fromlist=["machinery"]).PathFinder
    standard, path = os.path.dirname(os.__file__), sys.path
    entries = [each for each in path if isinstance(each, str)]  # imports ignore any others
    own = [each for each in entries if not (each.startswith(standard) or "-packages" in each)]
    libraries = sorted(entries, key=own.__contains__)
    names = {*getattr(sys, "stdlib_module_names", ()), "hjson", "msgspec", "rich", "wrapt"}
    folders = [each or "." for each in own if os.path.isdir(each or ".")]
    listings = (os.listdir(each) for each in folders if os.access(each, os.R_OK))
    names &= {entry.partition(".")[0] for listing in listings for entry in listing}

    def origin(name: str, where: "list[str]") -> "str | None":
        return getattr(finder.find_spec(name, where), "origin", None)

    def take(name: str) -> "dict[str, Any]":
        found = [each for each in list(sys.modules) if each.partition(".")[0] == name]
        return {each: sys.modules.pop(each) for each in found}

    shadowed = [each for each in names if origin(each, path) != origin(each, libraries)]
    aside = [take(name) for name in shadowed]
    sys.path = libraries
    try:
        return function()
    finally:
        sys.path = path
        for name, modules in zip(shadowed, aside):  # noqa: B905 (for any interpreter)
            take(name)
            sys.modules.update(modules)


def _run_the_programs_own() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != here]
    this = sys.modules[NAME] = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if FOLDER:
        sys.meta_path.insert(0, _TorchWatch())
    _run_the_programs_own()

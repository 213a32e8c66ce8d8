"""Runs a script or a module in this process, as Python itself would."""

import builtins
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType


def run_program(target: str, arguments: Sequence[str], is_module: bool) -> None:
    """Run the program. Show an exception without flopsx's frames, and raise it for the status."""
    # The module stays __main__ for good, since pickle and multiprocessing look there until exit.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    has_own_folder = not getattr(sys.flags, "safe_path", sys.flags.isolated)
    if has_own_folder:
        del sys.path[0]
    # The function that the interpreter calls for -m, folders and zip files.
    run_as_main: Callable[..., object] = vars(runpy)["_run_module_as_main"]
    try:
        if is_module:
            sys.path[:0] = [os.getcwd()] * has_own_folder
            run_as_main(target)
        elif pkgutil.get_importer(target) is not None:
            sys.path.insert(0, os.path.abspath(target))
            run_as_main("__main__", alter_argv=False)
        else:
            sys.path[:0] = [os.path.dirname(os.path.realpath(target))] * has_own_folder
            _run_file(os.path.join(os.getcwd(), target), main)
    except SystemExit:
        raise
    except BaseException as error:
        frames = _without_own_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.excepthook = lambda *_: None
        raise


def _run_file(path: str, main: ModuleType) -> None:
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    exec(code, vars(main))


def _without_own_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    return frames

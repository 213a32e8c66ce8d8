"""Holds the profiler of an interface that has no `with` block to end it."""

import sys

from flopsx.capture.profiler import Profiler, abort


class Holder:
    """The profiler stops when its holder is gone, so a run that was cut off blocks no other."""

    profiler: Profiler | None = None

    def start(self, profiler: Profiler) -> None:
        self.drop()
        try:
            self.profiler = profiler
            profiler.start()
        except BaseException:
            self.drop()
            raise

    def drop(self) -> None:
        if self.profiler is not None:
            abort(self.profiler)
            self.profiler = None

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.drop()

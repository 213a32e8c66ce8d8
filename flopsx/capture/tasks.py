"""Makes regions follow the asyncio task that entered them, and the tasks that it starts.

The extension nests scopes by thread. So a task's open regions are kept in its context, and their
frames are on the thread's stack only while the task runs.
"""

import asyncio
import contextvars
import threading
from dataclasses import dataclass
from typing import Any

from flopsx.capture.modules.module_calls import ModuleCalls
from flopsx.capture.native import native
from flopsx.capture.probe.base import Probe
from flopsx.capture.probe.context import Context
from flopsx.capture.probe.dynamo import never_compiled, only_callees_compiled
from flopsx.capture.probe.patches import Method, Patch, Patches, followed_by


@dataclass(eq=False, slots=True)
class _Entry:
    """One entry of a region. `key` is the region, or the token of a `record_function` range."""

    key: object
    site: int
    recording: native.Recording | None  # None once the region has been left


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: dict[_Entry, int] = {}  # the token of each entry that is on this stack


_entered: contextvars.ContextVar[tuple[_Entry, ...]] = contextvars.ContextVar("flopsx", default=())
_open: dict[object, list[_Entry]] = {}  # by key, for a region that another task leaves
_thread = _Thread()


def is_in_event_loop() -> bool:
    return asyncio.events._get_running_loop() is not None


def notice_loop(*_: object) -> None:
    """Hear of this thread's `record_function` ranges if it runs an event loop."""
    native.listen_to_ranges(_on_range if is_in_event_loop() else None)


@never_compiled
def _switch_to(entries: tuple[_Entry, ...]) -> None:
    """Make this thread's frames those of the entries that are still open."""
    frames = _thread.frames
    if not frames and not entries:
        return
    wanted = [entry for entry in entries if entry.recording]
    while list(frames) != wanted[: len(frames)]:
        entry, token = frames.popitem()
        # A range may end within a module, whereas a region ends the frame of its declared cost.
        (native.leave_range if isinstance(entry.key, int) else native.leave)(token)
    for entry in wanted[len(frames) :]:
        frames[entry] = entry.recording.resume_region(entry.site) if entry.recording else 0


def leave_in_task(key: object, in_any_task: bool) -> bool:
    """Leave this task's latest entry with the key, if there is one."""
    if not (entries := _open.get(key)):
        return False
    own = [entry for entry in _entered.get() if entry.key == key and entry.recording]
    if not own and not in_any_task:
        return False
    entry = (own or entries)[-1]
    entry.recording = None
    entries.remove(entry)
    if not entries:
        del _open[key]
    _entered.set(tuple(each for each in _entered.get() if each.recording))
    _switch_to(tuple(_thread.frames))
    return True


class Tasks(Probe):
    """Follows the switches between tasks, once a region has been entered in an event loop."""

    def __init__(self, context: Context) -> None:
        loop = Patch("asyncio.events", "", "_set_running_loop", followed_by(notice_loop))
        super().__init__(context, [loop])
        self._switches = Patches([Patch("asyncio.events", "Handle", "_run", self._run)])
        self._is_following = self._is_watching = False

    def start(self) -> None:
        super().start()
        _running[:] = [self]

    def stop(self) -> None:
        super().stop()
        self._switches.undo()
        self._is_following = self._is_watching = False
        _switch_to(())
        _running.clear()

    def enter(self, key: object, site: int) -> int:
        """Enter a region in the running task, and return the token of its frame."""
        self._follow()
        entered = tuple(each for each in _entered.get() if each.recording)
        _switch_to(entered)
        entry = _Entry(key, site, self.context.recording)
        _open.setdefault(key, []).append(entry)
        _entered.set((*entered, entry))
        token = _thread.frames[entry] = self.context.recording.enter_region(site)
        return token

    def _follow(self) -> None:
        loop = asyncio.get_running_loop()
        is_standard = isinstance(loop, asyncio.BaseEventLoop)
        if not is_standard and not self._is_watching:
            # A loop such as uvloop has no hook, so a switch shows only when a model is called.
            self._is_watching = True
            self.context.probe(ModuleCalls).watch(self._on_model_call)
        if not self._is_following:
            self._is_following = True
            self._switches.apply()
        if not _thread.frames:
            # The running callback may not be wrapped, and the loop's next wait is in no region.
            loop.call_soon(_switch_to, (), context=contextvars.Context())

    def _on_model_call(self, *_: object) -> None:
        if is_in_event_loop():
            if any(each.recording for each in _entered.get()):
                self._follow()
            _switch_to(_entered.get())

    @only_callees_compiled
    def _run(self, run: Method, handle: Any) -> Any:
        _switch_to(handle._context.get(_entered, ()))
        try:
            return run(handle)
        finally:
            _switch_to(())


_running: list[Tasks] = []  # the probe of the running session, if there is one


@never_compiled
def _on_range(site: int, token: int) -> bool:
    if not site:
        return leave_in_task(token, in_any_task=True)
    if not _running or not is_in_event_loop():
        return False
    _running[0].enter(token, site)
    return True

"""Makes generated code call `native.mark` before each of its calls, while a profile runs.

Only the functions' bytecode is replaced. Line numbers, the source and Inductor's caches stay.
"""

import ast
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from flopsx.capture.compile.graph.calls import Calls
from flopsx.capture.native import native

_MARK = "__flopsx_mark__"
# Graphs with equal source share their functions, and so must share their marks.
_numbered: dict[str, int] = {}


class MarkedCode:
    def __init__(self, calls: Calls, key: str) -> None:
        self.number = _numbered.setdefault(key, len(_numbered) + 1)
        self._calls = {call.statement: index for index, call in enumerate(calls.all)}
        self._partitions = {each: at for at, each in enumerate(calls.partitions, len(calls.all))}
        self._end = len(calls.all) + len(calls.partitions) + 1
        self.by_name: dict[str, CodeType] = {}
        for function in calls.functions:
            # The last call must end here, since a graph capture may end and be replayed after it.
            last = function.body[-1]
            guarded = ast.Try(self._marked(function.body), [], [], [self._mark(self._end, last)])
            function.body = [ast.copy_location(guarded, last)]
            module = compile(ast.Module([function], []), "", "exec", dont_inherit=True)
            codes = (each for each in module.co_consts if isinstance(each, CodeType))
            self.by_name[function.name] = next(codes)
        del self._calls, self._partitions

    def _marked(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Mark each call right after the previous call, to include its allocations in the call."""
        marked: list[ast.stmt] = []
        start = 0
        for statement in statements:
            marked.append(statement)
            if statement in self._calls:
                marked.insert(start, self._mark(self._calls[statement], marked[start]))
                start = len(marked)
            elif isinstance(statement, ast.With):
                statement.body = self._marked(statement.body)
                start = len(marked)
            elif statement in self._partitions:
                # A partition may replay a captured graph, which is not part of the previous call.
                marked.insert(-1, self._mark(self._partitions[statement], statement))
                marked.append(self._mark(self._end, statement))
                start = len(marked)
        return marked

    def _mark(self, index: int, beside: ast.stmt) -> ast.stmt:
        (mark,) = ast.parse(f"{_MARK}({self.number << native.CALL_BITS | index})").body
        for node in ast.walk(mark):
            ast.copy_location(node, beside)
        return mark


class Marks:
    """Gives generated functions their marked code, and restores the original code later."""

    def __init__(self) -> None:
        self._originals: dict[FunctionType, CodeType] = {}

    def apply(self, code: MarkedCode, graph: Any) -> None:
        functions = [each for each in _functions_of(graph) if each.__name__ in code.by_name]
        if not any(each.__name__ == "call" for each in functions):
            raise LookupError("its generated functions could not be found")
        for function in functions:
            original = self._originals.setdefault(function, function.__code__)
            function.__globals__[_MARK] = native.mark
            marked = code.by_name[function.__name__]
            function.__code__ = marked.replace(co_filename=original.co_filename)

    def undo(self) -> None:
        for function, original in list(self._originals.items()):
            function.__code__ = original
        self._originals.clear()


def _functions_of(graph: Any) -> Iterator[FunctionType]:
    loaded = sys.modules["torch._inductor.codecache"].PyCodeCache.modules
    if runner := getattr(graph, "compiled_fn_runner", None):
        spaces = [runner.call.__globals__]
    else:
        spaces = [vars(each) for each in loaded if getattr(each, "key", None) == graph.cache_key]
    for space in spaces:
        for value in list(space.values()):
            function = getattr(value, "__func__", value)
            if isinstance(function, FunctionType) and function.__globals__ is space:
                yield function

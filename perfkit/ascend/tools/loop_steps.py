"""Counting what one step of each loop does, in the compiler's IR before `convert-hivm-to-std`."""

import ast
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

NO_LOOP = "outside the loops"
_MEMORIES = {"gm": "GM", "ub": "UB", "cbuf": "L1", "cc": "L0C", "ca": "L0A", "cb": "L0B"}
_COPIES = ("hivm.hir.load", "hivm.hir.store", "hivm.hir.copy", "hivm.hir.nd2nz", "hivm.hir.fixpipe")
_SAME_VALUE = r"arith\.(index_cast|extsi|extui|trunci)|memref\.(cast|collapse_shape|expand_shape)"
_VALUE = r"%[\w#-]+"
_MEMREF = r"memref<((?:[\d?]+x)*)[a-z]+(\d*)"


class Copy(NamedTuple):
    """Copies of one size along one route. A masked copy counts with the size of a whole tile."""

    source: str
    destination: str
    bytes: int
    repeats: int

    def __str__(self) -> str:
        return f"{self.repeats} × {self.bytes:,} B {self.source}→{self.destination}"


@dataclass(frozen=True)
class LoopStep:
    """What one core does in one step of a loop of the source, without the source's loops inside it."""

    loop: str
    """The loop's first line, or `NO_LOOP`."""
    depth: int
    core: str
    transfers: tuple[Copy, ...] = ()
    scalar_loads: int = 0
    scalar_stores: int = 0
    scalar_ub_accesses: int = 0
    handshakes: int = 0
    """How often this core waits for a core of the other kind."""
    is_complete: bool = True
    """False if the IR does not show a size or a number of repeats. The counts are then too low."""

    @property
    def copies(self) -> int:
        return sum(copy.repeats for copy in self.transfers)

    @property
    def copy_bytes(self) -> int:
        return sum(copy.repeats * copy.bytes for copy in self.transfers)

    def summary(self) -> str:
        """Return the counts that are not 0 as text."""
        counts = [
            (self.copies, "copy of {:,} bytes", "copies of {:,} bytes in all"),
            (self.scalar_loads, "scalar load", "scalar loads"),
            (self.scalar_stores, "scalar store", "scalar stores"),
            (self.scalar_ub_accesses, "scalar access to UB", "scalar accesses to UB"),
            (self.handshakes, "handshake", "handshakes"),
        ]
        parts = [
            f"{number:,} {(singular if number == 1 else plural).format(self.copy_bytes)}"
            for number, singular, plural in counts
            if number
        ]
        if not self.is_complete:
            parts.append("more that the IR does not show")
        return ", ".join(parts)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "LoopStep":
        return replace(cls(**fields), transfers=tuple(Copy(*copy) for copy in fields["transfers"]))


@dataclass
class _Operation:
    text: str
    body: list["_Operation"] = field(default_factory=list)
    closing: str = ""
    """The line that ends the body. It has the attributes and the source location."""

    @property
    def name(self) -> str:
        return self.text.partition(" = ")[2 if self.text.startswith("%") else 0].split()[0].partition("[")[0]

    @property
    def result(self) -> str:
        return self.text.split()[0]

    @property
    def operands(self) -> list[str]:
        return re.findall(_VALUE, self.text)[1 if self.text.startswith("%") else 0 :]


@dataclass
class _Tally:
    loop: str
    depth: int
    location: str = ""
    copies: Counter[tuple[str, str, int]] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    is_complete: bool = True


def loop_steps(ir: str) -> tuple[tuple[LoopStep, ...], bool | None]:
    """Return the steps of each core, and whether both vector cores of a cube core work.

    The second is None unless the kernel uses both kinds of core. Otherwise a program has one core.
    """
    steps: list[LoopStep] = []
    both_work = None
    for function in _functions(_parsed(ir)):
        kind = re.search(r"func_core_type<(AI[CV])>", function.text)
        if not kind or "hacc.entry" not in function.text:
            continue
        core = "cube" if kind[1] == "AIC" else "vector"
        walker = _Walker(function)
        for tally in walker.tallies:
            transfers = tuple(Copy(*copy, repeats) for copy, repeats in tally.copies.items())
            step = LoopStep(
                tally.loop, tally.depth, core, transfers, **tally.counts, is_complete=tally.is_complete
            )
            steps.append(step)
        if core == "vector" and "hivm.part_of_mix" in function.text:
            both_work = walker.second_core_writes
    return tuple(steps), both_work


class _Walker:
    """Goes through one core's function. The compiler's own loops count in the source's loop around them."""

    def __init__(self, function: _Operation) -> None:
        self.tallies = [_Tally(NO_LOOP, 0)]
        self.second_core_writes = False
        self._limits: dict[str, float] = {}
        """The largest value of an integer, or the most elements of a buffer."""
        self._core_indices: set[str] = set()
        self._first_core_tests: set[str] = set()
        self._walk(function.body, self.tallies[0], 1, False)

    def _walk(self, body: list[_Operation], tally: _Tally, repeats: int, first_core_only: bool) -> None:
        for operation in body:
            if operation.name in ("scf.for", "scf.while"):
                self._loop(operation, tally, repeats, first_core_only)
            elif operation.closing:
                is_guard = not self._first_core_tests.isdisjoint(operation.operands)
                self._walk(operation.body, tally, repeats, first_core_only or is_guard)
            else:
                self._follow(operation)
                self._count(operation, tally, repeats, first_core_only)

    def _loop(self, loop: _Operation, tally: _Tally, repeats: int, first_core_only: bool) -> None:
        location = loop.closing.partition(" loc(")[2]
        if header := _source_loop(location):
            # To overlap steps, the compiler splits a loop into nested ones. All have the same location.
            if location != tally.location:
                tally = _Tally(header, tally.depth + 1, location)
                self.tallies.append(tally)
            self._walk(loop.body, tally, 1, first_core_only)
            return
        trips = math.inf
        if loop.name == "scf.for":
            first, stop, step = map(self._limit, loop.operands[1:4])
            trips = (stop - first) / step if math.isfinite(first + step) else math.inf
        if not math.isfinite(trips):
            tally.is_complete, trips = False, 1
        self._walk(loop.body, tally, repeats * math.ceil(trips), first_core_only)

    def _count(self, operation: _Operation, tally: _Tally, repeats: int, first_core_only: bool) -> None:
        name = operation.name
        memories = [
            _MEMORIES.get(space, space) for space in re.findall(r"address_space<(\w+)>", operation.text)
        ]
        if name in _COPIES and memories[0] != memories[1]:
            size_bytes = self._copied_bytes(operation, memories)
            if not math.isfinite(size_bytes):
                tally.is_complete, size_bytes = False, 0
            tally.copies[memories[0], memories[1], math.ceil(size_bytes)] += repeats
            if memories[0] == "UB" and self._core_indices and not first_core_only:
                self.second_core_writes = True
        elif name in ("memref.load", "memref.store") and memories:
            in_memory = "scalar_loads" if name == "memref.load" else "scalar_stores"
            tally.counts[in_memory if memories[0] == "GM" else "scalar_ub_accesses"] += repeats
        elif name == "hivm.hir.sync_block_wait":
            tally.counts["handshakes"] += repeats
        elif "GM" in memories and re.match(r"hivm\.hir\.(?!pointer_cast|dcci)|func\.call|call", name):
            tally.is_complete = False

    def _copied_bytes(self, copy: _Operation, memories: list[str]) -> float:
        types = re.findall(_MEMREF, copy.text)[:2]
        elements = min(
            min(self._limit(buffer), math.prod(_sizes(shape)))
            for buffer, (shape, _) in zip(copy.operands, types, strict=False)
        )
        bits = int(types[0 if memories[0] == "GM" else 1][1] or 64)
        # The 950's cube can write half of a product to each vector core. The IR shows one half.
        halves = 2 if re.search(r"dual_dst_mode = <\w+_SPLIT>", copy.text) else 1
        return elements * halves * bits / 8

    def _limit(self, value: str) -> float:
        return int(value) if value.isdigit() else self._limits.get(value, math.inf)

    def _follow(self, operation: _Operation) -> None:
        """Record what is known about an operation's result."""
        if not operation.text.startswith("%"):
            return
        name, result, operands = operation.name, operation.result, operation.operands
        self._limits[result] = self._result_limit(operation)
        # The IR uses a name again after its block has ended.
        self._first_core_tests.discard(result)
        uses_core_index = not self._core_indices.isdisjoint(operands)
        if name == "hivm.hir.get_sub_block_idx" or (uses_core_index and re.fullmatch(_SAME_VALUE, name)):
            self._core_indices.add(result)
        elif uses_core_index and name == "arith.cmpi":
            self._first_core_tests.add(result)

    def _result_limit(self, operation: _Operation) -> float:
        name, text = operation.name, operation.text
        limits = list(map(self._limit, operation.operands))
        shapes = [_sizes(shape) for shape, _ in re.findall(_MEMREF, text)]
        if number := re.search(r"arith\.constant (\d+) : (index|i\d+)", text):
            return int(number[1])
        if re.fullmatch(_SAME_VALUE, name):
            return min([limits[0], *map(math.prod, shapes)])
        if name in ("arith.minsi", "arith.minui"):
            return min(limits)
        if name in ("arith.maxsi", "arith.maxui"):
            return max(limits)
        if name == "affine.min" and (results := re.search(r"-> \((.*)\)>", text)):
            return min(self._limit(term.strip()) for term in results[1].split(","))
        if name == "memref.subview":
            sizes = re.findall(r"\[(.*?)\]", text)[1].split(", ")
            return min(limits[0], math.prod(map(min, map(self._limit, sizes), shapes[0])))
        if name == "memref.reinterpret_cast" and (listed := re.search(r"sizes: \[(.+?)\]", text)):
            return math.prod(map(self._limit, listed[1].split(", ")))
        return math.prod(shapes[-1]) if shapes else math.inf


def _sizes(shape: str) -> list[float]:
    return [math.inf if size == "?" else int(size) for size in shape.split("x")[:-1]]


def _parsed(ir: str) -> _Operation:
    """Return the IR as a tree. An `else` or `do` region continues the body of its operation."""
    open_operations = [_Operation("file")]
    for line in filter(None, map(str.strip, ir.splitlines())):
        if not line.startswith("}"):
            open_operations[-1].body.append(operation := _Operation(line))
            if line.endswith("{"):
                open_operations.append(operation)
        elif not line.endswith("{"):
            open_operations.pop().closing = line
    return open_operations[0]


def _functions(operation: _Operation) -> Iterator[_Operation]:
    for inner in operation.body:
        if inner.name == "func.func":
            yield inner
        else:
            yield from _functions(inner)


def _source_loop(location: str) -> str:
    """Return the first line of the `for` or `while` statement at a location, or "" if there is none."""
    place = re.search(r'"([^"]+\.py)":(\d+)', location)
    if not place:
        return ""
    # MLIR writes each byte of a character that is not ASCII as a backslash and two digits.
    path = re.sub(rb"\\([0-9A-F]{2})", lambda byte: bytes.fromhex(byte[1].decode()), place[1].encode())
    for node in ast.walk(ast.parse(Path(path.decode()).read_bytes())):
        if isinstance(node, ast.For | ast.While):
            header = node.iter if isinstance(node, ast.For) else node.test
            if node.lineno <= int(place[2]) <= (header.end_lineno or 0):
                return ast.unparse(node).partition(":\n")[0]
    return ""

"""Running a variant's host code as if on an NPU, and recording its Triton launches. No kernel runs."""

import importlib
import inspect
import math
import re
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor
from torch.utils._pytree import tree_leaves

from perfkit.ascend.tools.triton_source import OP, described, is_jit_function
from perfkit.chips import Chip
from perfkit.core.case import Case
from perfkit.core.kernel import Kernel
from perfkit.core.rules import Arguments
from perfkit.core.variant import Variant
from perfkit.errors import ContractError, Refused
from perfkit.kernels.triton.as_npu import AsNpu
from perfkit.kernels.triton.target import Step, Target, aiming_at
from perfkit.plain import plain

_READS_VALUES = (
    *("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__"),
    *("nonzero", "unique", "masked_select", "equal", "allclose"),
)


class Recorded(NamedTuple):
    """One launch. `config` names one of `triton.autotune`'s configurations, or is empty."""

    kernel: str
    config: str
    programs: int
    options: dict[str, Any]
    code: dict[str, Any]


class Recording(NamedTuple):
    tiling: dict[str, Any]
    """The variant's tiling, with its defaults filled in."""
    launches: list[Recorded]
    refusal: str = ""
    """Why the operator's contract or the tiling's rules refuse the call on this chip."""


class NeedsValues(Exception):
    """The host code needs the values of a meta tensor, as `.item()` does."""


def record(
    case: Case, inputs: Arguments, device: str, kernel: Kernel, variant: Variant, chip: Chip
) -> Recording:
    """Return the launches that a variant would make on the chip. `inputs` are on `device`: meta or cpu."""
    try:
        return _Recorder(chip, device).run(case, inputs, kernel, variant)
    except ContractError as error:
        if error.op == OP or isinstance(error, Refused):
            raise
        return Recording({}, [], str(error))
    except (Exception, SystemExit) as error:
        if device == "meta" and not kernel.built_in and _is_about_meta(error):
            raise NeedsValues from error
        line = traceback.extract_tb(error.__traceback__)[-1].line
        cause = f"{type(error).__name__}: {str(error) or line}"
        reason = f"the host code failed without a device, so the kernels were not checked ({cause})"
        raise Refused(OP, reason) from error


def _is_about_meta(error: BaseException) -> bool:
    return isinstance(error, RuntimeError | TypeError) and bool(
        re.search(r"\bmeta\b|_meta", str(error).lower())
    )


class _Recorder(AsNpu):
    def __init__(self, chip: Chip, device: str) -> None:
        super().__init__(chip, device)
        self.launches: list[Recorded] = []
        self._inputs: set[int] = set()
        self._unknown: dict[int, Tensor] = {}
        """Memory that a kernel may have written, by address. Holding it stops reuse of the address."""
        self._own_error: Exception | None = None
        """The first error that a real run would not have."""

    def run(self, case: Case, inputs: Arguments, kernel: Kernel, variant: Variant) -> Recording:
        chip = self.chip
        arguments = case.check_inputs(inputs, chip.family.value, contents=False)
        self._inputs = set(_memory_of(arguments))
        target = Target(chip.name, chip.family, chip.cube_cores, chip.vector_cores, self.add_step)
        try:
            # perfkit's own host code reads only shapes, and needs no Triton.
            with aiming_at(target), nullcontext() if kernel.built_in else self._patched():
                launch = kernel.launch(variant, case.op, arguments)
                launch.function(**arguments)
        finally:
            # Host code that caught it went on along a path that a real run does not take.
            if self._own_error:
                raise self._own_error
        return Recording(plain(launch.tiling), self.launches)

    def add_step(self, step: Step) -> None:
        with self._keeping_own_error():
            code = described(step.kernel, step.arguments)
        self.launches.append(Recorded(step.kernel.rpartition(".")[2], "", step.programs, step.options, code))
        self._mark_unknown(step.arguments, self._inputs)

    def add(self, kernel: Any, grid: Any, args: Any, keywords: dict[str, Any], config: str = "") -> None:
        """Record a launch of a `triton.jit` function, or of a wrapper around one."""
        if is_jit_function(kernel):
            self._add_function(kernel, grid, args, keywords, config)
        elif hasattr(kernel, "configs"):
            # This is how Triton's autotuner gives the positional arguments to its pruning functions.
            kernel.nargs = dict(zip(kernel.arg_names, args, strict=False))
            choices = kernel.configs
            if len(choices) > 1:
                choices = kernel.prune_configs(keywords | {"grid": grid, "warmup": False})
            kernel.nargs = None
            if not choices:
                raise Refused(OP, "an autotuned kernel lists no configurations, so it was not checked")
            # Host code may read this after a launch.
            kernel.best_config = choices[0]
            for choice in choices:
                settings = choice.all_kwargs()
                shown = {name: value for name, value in settings.items() if _is_set(choice, name)}
                label = ", ".join(f"{name}={value}" for name, value in shown.items()) or "the defaults"
                self.add(kernel.fn, grid, args, dict(**keywords, **shown), label)
        else:
            keywords = dict(keywords)
            for name, heuristic in getattr(kernel, "values", {}).items():
                keywords[name] = heuristic(dict(zip(kernel.arg_names, args, strict=False)) | keywords)
            self.add(kernel.fn, grid, args, keywords, config)

    def _add_function(self, kernel: Any, grid: Any, args: Any, keywords: dict[str, Any], config: str) -> None:
        signature = inspect.signature(kernel.fn)
        options = {name: value for name, value in keywords.items() if name not in signature.parameters}
        bound = signature.bind(*args, **{name: keywords[name] for name in keywords if name not in options})
        bound.apply_defaults()
        # triton-ascend also takes options as `triton.jit(options=...)`.
        options |= getattr(kernel, "bishengir_option", None) or {}
        sizes = grid(dict(bound.arguments)) if callable(grid) else grid
        if len(sizes) > 3:
            raise ValueError(f"a grid has at most 3 axes, and that of {kernel.fn.__name__} has {len(sizes)}")
        programs = math.prod(map(int, sizes))
        code = described(kernel, bound.arguments)
        self.launches.append(Recorded(kernel.fn.__name__, config, programs, plain(options), code))
        self._mark_unknown(dict(bound.arguments), self._inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_unknown = bool(self._unknown) and not self._unknown.keys().isdisjoint(_memory_of((args, kwargs)))
        with self._keeping_own_error():
            if name == "data_ptr" and args[0].is_meta:
                # Its address would be 0, which C code may then read.
                raise RuntimeError("a meta tensor has no memory")
            if is_unknown and name in _READS_VALUES:
                reason = (
                    f"the host code reads a kernel's result with {name}, and no kernel runs in this check"
                )
                raise Refused(OP, reason)
            result = super().__torch_function__(func, types, args, kwargs)
        if is_unknown:
            self._mark_unknown(args[0] if name == "__setitem__" else result)
        return result

    def _mark_unknown(self, values: Any, but: set[int] | frozenset[int] = frozenset()) -> None:
        self._unknown |= {key: tensor for key, tensor in _memory_of(values).items() if key not in but}

    @contextmanager
    def _keeping_own_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if _is_about_meta(error) or (isinstance(error, ContractError) and error.op == OP):
                self._own_error = self._own_error or error
            raise

    @contextmanager
    def _patched(self) -> Iterator[None]:
        def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **keywords: Any) -> None:
            if not warmup:
                with self._keeping_own_error():
                    self.add(kernel, grid, args, keywords)

        with ExitStack() as stack:
            for kind in _kernel_classes():
                if "run" in vars(kind):
                    stack.enter_context(mock.patch.object(kind, "run", run))
            with self.applied():
                yield


def _is_set(config: Any, name: str) -> bool:
    """Return whether a `triton.Config` has a value of the user's for `name`, and not Triton's default."""
    return name in config.kwargs or getattr(config, name) != getattr(type(config)({}), name)


def _memory_of(values: Any) -> dict[int, Tensor]:
    """Return the tensors that have values, by the address of their memory."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_meta]
    return {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors if tensor.numel()}


def _kernel_classes() -> list[type]:
    """Return Triton's classes of things that can be launched, and the user's subclasses."""
    try:
        runtime = importlib.import_module("triton.runtime")
    except ImportError:
        return []
    with suppress(ImportError):
        importlib.import_module("triton.runtime.interpreter")
    # triton-ascend has a second copy of the base class, under JITFunction.
    bases = (runtime.KernelInterface, *runtime.JITFunction.__mro__)
    classes = list({base for base in bases if base.__name__ == "KernelInterface"})
    for kind in classes:
        classes += [subclass for subclass in kind.__subclasses__() if subclass not in classes]
    return classes

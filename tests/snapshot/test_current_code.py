"""A worker runs what the caller would run now, or its row fails and names what differs."""

import importlib
import sys
import threading

import pytest
import torch

import perfkit as pk
from perfkit.workers.process import LocalLauncher
from tests.brief import sweep
from tests.snapshot.probes import Probe

SETTINGS = """
import dataclasses, enum, functools, logging, threading, types

@dataclasses.dataclass
class Settings:
    tile: int = 1
    lock: object = dataclasses.field(default_factory=threading.Lock)

class Limits:
    tile = 1
    @classmethod
    def get(cls):
        return cls.tile

class Mode(enum.Enum):
    SLOW, FAST = 1, 2

def counter():
    count = 1
    def put(value):
        nonlocal count
        count = value
    return put, lambda: count

TILE, _TILE, OPTIONS, FAST, MODE = 1, 1, {"tile": [1]}, False, Mode.SLOW
settings, log, (put, get) = Settings(), logging.getLogger(__name__), counter()

def set_fast(is_fast):
    global FAST
    if is_fast != FAST:
        FAST = is_fast

def choose(tile=TILE):
    return tile

@functools.cache
def cached():
    return TILE

@functools.lru_cache(maxsize=4, typed=True)
def cached_with(scale, offset=0):
    return TILE * scale + offset

def tile():
    with settings.lock:
        values = settings.tile, _TILE, OPTIONS["tile"][0], FAST, MODE.value, Limits.get(), get(), choose()
    return *values, TILE, globals().get("EXTRA"), cached(), cached_with(2, offset=1), cached_with(3)
"""
CHANGES = """
config.tile()
config.TILE = 2
config.settings.tile = 3
config._TILE = 4
config.OPTIONS["tile"][0] = 5
config.set_fast(True)
config.MODE = config.Mode.FAST
config.Limits.tile = 6
config.put(7)
config.choose = lambda: 8
config.EXTRA = 9
"""


@pytest.mark.parametrize(
    ("top", "inside", "expression"),
    [
        ("from ours.config import tile", "pass", "tile()"),
        ("import ours.config", "pass", "ours.config.tile()"),
        ("from helper import late", "pass", "late()"),
        ("", "from ours import config", "config.tile()"),
        ("", "import unloaded", "unloaded.tile()"),
        ("import importlib", "pass", "importlib.import_module('hel' + 'PER'.lower()).late()"),
        ("import sys", "pass", "sys.modules.get('ours.config').tile()"),
    ],
)
def test_every_change_is_seen_however_the_kernel_reaches_it(project, tmp_path, top, inside, expression):
    helper = "def late():\n    import ours.config\n    return ours.config.tile()"
    config, _ = project(ours__config=SETTINGS, helper=helper)
    (tmp_path / "unloaded.py").write_text("from ours.config import tile")
    exec(CHANGES, {"config": config})
    probe = Probe(expression, top, inside)
    assert probe.in_worker() == probe.here() == "(3, 4, 5, True, 2, 6, 7, 8, 2, 9, 1, 3, 3)"


def test_a_setter_inside_the_kernel_reaches_the_functions_of_its_module(project):
    project(config=SETTINGS)
    probe = Probe("config.tile()", "import config", "config.put(5); config._TILE = 6")
    assert probe.in_worker() == probe.here()


def test_an_edit_counts_once_it_is_reloaded_and_an_old_function_stays_old(project, tmp_path):
    (helper,) = project(helper="SCALE = 1\ndef tile():\n    return 1 * SCALE")
    by_module, by_name = (
        Probe("helper.tile()", "import helper"),
        Probe("tile()", "from helper import tile", name="old"),
    )
    (tmp_path / "helper.py").write_text("SCALE = 10\ndef tile():\n    return 2 * SCALE")
    assert by_module.in_worker() == "1"
    importlib.reload(helper)
    assert (by_module.in_worker(), by_name.in_worker()) == (by_module.here(), by_name.here()) == ("20", "10")


OBJECTS = """
import concurrent.futures, contextvars, enum, functools, logging, threading, numpy, torch
class Plugin:
    def __init_subclass__(cls, key):
        cls.key = key
class Mine(Plugin, key=1):
    pass
class Size(enum.Enum):
    SMALL = 2, 3
    def __init__(self, rows, columns):
        self.rows = rows
class Forgetful:
    def __getstate__(self):
        return {}
variable, local, forgetful = contextvars.ContextVar("tile", default=0), threading.local(), Forgetful()
log, double = logging.getLogger("objects"), functools.singledispatch(lambda x: 0)
double.register(int, lambda x: 2 * x)
pool = concurrent.futures.ThreadPoolExecutor(1, initializer=int)
workspace = torch.zeros(4, 2)
column, array = workspace[:, 1], workspace.numpy()[::-2]
def values():
    workspace[3] = 9
    state = variable.get(), local.tile, forgetful.tile, log.level, double(4), pool.submit(int, "7").result()
    return Mine.key, Size.SMALL.rows, *state, column[3].item(), array[0, 0].item(), array.strides
"""


def test_objects_that_pickle_would_refuse_or_change(project):
    (objects,) = project(objects=OBJECTS)
    objects.variable.set(3)
    objects.local.tile, objects.forgetful.tile = 4, 5
    objects.log.setLevel(6)
    probe = Probe("values()", "from objects import values")
    assert probe.in_worker() == probe.here() == "(1, 2, 3, 4, 5, 6, 8, 7, 9.0, 9.0, (-16, 4))"


def test_a_module_that_was_compiled_in_place_stays_compiled_and_global_hooks_apply():
    top = """import torch
class Same(torch.nn.Module):
    def forward(self, x):
        return x + 0
model, plain = Same(), Same()
model.compile(backend=lambda graph, inputs: lambda x: [x + 1])"""
    assert Probe("model(torch.ones(())).item()", top).in_worker() == "2.0"
    with torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, result: result * 5):
        assert Probe("plain(torch.ones(())).item()", top).in_worker() == "5.0"


def test_an_address_and_numba_code_that_would_compile_differently_are_named():
    top = "import torch\nWEIGHTS = torch.ones(2**20)\nADDRESS = WEIGHTS.data_ptr()"
    assert "ADDRESS holds a memory address" in Probe("ADDRESS", top).refusal()
    probe = Probe("int(scaled(1))", "import numba\nTILE = 1\nscaled = numba.vectorize(lambda x: x * TILE)")
    assert probe.here() == probe.in_worker() == "1"
    probe.names["TILE"] = 2
    assert "before TILE was changed" in probe.refusal()


def test_numba_code_is_the_code_that_the_caller_compiled():
    probe = Probe(
        "outer()",
        "import numba\nTILE = 1\ninner = numba.njit(lambda: TILE)\nouter = numba.njit(lambda: inner())",
    )
    probe.names["TILE"] = 2
    assert probe.in_worker() == probe.here() == "2"
    probe.names["TILE"] = 3
    assert probe.in_worker() == probe.here() == "2"


def test_a_compiled_function_keeps_its_options_and_the_compilers_settings():
    top = "import torch\nfast = torch.compile(lambda x: x + TILE, backend='eager', fullgraph=True)\nTILE = 2"
    probe = Probe("fast(torch.ones(())).item(), torch._dynamo.config.recompile_limit", top)
    with torch._dynamo.config.patch(recompile_limit=31):
        assert probe.in_worker() == "(3.0, 31)"


@pytest.mark.parametrize(
    ("owner", "name", "patch", "expression"),
    [
        (torch, "cos", lambda x: 5, "torch.cos(torch.ones(()))"),
        (torch, "cos", torch.neg, "torch.cos(torch.ones(()))"),
        (torch.Tensor, "cos", lambda x: 5, "torch.ones(()).cos()"),
        (torch.nn.functional, "relu", lambda x, inplace: 5, "torch.nn.ReLU()(torch.ones(()))"),
    ],
)
def test_a_patch_to_torch_is_copied_and_leaves_the_check_alone(monkeypatch, owner, name, patch, expression):
    monkeypatch.setattr(owner, name, patch, raising=False)
    probe = Probe(expression, "import torch")
    assert probe.in_worker() == probe.here()


def test_a_patch_can_call_what_it_replaced_and_applies_to_a_built_in_variant(monkeypatch):
    polar = torch.polar
    monkeypatch.setattr(torch, "polar", lambda abs, angle: polar(abs, -angle))
    assert sweep(variants=["vendor", "reference"])["status"].tolist() == ["wrong", "ok"]


SETTINGS_NOW = """(
    torch.get_float32_matmul_precision(), torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"),
    torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled, torch.get_default_dtype(),
    torch.is_inference_mode_enabled(), torch.is_grad_enabled(), torch.backends.cuda.flash_sdp_enabled(),
    torch.backends.cuda.matmul.allow_tf32, torch.get_num_threads(), (torch.tensor(1e-40).float() * 1).item(),
    os.environ.get("MY_TILE"), os.getcwd(), math.floor(2.5), torch.ones(()).ceil().item(),
)"""
IMPORTS = "import math, os, torch"


def test_torchs_settings_are_the_callers():
    probe = Probe(SETTINGS_NOW, IMPORTS)
    before = probe.here()
    try:
        torch.set_float32_matmul_precision("medium")
        torch.use_deterministic_algorithms(True)
        torch.set_default_dtype(torch.float64)
        torch.set_flush_denormal(True)
        math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
        with torch.autocast("cpu", torch.float16), torch.inference_mode(), math_only:
            assert probe.in_worker() == probe.here() != before
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.use_deterministic_algorithms(False)
        torch.set_default_dtype(torch.float32)
        torch.set_flush_denormal(False)
    assert probe.in_worker() == before


def test_the_calling_threads_settings_reach_every_device():
    probe = Probe("torch.is_grad_enabled()", "import torch")
    with torch.no_grad():
        assert probe.in_worker(device=["cpu", LocalLauncher("cpu", threading.Lock())]) == "False"


def test_a_mode_that_cannot_be_copied_is_named():
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            return function(*arguments, **keywords or {})

    with Counting():
        assert "function and dispatch modes" in Probe("1").refusal()


def test_a_mode_left_on_in_the_callers_process_does_not_fail_later_sweeps():
    mode = torch.overrides.BaseTorchFunctionMode()
    probe = Probe("1", "ENTERED = []", "ENTERED or ENTERED.append(MODE.__enter__())")
    probe.names["MODE"] = mode
    try:
        probe.in_worker(isolate=False)
    finally:
        mode.__exit__(None, None, None)
    assert sweep(variants="vendor", isolate=False)["status"].item() == "ok"


CARELESS = """torch.set_float32_matmul_precision("high"); torch.set_autocast_enabled("cpu", True)
    torch.backends.mkldnn.enabled = False; torch.set_default_dtype(torch.float64); torch.set_num_threads(3)
    torch.set_grad_enabled(False); os.environ["MY_TILE"] = "9"; os.chdir("/"); math.floor = math.ceil
    torch.Tensor.ceil = torch.Tensor.neg; config.TILE = 9; config.settings.tile = 9; config.Limits.tile = 9
    config.put(9); import unloaded; unloaded.TILE = 9; numpy.seterr(all="raise"); config.log.setLevel(9)
    torch.nn.modules.module.register_module_forward_hook(lambda *_: 9)"""


def test_nothing_that_a_variant_changes_reaches_another_or_a_later_sweep(project, tmp_path):
    project(config=SETTINGS)
    (tmp_path / "unloaded.py").write_text("TILE = 1")
    top, state = f"{IMPORTS}, config, numpy", f"{SETTINGS_NOW}, config.tile(), unloaded.TILE"
    state += ", numpy.geterr(), config.log.level, torch.nn.Identity()(1)"
    first, last = (Probe(state, top, "import unloaded", name) for name in ("first", "last"))
    careless = Probe("0", top, CARELESS, "careless")
    assert set(sweep(variants=["first", "careless", "last"])["status"]) == {"ok"}
    assert first.seen() == last.seen() == {last.in_worker()} == {last.here()}
    assert careless.seen() == {"0"}


def test_each_tiling_has_its_own_globals(tmp_path):
    cell = """
import dataclasses, numba, torch
FIRST = TILE = None
compiled = numba.njit(lambda: TILE)
Tiling = dataclasses.make_dataclass("Tiling", [("tile", int, 1)])
def kernel(abs, angle, tiling):
    global FIRST, TILE
    FIRST, TILE = FIRST or tiling.tile, tiling.tile
    assert FIRST == compiled() == tiling.tile
    return torch.polar(abs, angle)
"""
    exec(cell, names := {"__name__": "__main__"})
    pk.register(pk.Polar, "mine", names["kernel"], names["Tiling"])
    assert sweep(variants=pk.grid(pk.Variant, name="mine", tile=[1, 2]))["reason"].tolist() == ["", ""]


UNCOPYABLE = """
import queue, torch
class Logger:
    def __init__(self):
        self.lines, self.level = queue.SimpleQueue(), 1
logger, TILE = Logger(), 1
@torch.jit.script
def scripted(x: int) -> int:
    return x + 1
@torch.jit.script
def other(x: int) -> int:
    return x + 2
def tile():
    return logger.level, scripted(TILE)
"""


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_copied_comes_from_an_import_if_that_is_equal(project):
    (config,) = project(config=UNCOPYABLE)
    probe, config.TILE = Probe("tile()", "from config import tile"), 5
    assert probe.in_worker() == "(1, 6)"
    config.logger.level = 2
    assert "config.logger holds a SimpleQueue" in probe.refusal()
    config.logger.level, config.scripted = 1, config.other
    assert "config.scripted holds a ScriptFunction" in probe.refusal()


def test_a_notebooks_object_that_cannot_be_copied_is_named_if_the_kernel_uses_it():
    top = "rows = (row for row in range(9))"
    assert "rows holds a generator" in Probe("next(rows)", top).refusal()
    assert "rows holds" in Probe("1", top, "try: next(rows)\n    except Exception: pass").refusal()
    assert Probe("1 if True else next(rows)", top).in_worker() == "1"


BY_ENV = """
import functools, os, tempfile, time, torch
TILE, CORES, WEIGHTS = int(os.environ.get("MY_TILE", 1)), 1, torch.rand(2)
DERIVED, FOLDER, _LAZY = {"tile": 2 * TILE, "at": time.time()}, tempfile.mktemp(), None
@functools.cache
def cached():
    return os.environ.get("MY_TILE")
def read():
    return os.environ.get("MY_TILE", "1")
def lazy():
    global _LAZY
    _LAZY = _LAZY or read()
    return _LAZY
def tile(default=TILE):
    return TILE, DERIVED["tile"], default, cached(), lazy(), CORES, WEIGHTS.tolist(), FOLDER
"""


def test_an_env_decides_what_depends_on_it_and_the_caller_decides_the_rest(project):
    (config,) = project(config=BY_ENV)
    probe, config.CORES = Probe("tile()", "from config import tile"), 8
    variant, rest = pk.Variant("mine", env={"MY_TILE": "4"}), config.tile()[5:]
    assert probe.in_worker(variant) == repr((4, 8, 4, "4", "4", *rest))
    config.TILE = 2
    assert "config.TILE was changed in the caller" in probe.refusal(variant)


CHOSEN = """
import os, torch
class Kernel:
    def __init__(self, sign):
        self.sign = sign
    def __call__(self, abs, angle):
        return torch.polar(abs, self.sign * angle)
right, mirrored, instance = Kernel(1), Kernel(-1), Kernel(-1 if os.environ.get("MY_TILE") else 1)
chosen = mirrored if os.environ.get("MY_TILE") else right
"""


def test_an_env_decides_a_registered_object_unless_that_has_another_name(project):
    (kernels,) = project(kernels=CHOSEN)
    names = [pk.register(pk.Polar, name, getattr(kernels, name)).name for name in ("instance", "chosen")]
    results = sweep(variants=[pk.Variant(name, env={"MY_TILE": "4"}) for name in names])
    assert results["reason_code"].tolist() == ["wrong_result", "not_copied"]


def test_a_users_case_class_runs_with_its_globals():
    cell = """
import dataclasses, perfkit as pk
SCALE = 0
@dataclasses.dataclass(frozen=True, repr=False)
class Scaled(pk.Polar):
    def make_inputs(self, generator):
        inputs = super().make_inputs(generator)
        return inputs | {"abs": inputs["abs"] / SCALE if SCALE else 1 / SCALE}
"""
    exec(cell, names := {"__name__": "__main__"})
    case = names["Scaled"]((4,), (4,))
    assert "ZeroDivisionError" in sweep(case, "vendor")["reason"].item()
    names["SCALE"] = 2
    assert sweep(case, "vendor")["status"].item() == "ok"


def test_a_reason_never_quotes_an_envs_value(tmp_path):
    def telling(abs, angle):
        raise ValueError(f"refused {sys.modules['os'].environ['MY_TILE']}")

    pk.register(pk.Polar, "telling", telling)
    results = sweep(variants=pk.Variant("telling", env={"MY_TILE": "hunter2"}), store=tmp_path / "run.jsonl")
    assert results["reason"].tolist() == ["ValueError: refused $MY_TILE"]
    assert "hunter2" not in (tmp_path / "run.jsonl").read_text()

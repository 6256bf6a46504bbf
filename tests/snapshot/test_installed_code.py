"""Installed packages, C libraries and torch's operators are loaded again, and get the caller's state."""

import importlib
import sysconfig

import pytest
import torch

from perfkit.snapshot import origins
from tests.brief import sweep
from tests.snapshot.probes import Probe

PACKAGE = """
import types
TILE, _OPTIONS, settings, _backend, is_loaded = 1, {"tile": 1}, types.SimpleNamespace(tile=1), None, False
def tile():
    global _backend, is_loaded
    if not is_loaded:
        _backend, is_loaded = abs, True
    return _backend(TILE), _OPTIONS["tile"], settings.tile
"""


@pytest.fixture
def site(project, tmp_path, monkeypatch):
    """Makes the project's folder count as site-packages, here and in workers."""
    monkeypatch.setattr(origins, "INSTALLED", (*origins.INSTALLED, f"{tmp_path}/"))
    return project


def test_an_installed_package_gets_the_callers_values(site):
    (package,) = site(package=PACKAGE)
    package.TILE, package._OPTIONS["tile"], package.settings.tile = 2, 3, 4
    assert Probe("tile()", "from package import tile").in_worker() == "(2, 3, 4)"


def test_a_flag_is_not_copied_without_its_object(site):
    (package,) = site(package=PACKAGE)
    probe = Probe("tile()", "from package import tile")
    assert probe.here() == probe.in_worker()
    package.TILE = 2
    assert "TILE in package differs" in probe.refusal()


def test_an_installed_package_that_was_edited_is_refused_until_it_is_reloaded(site, tmp_path):
    (package,) = site(package="def tile():\n    return 1")
    probe = Probe("package.tile()", "import package")
    (tmp_path / "package.py").write_text("def tile():\n    return 22")
    assert "tile in package differs" in probe.refusal()
    importlib.reload(package)
    assert probe.in_worker() == "22"


@pytest.mark.parametrize("also", ["", "package.tile()"])
def test_a_variants_change_to_an_installed_package_stays_its_own(site, also):
    site(package=PACKAGE)
    first, last = (Probe("package.TILE", "import package", name=name) for name in ("first", "last"))
    careless = Probe("package.TILE", "import package", f"package.TILE = 9; {also}", "careless")
    assert set(sweep(variants=["first", "careless", "last"])["status"]) == {"ok"}
    assert (first.seen(), careless.seen(), last.seen()) == ({"1"}, {"9"}, {"1"})


@pytest.mark.parametrize("package", ["jinja2", "sympy", "yaml"])
def test_real_packages_compare_as_equal(package):
    importlib.import_module(package)
    assert Probe(f"{package}.__name__", f"import {package}").in_worker() == repr(package)


LIBRARY = """
#include <stdlib.h>
static int tile = 1;
static float *workspace;
void set_tile(int value) { tile = value; }
int get_tile(void) { return tile; }
int with_workspace(void) { if (!workspace) workspace = malloc(64); return tile; }
double first(const double *values, double scale) { return values[0] * scale; }
"""
WRAPPER = """
import ctypes, numpy as np
lib, SCALE = ctypes.CDLL({path!r}), 1
first, again = lib.first, lib["first"]
first.argtypes, first.restype = [ctypes.POINTER(ctypes.c_double), ctypes.c_double], ctypes.c_double
again.argtypes, again.restype = [np.ctypeslib.ndpointer(np.float64), ctypes.c_double], ctypes.c_double
def tile():
    return lib.get_tile(), lib.first((ctypes.c_double * 1)(2), SCALE), again(np.ones(1), SCALE)
"""


@pytest.mark.parametrize("options", [(), ("-s",)])
def test_a_module_that_holds_a_c_library(project, build, options):
    (wrapper,) = project(wrapper=WRAPPER.format(path=build(LIBRARY, "libk.so", *options)))
    wrapper.SCALE, probe = 3, Probe("tile()", "from wrapper import tile")
    assert probe.here() == probe.in_worker() == "(1, 6.0, 3.0)"
    wrapper.lib.set_tile(5)
    if options:
        assert ".data in" in probe.refusal()
    else:
        assert probe.in_worker() == "(5, 6.0, 3.0)"


def test_a_library_that_the_kernel_opens_gets_the_callers_variables(build):
    probe = Probe(
        "ctypes.CDLL(PATH).get_tile()",
        f"import ctypes\nPATH = {build(LIBRARY)!r}\nctypes.CDLL(PATH).set_tile(7)",
    )
    assert probe.in_worker() == "7"


def test_a_thread_local_variable_is_copied_too(build):
    path = build(LIBRARY.replace("static int", "static __thread int"))
    assert (
        Probe("lib.get_tile()", f"import ctypes\nlib = ctypes.CDLL({path!r})\nlib.set_tile(7)").in_worker()
        == "7"
    )


def test_a_library_with_memory_of_its_own_must_be_equal_after_one_call(build):
    probe = Probe("lib.with_workspace()", f"import ctypes\nlib = ctypes.CDLL({build(LIBRARY)!r})")
    assert probe.here() == probe.in_worker()
    probe.names["lib"].set_tile(2)
    assert "tile at 0x" in probe.refusal()


@pytest.mark.parametrize("call", ["get_tile", "with_workspace"])
def test_a_variants_change_to_a_library_stays_its_own(build, call):
    top = f"import ctypes\nlib = ctypes.CDLL({build(LIBRARY)!r})"
    first, last = (Probe("lib.get_tile()", top, name=name) for name in ("first", "last"))
    careless = Probe(f"lib.{call}()", top, "lib.set_tile(9)", "careless")
    assert set(sweep(variants=["first", "careless", "last"])["status"]) == {"ok"}
    assert (first.seen(), careless.seen(), last.seen()) == ({"1"}, {"9"}, {"1"})


def test_a_library_that_was_rebuilt_under_the_caller_is_refused(build):
    probe = Probe("lib.get_tile()", f"import ctypes\nlib = ctypes.CDLL({build(LIBRARY)!r})")
    build(LIBRARY.replace("= 1", "= 2"))
    assert probe.here() == "1"
    assert "libk.so was rebuilt" in probe.refusal()


EXTENSION = """
#include <Python.h>
static long tile = 1;
static PyObject *get(PyObject *self, PyObject *none) { return PyLong_FromLong(tile); }
static PyObject *put(PyObject *self, PyObject *value) { tile = PyLong_AsLong(value); Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"get", get, METH_NOARGS}, {"put", put, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native", NULL, 0, methods};
PyMODINIT_FUNC PyInit_native(void) { return PyModuleDef_Init(&definition); }
"""


def test_an_extension_module(project, build):
    build(EXTENSION, "native.so", f"-I{sysconfig.get_path('include')}")
    project()
    assert (
        Probe("get(), native.get()", "import native\nfrom native import get\nnative.put(4)").in_worker()
        == "(4, 4)"
    )


def test_torchs_namespaces_and_perfkits_operators_can_be_named():
    top = "import torch, perfkit as pk\naten, x = torch.ops.aten, torch.ones(1)\nneg = aten.neg.default"
    probe = Probe(
        "torch.ops.aten.abs(x), aten.neg(x), neg(x), torch.backends.cudnn.enabled, "
        "pk.ops.polar(x, x, variant='vendor')",
        top,
    )
    assert probe.in_worker() == probe.here()


CUSTOM_OP = """
import torch
TILE = 1
@torch.library.custom_op("{namespace}::tile", mutates_args=())
def tile(x: torch.Tensor) -> torch.Tensor:
    return x * TILE
"""
BY_LIBRARY = """
import torch
TILE = 1
library = torch.library.Library("{namespace}", "DEF")
library.define("tile(Tensor x) -> Tensor")
library.impl("tile", lambda x: x * TILE, "CPU")
"""


@pytest.mark.parametrize(("source", "namespace"), [(CUSTOM_OP, "by_decorator"), (BY_LIBRARY, "by_library")])
def test_an_operator_that_a_module_registers_sees_each_variants_globals(project, source, namespace):
    (operators,) = project(operators=source.format(namespace=namespace))
    operators.TILE, call = 2, f"torch.ops.{namespace}.tile(torch.ones(())).item()"
    plain = Probe(call, "import torch", name="plain")
    setting = Probe(call, "import torch, operators", "operators.TILE = 3", "setting")
    assert sweep(variants=["plain", "setting"])["reason"].tolist() == ["", ""]
    assert (plain.seen(), setting.seen()) == ({"2.0"}, {"3.0"})


def test_a_notebooks_operator_is_copied_or_named():
    call = "torch.ops.{}.tile(torch.ones(())).item()"
    assert (
        Probe(call.format("in_cell"), CUSTOM_OP.format(namespace="in_cell") + "TILE = 2").in_worker() == "2.0"
    )
    reason = Probe(call.format("in_cell_too"), BY_LIBRARY.format(namespace="in_cell_too")).refusal()
    assert "no module or library registers torch.ops.in_cell_too.tile" in reason


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_replaces_one_of_torchs_is_named():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("heaviside", lambda x, values: x, "CPU")
        assert "aten/heaviside/CPU" in Probe("1").refusal()


def test_a_variant_that_replaces_one_of_torchs_kernels_keeps_that_to_itself():
    call = "torch.heaviside(torch.tensor(5.0), torch.ones(())).item()"
    replace = """if not KEPT:
        KEPT.append(torch.library.Library("aten", "IMPL"))
        KEPT[0].impl("heaviside", lambda x, _: -x, "CPU")"""
    first, careless = (
        Probe(call, "import torch", name="first"),
        Probe(call, "import torch\nKEPT = []", replace),
    )
    assert set(sweep(variants=["first", "mine"])["status"]) == {"ok"}
    assert (first.seen(), careless.seen()) == ({"1.0"}, {"-5.0"})

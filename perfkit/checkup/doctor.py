"""Which devices and software this machine has, and how to get those that are missing."""

import importlib.util
import os
import platform
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

import torch

from perfkit import software
from perfkit.ascend.tools import toolchain
from perfkit.checkup.checks import MISSING, OK, Check
from perfkit.chips import Family, family_of
from perfkit.core.built_in import built_ins
from perfkit.core.case import Case
from perfkit.core.registry import find_kernel
from perfkit.devices import Device, find_device, has_npu
from perfkit.errors import ContractError
from perfkit.kernels import vendor
from perfkit.kernels.triton.target import INSTALL_TRITON, why_no_triton

_SOURCE_CANN = "install CANN's toolkit and ops packages, then source its set_env.sh"
_MSPROF_SCRIPT = "tools/profiler/profiler_tool/analysis/msprof/msprof.py"


def examine() -> list[Check]:
    """Return a check for each device, package and vendor operator."""
    torch_npu_check = _torch_npu()
    libraries = {check.subject: check for check in (torch_npu_check, _transformer_ops(torch_npu_check))}
    npu_check, npus = _npus(torch_npu_check)
    gpus = _devices("cuda")
    compiler = str(toolchain.folder()) if toolchain.is_installed() else ""
    checks = [
        *versions(),
        _listing("cpu", _devices("cpu"), ""),
        _listing("cuda", gpus, "only for a GPU: install its driver and a CUDA build of torch"),
        npu_check,
        _present("CANN", software.cann_version(), _SOURCE_CANN),
        _msprof(),
        *libraries.values(),
        _triton(npus, gpus),
        *(
            _operator(case, library, libraries, npus)
            for built_in in built_ins()
            for library, cases in built_in.examples.smallest.items()
            for case in cases
        ),
        _present("compile check", compiler, "perfkit toolchain install"),
    ]
    if path := software.custom_op_path():
        checks.append(Check(OK, "custom operators", f"{path}, which replace CANN's operators"))
    return checks


def versions() -> Iterator[Check]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Check(OK, "perfkit", f"{software.version_of('perfkit') or 'not installed'} on {system}")
    yield Check(OK, "torch", torch.__version__)


def _present(subject: str, detail: str, fix: str) -> Check:
    return Check(OK, subject, detail) if detail else Check(MISSING, subject, "not found", fix)


def _devices(kind: str) -> list[Device]:
    return [find_device(f"{kind}:{index}", "doctor") for index in range(getattr(torch, kind).device_count())]


def _listing(kind: str, devices: list[Device], fix: str) -> Check:
    return _present(kind, "\n".join(f"{device.name}: {device.chip}" for device in devices), fix)


def _npus(torch_npu_check: Check) -> tuple[Check, list[Device]]:
    """Return the check of the NPUs, and the NPUs. The list is empty if the first NPU cannot be used."""
    if not (npus := _devices("npu") if torch_npu_check.state == OK else []):
        fix = "fix torch_npu and CANN below" if has_npu() else "run where `npu-smi info` lists a chip"
        return _present("npu", "", f"{fix}; a container needs the /dev/davinci* devices passed in"), []
    try:
        torch.ones(1, device=npus[0].name).item()
        family_of(npus[0].chip, "doctor")
    except RuntimeError as error:
        fix = "see `npu-smi info`: the driver must match CANN, you must be in its group, and the chip be free"
        return Check(MISSING, "npu", f"{npus[0].name} fails: {_first_line(error)}", fix), []
    except ContractError:
        return Check(MISSING, "npu", f"{npus[0].chip} is not supported", "use an A2, an A3 or a 950"), []
    return _listing("npu", npus, ""), npus


def _first_line(error: BaseException) -> str:
    return str(getattr(error, "reason", error)).strip().partition("\n")[0]


def _torch_npu() -> Check:
    # The star includes post releases. 2.7.1 got the attention operators in a post release.
    install = f"pip install -U 'torch-npu=={torch.__version__.split('+')[0]}.*', to match torch"
    try:
        return Check(OK, "torch_npu", importlib.import_module("torch_npu").__version__)
    except (ImportError, OSError, RuntimeError) as error:
        if not (version := software.version_of("torch-npu")):
            return _present("torch_npu", "", install)
        fix = install if os.environ.get("ASCEND_HOME_PATH") else _SOURCE_CANN
        fix += ". Until then, set TORCH_DEVICE_BACKEND_AUTOLOAD=0, or `import torch` fails too"
        return Check(MISSING, "torch_npu", f"{version} does not load: {_first_line(error)}", fix)


def _transformer_ops(torch_npu_check: Check) -> Check:
    """Check the package in CANN that has the operators which torch_npu lacks."""
    name = vendor.TRANSFORMER_OPS
    try:
        package = vendor.import_transformer_ops("doctor")
    except ContractError as error:
        if importlib.util.find_spec(name) is None:
            return _present(name, "", vendor.INSTALL_TRANSFORMER_OPS)
        if torch_npu_check.state != OK:
            return Check(MISSING, name, "is installed, and needs torch_npu", "as for torch_npu above")
        detail = f"is installed, and does not load: {_first_line(error.__cause__ or error)}"
        return Check(MISSING, name, detail, vendor.INSTALL_TRANSFORMER_OPS)
    return Check(OK, name, getattr(package, "__version__", "is installed"))


def _msprof() -> Check:
    """Check what torch_npu checks before an export. 2.7.1.post2 refuses each fault, and 2.13.0 the first."""
    if not (program := shutil.which("msprof")):
        return _present("msprof", "", "it comes with CANN: source its set_env.sh")
    script = Path(os.path.realpath(program).split("tools")[0], _MSPROF_SCRIPT)
    effect = "so torch_npu may refuse to export a profile"
    if not os.path.exists(script):  # noqa: PTH110
        return Check(MISSING, "msprof", f"there is no {script}, {effect}", _SOURCE_CANN)
    for path in (Path(program), script):
        if not software.has_trusted_owner(path):
            fix = "run as its owner, or give CANN's folder to root or to yourself with chown -R"
            return Check(MISSING, "msprof", f"{path} belongs to another user, {effect}", fix)
    if script.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return Check(MISSING, "msprof", f"others can write to {script}, {effect}", f"chmod go-w {script}")
    return Check(OK, "msprof", program)


def _triton(npus: list[Device], gpus: list[Device]) -> Check:
    version = software.triton_version()
    kind = "npu" if npus or has_npu() else "cuda"
    if not version:
        fix = "for an NPU, install triton-ascend; for a GPU, pip install triton"
        return _present("Triton", "", INSTALL_TRITON[kind] if npus or gpus else fix)
    if reason := why_no_triton(kind):
        return Check(MISSING, "Triton", f"{version}: {reason}", INSTALL_TRITON[kind])
    has_950 = any(family_of(npu.chip) == Family.ASCEND_950 for npu in npus)
    if has_950 and software.version_of("triton-ascend") == "3.2.0":
        return Check(
            MISSING, "Triton", f"{version} is for A2 and A3 only", "install triton-ascend 3.2.2 or later"
        )
    return Check(OK, "Triton", version)


def _operator(case: Case, library: str, libraries: dict[str, Check], npus: list[Device]) -> Check:
    """Check a vendor function. On an NPU, call it, since only a call shows whether CANN has the operator."""
    name = {"torch": "torch.", "torch_npu": "npu_"}.get(library, "") + case.op
    if library in libraries and libraries[library].state != OK:
        return Check(MISSING, name, f"needs {library}", f"as for {library} above")
    try:
        if npus:
            find_kernel(type(case), "vendor", "npu", case.op).at_default_tiling(**case.inputs(npus[0].name))
            npus[0].synchronise()
            return Check(OK, name, f"from {library}, runs on {npus[0].name}")
        if library == "torch_npu":
            vendor.installed(case.operator)
        elif library == vendor.TRANSFORMER_OPS:
            vendor.transformer_function(case.op, case.op)
        return Check(OK, name, f"from {library}, is installed; there is no NPU to call it on")
    except (ContractError, RuntimeError) as error:
        detail = f"from {library}, fails: {_first_line(error)}"
        return Check(MISSING, name, detail, "update torch_npu and CANN's ops package together")

"""What this machine has of the stack that perfkit uses, and how to get the rest."""

import importlib
import os
import platform
import shutil
from collections.abc import Iterator

import torch

from perfkit import software
from perfkit.ascend.tools import toolchain
from perfkit.checkup.checks import MISSING, OK, Check
from perfkit.chips import Family, family_of
from perfkit.core.case import Case
from perfkit.core.registry import find_kernel
from perfkit.devices import Device, find_device, has_npu
from perfkit.errors import ContractError
from perfkit.kernels import vendor
from perfkit.kernels.triton.target import INSTALL_TRITON, why_no_triton
from perfkit.operators.attention.case import SparseAttention
from perfkit.operators.indexer.case import Indexer
from perfkit.operators.polar.case import Polar

_SOURCE_CANN = "install CANN's toolkit and ops packages, then source its set_env.sh"
_SMALLEST = [
    Polar((8,), (8,)),
    *(kind(kv_len=128, quant=quant) for kind in (Indexer, SparseAttention) for quant in (None, "int8")),
]


def examine() -> list[Check]:
    loader = _torch_npu()
    npu_line, npus = _npus(loader)
    gpus = _devices("cuda")
    compiler = str(toolchain.folder()) if toolchain.is_installed() else ""
    checks = [
        *versions(),
        _listing("cpu", _devices("cpu"), ""),
        _listing("cuda", gpus, "only for a GPU: install its driver and a CUDA build of torch"),
        npu_line,
        _present("CANN", software.cann_version(), _SOURCE_CANN),
        _present("msprof", shutil.which("msprof") or "", "it comes with CANN: source its set_env.sh"),
        loader,
        _triton(npus, gpus),
        *(_operator(case, loader, npus) for case in _SMALLEST),
        _present("compile check", compiler, "perfkit toolchain install"),
    ]
    if path := software.custom_op_path():
        checks.append(Check(OK, "custom operators", f"{path}, which take the place of CANN's own"))
    return checks


def versions() -> Iterator[Check]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Check(OK, "perfkit", f"{software.version_of('perfkit') or 'not installed'} on {system}")
    yield Check(OK, "torch", torch.__version__)


def _present(subject: str, found: str, fix: str) -> Check:
    return Check(OK, subject, found) if found else Check(MISSING, subject, "not found", fix)


def _devices(kind: str) -> list[Device]:
    return [find_device(f"{kind}:{index}", "doctor") for index in range(getattr(torch, kind).device_count())]


def _listing(kind: str, devices: list[Device], fix: str) -> Check:
    return _present(kind, "\n".join(f"{device.name}: {device.chip}" for device in devices), fix)


def _npus(loader: Check) -> tuple[Check, list[Device]]:
    """The NPUs count only if the first one can be used."""
    if not (npus := _devices("npu") if loader.state == OK else []):
        fix = "mend torch_npu and CANN below" if has_npu() else "run where `npu-smi info` lists a chip"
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


def _first_line(error: Exception) -> str:
    return str(getattr(error, "reason", error)).strip().partition("\n")[0]


def _torch_npu() -> Check:
    # The star takes the post releases, which is where 2.7.1 got the attention operators.
    install = f"pip install -U 'torch-npu=={torch.__version__.split('+')[0]}.*', to match torch"
    try:
        return Check(OK, "torch_npu", importlib.import_module("torch_npu").__version__)
    except (ImportError, OSError, RuntimeError) as error:
        if not (version := software.version_of("torch-npu")):
            return _present("torch_npu", "", install)
        fix = install if os.environ.get("ASCEND_HOME_PATH") else _SOURCE_CANN
        fix += ". Until then, set TORCH_DEVICE_BACKEND_AUTOLOAD=0, or `import torch` fails too"
        return Check(MISSING, "torch_npu", f"{version} does not load: {_first_line(error)}", fix)


def _triton(npus: list[Device], gpus: list[Device]) -> Check:
    version, kind = software.triton_version(), "npu" if npus or has_npu() else "cuda"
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


def _operator(case: Case, loader: Check, npus: list[Device]) -> Check:
    """On an NPU it is called, since only a call shows whether CANN has its half of the operator."""
    name = "torch.polar" if isinstance(case, Polar) else f"npu_{case.op}"
    try:
        if npus:
            find_kernel(type(case), "vendor", "npu", case.op).function(**case.inputs(npus[0].name))
            npus[0].synchronise()
            return Check(OK, name, f"runs on {npus[0].name}")
        if not isinstance(case, Polar):
            if loader.state != OK:
                return Check(MISSING, name, "needs torch_npu", "as for torch_npu above")
            vendor.installed(case.operator)
        return Check(OK, name, "resolves; there is no NPU to call it on")
    except (ContractError, RuntimeError) as error:
        return Check(MISSING, name, _first_line(error), "update torch_npu and CANN's ops package together")

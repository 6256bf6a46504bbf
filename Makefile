# By default everything runs in .venv, at the versions in constraints.txt.
# PYTHON=/path/to/python uses that environment, and installs only what it lacks.
PRESET ?= quick

RUN = "$(or $(PYTHON),.venv/bin/python)" -m

# torch_npu breaks `import torch` where CANN is missing. perfkit imports it itself.
export TORCH_DEVICE_BACKEND_AUTOLOAD ?= 0
# Notebooks must run in this environment, even if the user has a kernel called python3 elsewhere.
export JUPYTER_PREFER_ENV_PATH = 1

ifneq ($(filter npu%,$(DEVICE)),)
ifndef PYTHON
$(error .venv has no torch_npu. Use your environment: make report DEVICE=$(DEVICE) PYTHON=/path/to/python)
endif
endif

.PHONY: report test lint lab bench notebooks install npu-wheel
.NOTPARALLEL:

report: install
	$(RUN) perfkit notebooks --toolchain --preset $(PRESET) $(if $(DEVICE),--device $(DEVICE))

# Another environment's Python may have no wheel of the compiler, and its tests are then skipped.
# Two test processes share the cores, so their idle threads must sleep and not spin.
test: lint npu-wheel
	$(if $(PYTHON),-)$(RUN) perfkit toolchain install
	OMP_WAIT_POLICY=PASSIVE $(RUN) pytest -n 2
	$(MAKE) report

lint: install
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN:-m=-c) "from importlinter.cli import lint_imports_command; lint_imports_command()"

# Ascend containers run as root, which Jupyter otherwise refuses. It still listens on localhost, with a token.
lab: install
	$(RUN) jupyterlab --allow-root notebooks

bench: install
	$(RUN) benchmarks.cpu_kernels
	$(RUN) benchmarks.cpu_polar
	$(RUN) benchmarks.read_profile
	$(RUN) benchmarks.device_kernels
	$(RUN) benchmarks.triton_counts
	$(RUN) benchmarks.timers
	$(RUN) benchmarks.fit_published
	$(RUN) benchmarks.fit_vector_kernels
	$(RUN) benchmarks.result_check
	$(RUN) benchmarks.sweep_start
	$(RUN) benchmarks.tuner

# Refreshes the outputs that are committed in notebooks/.
notebooks: install
	TQDM_DISABLE=1 $(RUN) nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.store_widget_state=False notebooks/*.ipynb

ifdef PYTHON
EXTRAS = notebooks$(if $(filter test lint,$(MAKECMDGOALS)),$(COMMA)dev)
COMMA := ,

# Pinning the Ascend stack to what is there makes pip stop rather than replace any of it.
# pyarrow 26 and later need NumPy 2, and do not tell pip.
install:
	mkdir -p build
	$(RUN) pip list --format=freeze | sed -nE '/^(torch|triton|numpy=)/Ip' > build/installed.txt
	if grep -q '^numpy==1\.' build/installed.txt; then echo 'pyarrow<26' >> build/installed.txt; fi
	$(RUN) pip install --quiet --constraint build/installed.txt --editable ".[$(EXTRAS)]"

# The wheel fits one torch release only, so here the tests that need it are skipped.
npu-wheel:
else
install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $$(command -v python3.11 || echo python3) -m venv .venv
	$(RUN) pip install --quiet --constraint constraints.txt --editable ".[notebooks,dev,interpreter]"
	touch $@

# The tests bind perfkit's calls against the real torch_npu. It stays outside .venv, where it would need CANN.
npu-wheel: .venv/npu-wheel/torch_npu

.venv/npu-wheel/torch_npu: | install
	$(RUN) pip install --quiet --no-deps --target .venv/npu-wheel torch-npu==2.13.0
endif

# Works on Linux with or without CANN. On an NPU server, match the torch pair below to your CANN release.
name: perfkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - jupyterlab
  - ipywidgets
  - papermill
  - nbconvert
  - matplotlib
  - pandas
  - pyarrow
  - cloudpickle
  - numba
  - scipy
  - psutil
  - tqdm
  - pip
  - pip:
      - torch-npu==2.13.0
      - -e .
variables:
  # Without CANN, torch_npu's autoload breaks `import torch`. perfkit imports it when an NPU is used.
  TORCH_DEVICE_BACKEND_AUTOLOAD: "0"

name: dcnfis
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch>=2.13
  - torchvision>=0.28
  - timm>=1.0.20
  - lightning>=2.5
  - captum>=0.7
  - numpy
  - scipy
  - pandas
  - pillow
  - safetensors
  - filelock
  - matplotlib-base
  - tqdm
  - jupyterlab
  - ipywidgets
  - papermill
  - pytest
  - nbval
  - ruff
  - mypy
  - pip
  - pip:
      - --editable .

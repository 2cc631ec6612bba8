# conda supplies Python alone. The libraries are listed once, in pyproject.toml, and PyPI has their latest releases.
name: dcnfis
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .[dev]

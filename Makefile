# The environment is built in .venv on first use: from environment.yml if micromamba, mamba or conda is on PATH,
# and otherwise with venv and pip. `make test CONDA=` takes the second route regardless.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
ENV ?= .venv
MINUTES ?= 30
export PATH := $(abspath $(ENV))/bin:$(PATH)
RUN := "$(abspath $(ENV))/bin/python" -m

.PHONY: run test lint lab benchmark figures results env

run: env
	@mkdir -p runs
	$(RUN) papermill notebooks/00_tour.ipynb runs/00_tour.ipynb --no-progress-bar --log-level ERROR --stdout-file /dev/stdout
	@$(RUN) nbconvert --log-level ERROR --to html runs/00_tour.ipynb
	@echo "The rules, medoids and saliency maps are in runs/00_tour.html (any browser) and runs/00_tour.ipynb (make lab)."

# A file stays in one process, since a notebook's cells must run in order.
test: env
	OMP_NUM_THREADS=1 $(RUN) pytest --nbval --numprocesses auto --maxprocesses 4 --dist loadfile

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

lab: env
	$(RUN) jupyterlab

benchmark: env
	$(RUN) benchmarks

# Figures 3-12, Tables IV and V and the FRNN paper's figures, from the complete data. Trains what is missing.
figures: env
	@mkdir -p runs
	set -e; for notebook in notebooks/0[5-8]_*.ipynb; do \
		$(RUN) papermill $$notebook runs/$$(basename $$notebook) -p profile short --log-output; \
	done
	$(RUN) dcnfis_lib.experiments publish

# The missing cells of Table I, for MINUTES. It builds no environment: any Python with the library's dependencies will do.
results:
	$(or $(PYTHON),python3) -m dcnfis_lib.experiments results --minutes $(MINUTES)

env: $(ENV)/.ready

# An environment that exists is updated, never created again: that would wipe it.
$(ENV)/.ready: environment.yml pyproject.toml
	@set -ex; \
	if [ -n "$(CONDA)" ] && [ ! -f "$(ENV)/pyvenv.cfg" ]; then \
		if [ -d "$(ENV)/conda-meta" ]; then action=update; else action="create --yes"; fi; \
		CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env $$action --quiet --prefix "$(abspath $(ENV))" --file environment.yml; \
	else \
		[ -x "$(ENV)/bin/python" ] || $(or $(PYTHON),python$(shell cat .python-version)) -m venv "$(ENV)"; \
		$(RUN) pip install --quiet --editable ".[dev]"; \
	fi
	@touch $@

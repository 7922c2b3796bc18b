# The tests need onnxruntime, which has no build for Python 3.15 yet.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin

.PHONY: demo test pytest test-browser lint lab notebooks figures site

demo: .venv/installed  ## The main job on simulated scans, into runs/demo
	$(BIN)/retilid run --out runs/demo

test: .venv/installed-dev  ## ruff, mypy, pytest and nbval
	$(MAKE) --jobs 2 lint pytest

# nbval works on a copy, so that it trains afresh and leaves a learner's runs and cache alone.
# A process gets one thread; numba would hand torch more once UMAP has run.
# Byte-code is kept even where the environment says not to, or every new process would compile torch again.
pytest: .venv/installed-dev
	rm -rf build/nbval && mkdir -p build/nbval && cp notebooks/*.ipynb build/nbval
	OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX="$(CURDIR)/build/pycache" \
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder \
		--nbval-lax --nbval-current-env tests build/nbval

test-browser: .venv/installed-dev  ## The explorers in real JupyterLab; needs chromium on PATH
	$(BIN)/pip install --editable ".[browser]"
	$(BIN)/pytest -m browser

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lab: .venv/installed  ## Open the notebooks in JupyterLab
	$(BIN)/jupyter lab notebooks

notebooks: .venv/installed-dev  ## Refresh the notebooks' saved outputs; needs Chrome or Chromium
	$(BIN)/python scripts/refresh_notebooks.py
	$(MAKE) figures

figures: .venv/installed-dev  ## Fill figures/ from the notebooks' saved outputs
	$(BIN)/python scripts/extract_figures.py

site: .venv/installed-dev  ## The course as offline pages, in build/site
	$(BIN)/python scripts/build_site.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Compiling every module of torch takes longer than compiling the ones in use.
.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable ".[dev]"
	touch $@ .venv/installed

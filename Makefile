# Each target sets up what it needs, under .venv and .cache.
PYTHON ?= python3
VENV ?= .venv
export SHEPHERD_TOOLS ?= $(CURDIR)/.cache/tools
export PATH := $(abspath $(VENV))/bin:$(PATH):$(SHEPHERD_TOOLS)/criu/bin:$(SHEPHERD_TOOLS)/lean/bin
PY := $(VENV)/bin/python
# Tests and benchmarks start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench bench-cache stress proofs kernels

demo: $(VENV)/.core
	$(VENV)/bin/shepherd setup || echo 'Going on without it: the demo will restart its server, and lose its memory.'
	$(VENV)/bin/shepherd demo

test: $(VENV)/.test
	$(PY) -m pytest -q -n auto -m 'not slow'

# Also what needs a model server, a browser, Ray, PyTorch or Lean. `.ci/run` installs those; a test skips without its own.
test-all: $(VENV)/.test
	$(PY) -m pytest -q -n auto

lint: $(VENV)/.lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy --strict
	$(VENV)/bin/lint-imports

bench: $(VENV)/.plot
	scripts/get-criu $(SHEPHERD_TOOLS)/criu
	test -d $(SHEPHERD_TOOLS)/toolz || $(PY) -m pip install -q --target $(SHEPHERD_TOOLS)/toolz toolz==1.0.0
	scripts/get-vite-project $(SHEPHERD_TOOLS)/vite
	$(PY) -m pip install -q --disable-pip-version-check sandlock==0.9.0
	scripts/with-docker $(abspath $(PY)) bench/speed.py $(ONLY)

bench-cache: $(VENV)/.test
	scripts/get-model $(SHEPHERD_TOOLS)
	$(PY) bench/cache.py

proofs: $(VENV)/.test
	command -v lake >/dev/null || scripts/get-lean $(SHEPHERD_TOOLS)/lean
	$(PY) -m pytest -q tests/proofs

stress: $(VENV)/.test
	$(PY) bench/stress.py

# Tests on Debian's kernels 6.1 and 6.12 under QEMU, as root and not. Without ACCEL=kvm it is slow, so CI leaves it out.
TESTS ?= tests/runtime tests/sandbox
kernels: $(VENV)/.core
	scripts/kernels $(SHEPHERD_TOOLS)/kernels $(TESTS)

$(PY):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shepherd needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $(PY); exit 1; }

$(VENV)/.core: pyproject.toml $(wildcard src/shepherd/*/*/*.c) | $(PY)
	$(PY) -m pip install -q --disable-pip-version-check -e .
	@touch $@

$(VENV)/.test: $(VENV)/.core
	$(PY) -m pip install -q --disable-pip-version-check -e '.[test]'
	@touch $@

$(VENV)/.plot: $(VENV)/.test
	$(PY) -m pip install -q --disable-pip-version-check -e '.[plot]'
	@touch $@

# The type checker reads the lighter extras too.
$(VENV)/.lint: $(VENV)/.test
	$(PY) -m pip install -q --disable-pip-version-check -e '.[lint,langgraph,mcp,plot,zstd]'
	@touch $@

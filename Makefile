# Each target installs what it lacks: uv, nats-server and the virtual environment.
# ARGS goes to the command, as in `make demo ARGS="--deerflow-url http://localhost:2026"`.

PYTHON ?= >=3.11,<3.14
ARGS ?=
# The tests wait more than they compute, so there are more workers than cores.
WORKERS ?= $(shell cores=$$(getconf _NPROCESSORS_ONLN); echo $$((cores > 3 ? 8 : 2 * cores + 1)))

BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal
INSTALLED := .venv/.installed
# Debian has no uv package, so it gets a virtual environment of its own.
UV_HOME := $(CURDIR)/.venv-uv
# Debian puts servers in /usr/sbin, which an ordinary user's PATH lacks.
export PATH := $(PATH):/usr/sbin:$(UV_HOME)/bin
# Trust the same certificates as apt and pip, which matters behind a proxy.
export UV_SYSTEM_CERTS ?= 1
# Many container images set this, and then each process that a test starts compiles what has changed again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench bench-features bench-store bench-evidence lock uv nats-server

demo: $(INSTALLED) nats-server
	$(BIN)/cosmo-deerflow demo $(ARGS)

test: $(INSTALLED) nats-server
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(INSTALLED) nats-server
	$(PYTEST) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED) nats-server
	uv pip install --quiet --python "$(BIN)/python" --group bench --constraint requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

bench-features: $(INSTALLED) nats-server
	$(BIN)/python -m benchmarks.features $(ARGS)

bench-store: $(INSTALLED) nats-server
	$(BIN)/python -m benchmarks.store $(ARGS)

bench-evidence: $(INSTALLED)
	$(BIN)/python -m benchmarks.evidence $(ARGS)

# Keeps the pins that still fit; `make lock ARGS=--upgrade` moves them all.
lock: uv
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--custom-compile-command "make lock" --output-file requirements.txt pyproject.toml $(ARGS)

$(INSTALLED): requirements.txt pyproject.toml | uv
	test -x $(BIN)/python || uv venv --quiet --python "$(PYTHON)" .venv
	uv pip install --quiet --compile-bytecode --python "$(BIN)/python" --requirements requirements.txt --editable .
	$(BIN)/python -m compileall -q cosmo_deerflow
	touch $@

uv:
	@uv --version >/dev/null 2>&1 || if command -v brew >/dev/null; then brew install uv; else \
		{ python3 -c "import ensurepip" 2>/dev/null || scripts/install-packages python3-venv ca-certificates; } \
		&& python3 -m venv "$(UV_HOME)" && "$(UV_HOME)/bin/pip" install --quiet uv; fi

nats-server:
	@command -v nats-server >/dev/null || scripts/install-packages nats-server

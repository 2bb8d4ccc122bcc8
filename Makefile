PYTHON ?= python3
# Tests mostly sleep, so more workers than cores pays off. `make test WORKERS=0 ARGS="-k lease"` runs a few in-process.
WORKERS ?= 4
ARGS ?=

LOCAL_UV := .tools/bin/uv
UV ?= $(if $(shell uv --version 2>/dev/null),uv,$(LOCAL_UV))
NEEDS_UV := $(filter $(LOCAL_UV),$(UV))
RUN := $(UV) run --locked

.PHONY: demo test lint format

demo: $(NEEDS_UV)
	$(RUN) saga demo

test: $(NEEDS_UV)
	$(RUN) pytest -n $(WORKERS) $(ARGS)

lint: $(NEEDS_UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache

format: $(NEEDS_UV)
	$(RUN) ruff check --fix-only .
	$(RUN) ruff format .

$(LOCAL_UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv

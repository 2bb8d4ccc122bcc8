PYTHON ?= python3
# Tests mostly sleep, so more workers than cores pays off. `make test WORKERS=0 ARGS="-k lease"` runs a few in-process.
WORKERS ?= 4
ARGS ?=
# Options for each benchmark, as in `make bench SPEED="--scale 0.1 --rounds 3"`. Results go to bench-results/.
SPEED ?=
ANOMALIES ?=
BACKOUT ?=
CHAOS ?=
CONSOLE ?=
# The replay benchmark runs only if this names a file of recorded agent runs: see docs/replay.md.
TRAJECTORIES ?=

LOCAL_UV := .tools/bin/uv
UV ?= $(if $(shell uv --version 2>/dev/null),uv,$(LOCAL_UV))
NEEDS_UV := $(filter $(LOCAL_UV),$(UV))
RUN := $(UV) run --locked --all-extras
# Container images often set this, and then each process that a test starts compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test smoke bench lint format

demo: $(NEEDS_UV)
	$(RUN) saga demo

test: $(NEEDS_UV)
	$(RUN) --group bench pytest -n $(WORKERS) $(ARGS)

smoke: $(NEEDS_UV)
	UV=$(UV) .ci/smoke

bench: SHELL := bash
bench: $(NEEDS_UV)
	mkdir -p bench-results
	$(RUN) --group bench python -m benchmarks.anomalies $(ANOMALIES)
	$(RUN) --group bench python -m benchmarks.speed $(SPEED)
	$(RUN) --group bench python -m benchmarks.backout $(BACKOUT)
	set -o pipefail; $(RUN) python -u -m benchmarks.chaos $(CHAOS) | tee bench-results/chaos.txt
	set -o pipefail; $(RUN) python -u -m benchmarks.console $(CONSOLE) | tee bench-results/console.txt
ifdef TRAJECTORIES
	set -o pipefail; $(RUN) python -u -m benchmarks.replay "$(TRAJECTORIES)" | tee bench-results/replay.txt
else
	@echo "The replay benchmark was not run: it needs TRAJECTORIES=FILE"
endif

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

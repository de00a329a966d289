PYTHON ?= python3
CEREBRAS_PYTHON ?= python3.11
# One thread a test process: the two processes already fill two cores.
# Bytecode is kept, or each process that a test starts would compile seglab again.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(1)/bin/python -m pytest -n 2 --dist worksteal

.PHONY: demo test test-slow lint test-cerebras test-slurm notebooks

demo: .venv/.installed
	.venv/bin/python train.py

test: .venv/.installed
	$(call PYTEST,.venv) -m "not slow"

test-slow: .venv/.installed
	$(call PYTEST,.venv) -m slow

notebooks: .venv/.installed
	.venv/bin/python notebooks/save_outputs.py

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

# The Cerebras package pins torch 2.4, so this also runs the core suite on the oldest torch.
test-cerebras:
	@if [ "$$(uname -sm)" != "Linux x86_64" ] || ! command -v $(CEREBRAS_PYTHON) >/dev/null; then \
		echo "Skipped: cerebras-pytorch needs Linux on x86-64 and $(CEREBRAS_PYTHON)."; \
	else \
		$(MAKE) .venv-cerebras/.installed && $(call PYTEST,.venv-cerebras); \
	fi

# Installs Debian's SLURM if it is missing. That and the cluster's namespaces need root.
SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
test-slurm: .venv/.installed
	[ -x /usr/sbin/slurmctld ] || { $(SUDO) apt-get update && $(SUDO) apt-get install --yes \
		--no-install-recommends slurmctld slurmd slurm-client munge iproute2; }
	$(SUDO) tests/slurm/cluster.sh .venv/bin/python -m pytest -n 2 -p no:cacheprovider tests/slurm

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv-cerebras/.installed: pyproject.toml
	$(CEREBRAS_PYTHON) -m venv .venv-cerebras
	.venv-cerebras/bin/python -m pip install --quiet --editable '.[cerebras,test]'
	touch $@

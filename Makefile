# `make audit` audits the sample; `make audit TARGET=/path/to/repo FLAGS="--profile quick"` audits yours.
PYTHON ?= python3
VENV ?= .venv
TARGET ?= examples/notes-app
export TARGET
# The tests start hundreds of processes, and without cached bytecode each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: audit test test-fast lint pins

audit: $(VENV)/.product
	@$(VENV)/bin/vulnhunt audit "$$TARGET" $(FLAGS)

test: $(VENV)/.dev
	$(VENV)/bin/pytest -q -n 4 --dist worksteal $(FLAGS)

test-fast: $(VENV)/.dev
	$(VENV)/bin/pytest -q -n 2 --dist worksteal -m "not (slow or docker or bubblewrap or needs)" $(FLAGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Pins what is installed now.
pins: $(VENV)/.dev
	$(VENV)/bin/python -m pip freeze --exclude-editable > constraints.txt

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "vulnhunt needs Python 3.11 or newer: try make PYTHON=python3.11")'
	@echo "Setting up $(VENV)" >&2
	@# Debian and Ubuntu ship Python without the part of venv that installs pip.
	@$(PYTHON) -m venv $(VENV) >/dev/null 2>&1 \
		|| { $(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip -q --python $(VENV)/bin/python install pip; } \
		|| { echo "This Python has neither venv's installer nor pip. Install python3-venv." >&2; exit 1; }

$(VENV)/.product: pyproject.toml constraints.txt | $(VENV)/bin/pip
	@$(VENV)/bin/python -m pip install -q --no-compile --disable-pip-version-check -c constraints.txt -e .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(VENV)/bin/pip
	@$(VENV)/bin/python -m pip install -q --no-compile --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@touch $@ $(VENV)/.product

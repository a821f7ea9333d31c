PYTHON ?= python3
VENV ?= .venv
INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --editable
IN_PARALLEL = --numprocesses logical --maxprocesses 4 --dist loadfile

.PHONY: demo test lint

demo: $(VENV)/.has-corepair
	@$(VENV)/bin/corepair demo

test: $(VENV)/.has-test
	PYTEST_ADDOPTS="$(IN_PARALLEL) $$PYTEST_ADDOPTS" $(VENV)/bin/python -m pytest

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.has-corepair: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "corepair needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	@touch $@

.PRECIOUS: $(VENV)/.has-%
$(VENV)/.has-%: $(VENV)/.has-corepair
	$(INSTALL) '.[$*]'
	@touch $@

PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint docs bench keywords

demo: $(VENV)/has-experiments
	$(VENV)/bin/python -m experiments.quickstart

test: $(VENV)/has-test
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/has-docs
	$(VENV)/bin/mkdocs build

keywords: $(VENV)/has-lint
	$(VENV)/bin/python -c "import jaxboost.training.reference as r; r.write_keywords()"

bench: $(VENV)/has-benchmarks
	$(VENV)/bin/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/newest xgboost-cpu
	JAXBOOST_NEWEST_XGBOOST=$(VENV)/newest $(VENV)/bin/python -m benchmarks $(SUITE)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@

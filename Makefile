PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?= -m ResNet50 -b 64 -s 224

.PHONY: run test lint

run: $(VENV)/.installed
	$(BIN)/python TrainingBenchmark.py $(ARGS)
	$(BIN)/python plot.py --compare

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r requirements.txt
	touch $@

$(VENV)/.installed-dev: requirements.txt requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install -r requirements-dev.txt
	touch $@ $(VENV)/.installed

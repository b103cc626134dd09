PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Test files at once. Many wait more than they compute, so even two cores take three.
JOBS ?= 3

.PHONY: demo test lint

demo: $(VENV)/.has-onnx
	$(BIN)/inferbus demo

test: $(VENV)/.has-dev
	scripts/install-servers
	$(BIN)/python -m compileall -q shared gateway workers loadtest cli  # hundreds of processes import them
	scripts/install-gpu-bindings $(BIN)/python
	$(BIN)/pytest --numprocesses=$(JOBS) --dist=loadfile $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

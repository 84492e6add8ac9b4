PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install

.PHONY: demo test lint test-slow test-gpu

demo: $(VENV)/.cli
	$(BIN)/count-token generate "a photo of 7 apples"

# In file order, the browser tests come last. An open page takes much of a core even while it is idle.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow $(ARGS)

test-gpu: $(VENV)/.dev
	COUNT_TOKEN_GPU=1 $(BIN)/pytest -m gpu $(ARGS)
	COUNT_TOKEN_GPU=1 $(BIN)/pytest tests/nodes/test_sampler_nodes.py $(ARGS)
	$(BIN)/count-token bench speed --cases 5

# mypy takes a package's name from its directory, and a checkout can have any name.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typed && ln -sfn "$(CURDIR)" $(VENV)/typed/count_token
	cd $(VENV)/typed && ../bin/mypy --config-file "$(CURDIR)/pyproject.toml" -p count_token

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.cli: pyproject.toml requirements.txt | $(BIN)/python
	$(INSTALL) --editable ".[cli]"
	touch $@

# The tests run ComfyUI in this environment, so they need its requirements too.
$(VENV)/.dev: pyproject.toml requirements.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	$(BIN)/python tests/support/locate_comfyui.py > $(VENV)/comfyui-requirements.txt
	$(INSTALL) --requirement $(VENV)/comfyui-requirements.txt
	touch $@

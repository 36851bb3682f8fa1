# Each target sets up what it needs in .venv.
# PYTHON is a Python 3.14 interpreter. TORCH_INDEX is a package index for PyTorch, such as that of its CPU builds.
IS_SUPPORTED := -c 'import sys; sys.exit(sys.version_info[:2] != (3, 14))'
PYTHON ?= $(shell for python in python3.14 python3 python "$$(uv python find 3.14 2>/dev/null)"; do \
	"$$python" $(IS_SUPPORTED) 2>/dev/null && echo "$$python" && break; done)
BIN := .venv/bin

.PHONY: demo test test-unit lint docs

demo: .venv/.installed
	$(BIN)/autoseg demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal

test-unit: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --dist worksteal --ignore tests/e2e

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/python docs/generate_reference.py
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/manual

$(BIN)/pip:
	@"$(PYTHON)" $(IS_SUPPORTED) 2>/dev/null || { \
		echo "autoseg needs Python 3.14. Install it with 'uv python install 3.14', with 'pyenv install 3.14' or from"; \
		echo "https://www.python.org/downloads/, or pass its path: make PYTHON=/path/to/python3.14"; exit 1; } >&2
	"$(PYTHON)" -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(if $(TORCH_INDEX),$(BIN)/pip install --quiet --index-url $(TORCH_INDEX) torch)
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(if $(TORCH_INDEX),$(BIN)/pip install --quiet --index-url $(TORCH_INDEX) torch torchvision)
	$(BIN)/pip install --quiet --editable ".[test,docs]"
	$(BIN)/pip install --quiet --no-deps highdicom
	touch $@

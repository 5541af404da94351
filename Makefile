PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint docs benchmark

# The extra `native` brings a C compiler to a machine that has none.
demo: .venv/with-examples $(if $(shell command -v cc),,.venv/with-native)
	@$(BIN)/python examples/quickstart.py

test: .venv/with-test
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/with-test .venv/with-h100
	$(BIN)/pytest -n 2 --dist loadgroup -m "slow and not optimised"
	XLA_FLAGS= $(BIN)/pytest -n 2 --dist worksteal -m optimised

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/with-docs
	$(BIN)/mkdocs build

benchmark: .venv/with-benchmark
	$(BIN)/python benchmarks/speed.py

# One stamp for each extra of pyproject.toml.
.venv/with-%: pyproject.toml
	@echo "Installing the extra '$*' into .venv. The first install takes a few minutes."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

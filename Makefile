# Each target installs what it needs into .venv. Start with `make demo`.
PYTHON_VERSION := $(shell cat .python-version)
# Any Python 3 with venv. It only installs uv, which finds or downloads PYTHON_VERSION.
PYTHON ?= python3
UV := .uv/bin/uv
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
INSTALL := $(UV) pip install -q --compile-bytecode --python $(BIN)/python -c constraints.txt

.PHONY: demo install lint test test-quick test-release book lab course notebooks constraints

demo: .venv/has-notebook
	mkdir -p build
	$(BIN)/papermill notebooks/00_measure_a_flow.ipynb build/demo.ipynb -p output build/demo.nc
	@echo "Wrote build/demo.nc (the field) and build/demo_figure.png (its figure)."

# The library and the command, with no extra.
install: .venv/pyvenv.cfg | $(UV)
	$(INSTALL) -e .
	@echo "Run 'source .venv/bin/activate', then 'pivuq --help' or 'python'."

lint: .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	find pivuq_lib -name '*.py' -exec $(BIN)/numpydoc lint {} +

test: lint
	$(BIN)/mypy
	$(BIN)/pytest -q -m "not release" -n 2 --dist loadfile --doctest-modules tests pivuq_lib
	$(BIN)/pytest -q --nbval --nbval-current-env -n 2 --dist loadscope notebooks/*.ipynb
	$(MAKE) book

# About one minute: the unit and contract tests that need neither Keras nor OpenPIV.
test-quick: lint
	$(BIN)/pytest -q -m "not release" -n 2 tests/unit tests/contract \
		--ignore tests/unit/models --ignore tests/unit/training \
		-k "not (cnn or liteflownet or keras or openpiv)"

test-release: .venv/has-test .venv/has-browser .venv/has-jax .venv/has-torch
	$(BIN)/pytest -q -m release

# An incremental build hides warnings, so every build starts clean.
book: .venv/has-book
	rm -rf _build
	$(BIN)/jupyter-book build . -q -W -n --keep-going
	@echo "Open _build/html/index.html."

# In a container, the only user is often root.
lab: .venv/has-book
	$(BIN)/jupyter lab --allow-root --config tools/jupyterlab/config.py

course: .venv/has-book
	$(BIN)/python tools/write_course.py course
	@echo "The students' notebooks are in course/. Open them with 'make lab'."

# Execute the .py sources into the committed .ipynb files: all, or ONLY="00 12".
notebooks: .venv/has-book
	$(BIN)/python tools/refresh_notebooks.py $(ONLY)

# Pin the latest releases. PyTorch and the CUDA libraries depend on the machine, and stay unpinned.
constraints: .venv/pyvenv.cfg | $(UV)
	$(UV) pip compile -q pyproject.toml -o constraints.txt --upgrade --universal \
		--extra test --extra browser --extra jax --group setup \
		--python $(BIN)/python --no-annotate --no-header

# Outside the clone, because pyenv's python3 fails if it lacks the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install -q -c constraints.txt uv

# Replace an environment whose interpreter is missing or of another version.
ifeq (,$(filter $(PYTHON_VERSION).%,$(shell $(BIN)/python -V 2>/dev/null)))
.PHONY: .venv/pyvenv.cfg
endif
.venv/pyvenv.cfg: | $(UV)
	$(UV) venv -q --clear --seed --python $(PYTHON_VERSION) .venv

.venv/has-%: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) -e '.[$*]'
	touch $@

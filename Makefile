PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
CONDA := .cache/conda.tar.gz
MXNET := .cache/mxnet
# TensorFlow listens on every interface, so it runs in a network namespace where the machine allows one.
ISOLATED := $(BIN)/python tests/isolate.py

.PHONY: demo test test-clusters test-faults lint bench constraints clean

demo: $(READY)
	$(BIN)/tfsub demo --dir .demo

test: $(READY) $(MXNET) $(if $(shell command -v micromamba),$(CONDA))
	$(ISOLATED) $(BIN)/pytest -m "not backend and not compose and not faults and not slow and not yarn and not kubernetes" -n 3 --dist loadgroup $(ARGS)

# The backend contract and the fault matrix on every backend, and each cluster's own tests. It needs root.
test-clusters: $(READY) $(MXNET) $(if $(shell command -v micromamba),$(CONDA))
	FULL=$(FULL) $(BIN)/python -m tests.clusters $(ARGS)

# The fault matrix alone.
test-faults: $(READY)
	FULL=$(FULL) FAULTS_ONLY=1 $(BIN)/python -m tests.clusters $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# Without bytecode, every start of Airflow or TensorFlow takes three times as long.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' \
		|| { echo "Python 3.11 to 3.13 is needed. Name one, as in: make demo PYTHON=python3.12"; exit 1; }
	@echo "Installing Airflow and TensorFlow into .venv (about 2.5 GB, once)"
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/python -m pip install -q -c constraints.txt uv; }
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode -c constraints.txt -e '.[tensorflow,s3]' --group dev
	touch $@

# A packed conda environment, with the oldest Python that the agent runs on. Its tests are skipped without micromamba.
$(CONDA): | $(READY)
	micromamba create -q -y -p $(CURDIR)/.cache/conda --override-channels -c conda-forge python=3.8
	$(BIN)/conda-pack -q -f -p .cache/conda -o $@

# Wheels for the tests of another framework's server, which run without a network. They exist only for Python 3.11.
$(MXNET): | $(READY)
	-$(BIN)/python -m pip download -q --only-binary :all: -d $@.draft mxnet==1.9.1 numpy==1.23.5 && mv $@.draft $@

constraints: $(READY)
	head -n 1 constraints.txt > .venv/constraints.txt
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate >> .venv/constraints.txt
	mv .venv/constraints.txt constraints.txt

clean:
	rm -rf .venv .demo .cache

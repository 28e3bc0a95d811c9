PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
CONDA := .cache/conda.tar.gz
MXNET := .cache/mxnet
QUICK_IMPORTS := .venv/.quick-imports
OLDER_KERAS := .cache/keras-3.8.0 .cache/keras-3.12.0
TEXT := .cache/tensorflow-text
PROMETHEUS := .cache/prometheus/bin/prometheus
SPARK := .cache/spark
MLFLOW := .cache/mlflow/.ready
# TensorFlow listens on every interface, so it runs in a network namespace where the machine allows one.
ISOLATED := $(BIN)/python tests/harness/isolate.py
# Compiling the package again in each of the tests' processes would take minutes in all.
unexport PYTHONDONTWRITEBYTECODE
# Halve the long waits after a fault, except in a full run.
test test-clusters test-faults: export TFSUB_TEST_TIME_SCALE := $(if $(FULL),1,0.5)

.PHONY: install demo test test-clusters test-faults lint docs site bench constraints clean

install: $(READY)

demo: $(READY)
	$(BIN)/tfsub demo --dir .demo

test: $(QUICK_IMPORTS) $(MXNET) $(MLFLOW) $(if $(shell command -v java),$(SPARK)) $(if $(shell command -v micromamba),$(CONDA) $(PROMETHEUS))
	$(ISOLATED) $(BIN)/pytest tests/unit tests/integration tests/e2e -m "not slow" -n 3 --dist loadgroup --durations=15 $(ARGS)

# The backend contract and the fault matrix on every backend, and each cluster's own tests. It needs root.
test-clusters: $(QUICK_IMPORTS) $(MXNET) $(if $(FULL),$(SPARK) $(TEXT) $(OLDER_KERAS)) $(if $(shell command -v micromamba),$(CONDA))
	FULL=$(FULL) $(BIN)/python -m tests.clusters $(ARGS)

# The fault matrix alone.
test-faults: $(QUICK_IMPORTS)
	FULL=$(FULL) FAULTS_ONLY=1 $(BIN)/python -m tests.clusters $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The argument tables in docs/reference.md, and the benchmarks' table and chart.
docs: $(READY)
	$(BIN)/python -m tests.harness.reference
	$(BIN)/python -m benchmarks.figures

site: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --site-dir .cache/site

bench: $(READY) $(SPARK)
	rm -f $(QUICK_IMPORTS) .venv/lib/*/site-packages/quick_imports.pth
	$(BIN)/python -m benchmarks $(ARGS)

# Without bytecode, every start of Airflow or TensorFlow takes three times as long.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' \
		|| { echo "Python 3.11 to 3.13 is needed. Name one, as in: make demo PYTHON=python3.12"; exit 1; }
	@echo "Installing Airflow and TensorFlow into .venv (about 2.5 GB, once)"
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/python -m pip install -q -c constraints.txt uv; }
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode -c constraints.txt -e '.[tensorflow,s3,gcs,spark,mlflow]' --group dev
	touch $@

# Collecting garbage less often takes a quarter off each import of TensorFlow. Benchmarks run without this.
$(QUICK_IMPORTS): $(READY)
	cd .venv/lib/*/site-packages && echo 'import gc; gc.set_threshold(50_000)' > quick_imports.pth
	touch $@

# A packed conda environment, with the oldest Python that the agent runs on. Its tests are skipped without micromamba.
$(CONDA): | $(READY)
	micromamba create -q -y -p $(CURDIR)/.cache/conda --override-channels -c conda-forge python=3.8
	$(BIN)/conda-pack -q -f -p .cache/conda -o $@

# It scrapes the built-in server in one test, which is skipped without micromamba.
$(PROMETHEUS): | $(CONDA)
	micromamba create -q -y -p $(CURDIR)/.cache/prometheus --override-channels -c conda-forge prometheus

# MLflow's server has an environment of its own, so that the tests show that mlflow-skinny is enough for Airflow.
$(MLFLOW): constraints.txt | $(READY)
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D) --compile-bytecode $$(sed -n 's/^mlflow-skinny/mlflow/p' constraints.txt)
	touch $@

# Spark's server is kept apart, so that the tests show that its client is enough for Airflow. It needs Java.
$(SPARK): | $(READY)
	$(BIN)/uv pip install -q --python $(BIN)/python --no-deps --target $@.draft \
		$$(sed -n 's/^pyspark-client/pyspark/p' constraints.txt) && mv $@.draft $@

# For the tests of `fit` on several workers.
.cache/keras-%: | $(READY)
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode --no-deps --target $@.draft keras==$* && mv $@.draft $@

# For the test of a model with another package's ops.
$(TEXT): | $(READY)
	-$(BIN)/python -m pip download -q --only-binary :all: --no-deps -d $@.draft 'tensorflow-text==2.21.*' && mv $@.draft $@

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

# A version or an interpreter's path. uv downloads a version that the machine lacks.
PYTHON ?= $(shell cat .python-version)
# Any Python with `venv`; it only installs uv.
BOOTSTRAP_PYTHON ?= $(shell command -v python3 || command -v python3.15)
UV := $(CURDIR)/.uv/bin/uv
BIN := .venv/bin
E2E := .e2e
# The tests install some environments without bytecode, since they import only a small part of several gigabytes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint e2e-setup e2e bench bench-rest bench-gpu generate upgrade

demo: .venv/.ready  ## Train SmolLM2-135M on sums, on a CPU; run it again to resume
	$(BIN)/grpojob run examples/arithmetic/job.yaml --output runs/arithmetic $(ARGS)

# Many tests wait for timeouts or subprocesses, so three processes are quicker than two on 2 cores.
test: .venv/.ready  ## The tests that need no root, GPU, cluster or model download
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest --ignore tests/e2e -m 'not e2e' --numprocesses 3 --dist loadfile $(ARGS)

test-gpu: .venv/.ready
	$(BIN)/pytest tests/workers -m gpu $(ARGS)

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

e2e-setup: $(E2E)/venv/.ready $(E2E)/sglang/.ready $(E2E)/gym/.ready

e2e: e2e-setup  ## Real vLLM, SGLang, Ray, Kubernetes, Helm and Prometheus; see docs/development.md
	PATH="$(CURDIR)/$(E2E)/tools/bin:$$PATH:$(CURDIR)/$(E2E)/sglang/bin" OMP_NUM_THREADS=1 \
		$(E2E)/venv/bin/pytest -m e2e --timeout 900 --numprocesses 2 --dist loadgroup $(ARGS)

bench: .venv/.ready  ## Against TRL's GRPOTrainer; see docs/performance.md
	$(BIN)/python -m benchmarks.against_trl $(ARGS)

bench-rest: $(E2E)/venv/.ready  ## Commands, checkpoints, the driver's own work, and vLLM through Ray
	for name in command_latency driver_overhead ray_overhead; do $(E2E)/venv/bin/python -m benchmarks.$$name || exit; done

bench-gpu: .venv/.ready  ## The trainer's step against TRL's AsyncGRPOTrainer; ARGS=--help lists the workloads
	$(BIN)/python -m benchmarks.gpu $(ARGS)

generate: .venv/.ready  ## The CRD, manifests/ and the field reference; needs helm
	PATH="$$PATH:$(CURDIR)/$(E2E)/tools/bin" $(BIN)/python -m tools.generate

upgrade: .uv/.ready  ## Lock the newest version of every dependency in requirements/
	PATH="$(dir $(UV)):$$PATH" requirements/upgrade.sh

# Outside the checkout, because a pyenv shim would read .python-version and fail for a version that it lacks.
.uv/.ready: requirements/uv.txt
	cd / && $(or $(BOOTSTRAP_PYTHON),$(error make needs python3 on the PATH)) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

# Makes the target's directory an environment of Python $(1) with exactly the first prerequisite's packages.
# $(2) holds more options for uv.
define create_environment
"$(UV)" venv --quiet --clear --no-project --python $(1) $(@D)
"$(UV)" pip sync --quiet --python $(@D) $(2) $<
endef
INSTALL_EDITABLE = "$(UV)" pip install --quiet --python $(@D) --no-deps --no-build-isolation --editable

.venv/.ready: requirements/dev.txt pyproject.toml .python-version | .uv/.ready
	@echo "Installing the dependencies in $(@D)"
	$(call create_environment,$(PYTHON),--compile-bytecode)
	$(INSTALL_EDITABLE) .
	touch $@

# Apart from .venv, because the plugin in it would force vLLM onto the CPU on a GPU machine too.
$(E2E)/venv/.ready: requirements/e2e-vllm.txt pyproject.toml .python-version tests/e2e/vllm_cpu/pyproject.toml | .uv/.ready
	$(call create_environment,$(PYTHON))
	$(INSTALL_EDITABLE) . --editable tests/e2e/vllm_cpu
	touch $@

$(E2E)/gym/.ready: requirements/e2e-gym.txt .python-version | .uv/.ready
	$(call create_environment,$(PYTHON))
	touch $@

# SGLang has no build for Python 3.14. Its interpreter comes from conda-forge, as the other end-to-end programs do.
$(E2E)/sglang/.ready: requirements/e2e-sglang.txt | .uv/.ready $(E2E)/tools/.ready
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix "$(abspath $(@D))" --channel conda-forge python=3.13
	"$(UV)" pip sync --quiet --python $(@D) $<
	touch $@

$(E2E)/tools/.ready: tests/e2e/install-tools.sh .python-version
	$< $(@D)
	touch $@

# Each target but gpu-check sets up .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The shell reads OUT, so that it may be empty or hold any character.
RESULTS := "$${OUT:-results}"
LIBRARY := kernels/libpathnet_portable.so
NATIVE := $(shell find csrc tests benchmarks -name "*.h" -o -name "*.cpp" -o -name "*.cu")
PER_BACKEND := tests/kernels/test_layer.py tests/kernels/test_steps.py
INTERPRETED := $(addprefix tests/kernels/test_,triton.py triton_streamed.py planted_terms.py)

.PHONY: train setup test test-compiled test-simulated test-interpreted lint test-full
.PHONY: test-long test-exhaustive test-sanitized test-old-torch test-old-triton test-platforms
.PHONY: emulate rehearse benchmark gpu-check

# The paper's run from all 10,000 neurons. A mode in ARGS takes the place of this one.
MODE = $(if $(filter --no-shrink,$(ARGS)),,--drop-only)
train: setup
	$(BIN)/pathnet train $(MODE) $(ARGS)

setup: $(VENV)/installed $(LIBRARY)

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

$(LIBRARY): $(shell find csrc -name "*.h" -o -name "*.c*" -o -name "*.py") | $(VENV)/installed
	$(BIN)/python csrc/build.py

# The simulated GPU and Triton's interpreter each need a process of their own.
# SLOW=1 adds the slow tests, as CI does.
IN_PARALLEL := -q -n 2 --dist worksteal
PYTEST = OMP_WAIT_POLICY=passive $(BIN)/pytest $(IN_PARALLEL)
SIMULATED = OMP_WAIT_POLICY=passive $(BIN)/python -m tests.simulated_gpu -m pytest $(IN_PARALLEL)
MARKS = not full$(if $(SLOW),, and not slow)
test: test-compiled test-simulated test-interpreted

test-compiled: setup
	$(PYTEST) -m '$(MARKS)'

test-simulated: setup
ifeq ($(shell command -v nvcc),)
	@echo "There is no nvcc, so the tests on the simulated GPU did not run."
else
	$(SIMULATED) -m '(gpu or simulated) and $(MARKS)'
endif

test-interpreted: setup
	TRITON_INTERPRET=1 $(PYTEST) -m '$(MARKS)' $(PER_BACKEND) $(INTERPRETED)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# Two parts run at a time, and one that fails does not stop the others.
FULL_PARTS := test-platforms test-sanitized test-old-torch test-old-triton test test-long emulate
test-full: setup
	$(MAKE) --keep-going --jobs=2 --output-sync=line SLOW=1 $(FULL_PARTS) rehearse

LONG := full and not exhaustive
test-long: setup
	failed=0; \
	$(PYTEST) -m '$(LONG)' || failed=1; \
	$(SIMULATED) -m '(gpu or simulated) and $(LONG)' || failed=1; \
	TRITON_INTERPRET=1 $(PYTEST) -m '$(LONG)' $(INTERPRETED) || failed=1; \
	exit $$failed

# The combinations of architectures, dtypes and shapes that test-full leaves out. It takes hours.
test-exhaustive: setup
	$(PYTEST) -m exhaustive
	$(SIMULATED) -m '(gpu or simulated) and exhaustive'
	TRITON_INTERPRET=1 $(PYTEST) -m exhaustive $(INTERPRETED)

# One call for each stage, since a call leaves out a stage for which it has too little time left.
rehearse: setup
	for stage in check step headline train tests tune layer; do \
		$(MAKE) gpu-check DEVICE=cpu PYTHON=$(BIN)/python OUT=build/rehearsal STAGES=$$stage || exit; done

SANITIZE := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all
test-sanitized: setup
	$(BIN)/python csrc/build.py --out build/sanitized --flags='$(SANITIZE)'
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PATHNET_LIBRARY_DIR=build/sanitized \
	$(BIN)/pytest -q $(PER_BACKEND) tests/kernels/test_prox.py tests/kernels/test_cpu.py \
		tests/kernels/test_sparse.py tests/kernels/test_pair_sum.py tests/pathnet/test_solver.py \
		-k 'not reference and not checked and not two_to_the_31'

# The oldest PyTorch brings Triton 3.6, whose interpreter needs numpy under 2.4.
OLD_TORCH ?= 2.11.0
OLD_VENV ?= .venv-old
$(OLD_VENV)/installed: pyproject.toml setup.py | setup
	$(PYTHON) -m venv $(OLD_VENV)
	$(OLD_VENV)/bin/pip install --quiet torch==$(OLD_TORCH) 'numpy<2.4' -e '.[dev]'
	touch $@

# The default tests, and then every GPU test but the emulator's long ones.
test-old-torch: $(OLD_VENV)/installed
	$(MAKE) --old-file=setup BIN=$(OLD_VENV)/bin SLOW= test-compiled test-interpreted
	$(MAKE) --old-file=setup BIN=$(OLD_VENV)/bin MARKS='(not full or gpu and not exhaustive)' test-simulated

# Each release schedules the matmuls in its own way, so each gets the scans and the emulator.
FOR_SM_90 := -m 'not full' -k 90 $(addprefix tests/kernels/test_,triton_compiles.py streamed_compiled.py)
test-old-triton: setup
	for version in 3.6.0 3.7.1; do \
		$(BIN)/pip install --quiet --no-deps --upgrade --target build/triton-$$version triton==$$version && \
		PYTHONPATH=build/triton-$$version $(PYTEST) $(FOR_SM_90) || exit; done
	PYTHONPATH=build/triton-3.7.1 $(SIMULATED) -m 'not full' -k 90 tests/kernels/test_emulated.py

# Installs its compilers and emulators with apt. TARGETS="arm windows" picks some.
TARGETS ?= all
test-platforms: setup
	$(BIN)/python -m tests.platforms.run $(TARGETS)

# Trains on the simulated GPU, through the code that is compiled for an H100.
emulate: setup
	$(BIN)/python -m tests.simulated_gpu --emulate -m tests.emulator.main_job

benchmark: setup
	for name in layer step outputs sweep derivatives; do \
		$(BIN)/python -m benchmarks.$$name --out $(RESULTS) || exit; done

# Installs nothing and needs no network. STAGES="tests tune" picks stages.
# DEVICE=cpu rehearses on the simulated GPU.
DEVICE ?= cuda
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --device $(DEVICE) --out=$(RESULTS) --only $(STAGES)

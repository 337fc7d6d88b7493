# A thin front to CMake. Each target first installs what it needs; see docs/building.md.

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
ARGS ?=
GPU_PYTHON ?= python3

VENV := .venv
PYTHON := $(CURDIR)/$(VENV)/bin/python
# Python that imports the package as built, with the vendors' usage reporting off.
RUN_PYTHON := PYTHONPATH=$(abspath $(BUILD))/python CI=true ORT_DISABLE_TELEMETRY=1 $(PYTHON)
CONFIGURE := cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING $(CMAKE_FLAGS)
COMPILE := cmake --build $(BUILD) --parallel $(JOBS)
IN_PARALLEL := --numprocesses $(JOBS) --maxprocesses 8
C_FILES = $(shell find include src backends cli python integrations examples tests bench -name '*.[ch]')

.PHONY: all run test test-integrations test-models bench lint format install clean configure configure-tests build-tests
.PHONY: test-gpu-suite gpu-kit gpu-check
.PHONY: wheel test-packages test-switch

all: configure
	@$(COMPILE)

run: configure
	@$(COMPILE) --target ferrule_cli
	$(BUILD)/ferrule run examples/digits/digits.onnx -i image=examples/digits/seven.png --segments

test: build-tests
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure
	$(RUN_PYTHON) -m pytest $(IN_PARALLEL) --dist loadfile tests/python $(ARGS)

test-integrations: build-tests
	@scripts/python-packages.sh $(VENV) tests/integrations/requirements.txt
	scripts/loopback-only.sh env $(RUN_PYTHON) -m pytest tests/integrations $(ARGS)

test-gpu-suite: build-tests
	@scripts/python-packages.sh $(VENV) bench/requirements.txt
	$(RUN_PYTHON) -m pytest $(IN_PARALLEL) --dist worksteal tests/gpu/test_onnx_cases.py
	$(RUN_PYTHON) -m pytest tests/gpu/test_clblast.py tests/gpu/test_zoo.py

test-models: build-tests
	@scripts/python-packages.sh $(VENV) tests/models/requirements.txt
	$(RUN_PYTHON) -m pytest tests/models $(ARGS)

test-switch: build-tests
	@scripts/python-packages.sh $(VENV) bench/requirements.txt
	$(RUN_PYTHON) -m pytest tests/switch $(ARGS)

wheel:
	scripts/wheel.sh

test-packages: wheel
	@scripts/python-packages.sh $(VENV) requirements-dev.txt
	$(PYTHON) -m pytest tests/packages $(ARGS)

bench: configure-tests
	@scripts/python-packages.sh $(VENV) bench/requirements.txt
	@$(COMPILE)
	$(RUN_PYTHON) bench/run.py $(ARGS)

gpu-kit: configure-tests
	@$(COMPILE)
	@scripts/gpu-kit.sh pack $(BUILD)

# With a kit that was packed from these sources, on this machine or another, it builds and installs nothing.
gpu-check:
	@scripts/gpu-kit.sh is-fresh $(BUILD) || { echo "$(BUILD)/gpu-kit is missing or stale"; $(MAKE) gpu-kit; }
	@kit=$(abspath $(BUILD))/gpu-kit; LD_LIBRARY_PATH=$$kit/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
		PYTHONPATH=$$kit/python$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON) bench/gpu.py $(ARGS)

lint: configure-tests
	@scripts/system-packages.sh lint
	clang-format --dry-run --Werror $(C_FILES)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) scripts/check_layers.py
	@scripts/tidy.sh $(BUILD) $(JOBS)

format:
	@scripts/system-packages.sh python lint
	@scripts/python-packages.sh $(VENV) requirements-dev.txt
	clang-format -i $(C_FILES)
	$(PYTHON) -m ruff format .

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD) build-asan build-tsan build-fuzz build-arm

configure:
	@scripts/system-packages.sh build
	@$(CONFIGURE)

configure-tests:
	@scripts/system-packages.sh build python test
	@scripts/python-packages.sh $(VENV) requirements-dev.txt
	@scripts/onnxruntime-headers.sh
	@scripts/cuda-headers.sh
	@$(CONFIGURE) -DFERRULE_BUILD_TESTS=ON -DPython_EXECUTABLE=$(PYTHON)

build-tests: configure-tests
	@$(COMPILE)

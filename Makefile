# Each target first installs the system packages that it needs: see scripts/system-packages.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
NATIVE := $(shell find native -type f -not -name '*.pyc') setup.py
NEED := @PYTHON='$(PYTHON)' scripts/system-packages

# ON names a fabric, DEVICE a device, and ARGS holds more arguments for the program that is run.
ON_FABRIC = $(if $(ON),$(BIN)/ibpy lab run --on $(ON) --)
IN_GUEST := $(BIN)/ibpy lab run --on vm --rerun
BESIDE_LINUX := $(BIN)/ibpy lab run --on vm-ib --rerun
GUEST_PYTEST := $(BIN)/pytest --rdma-required --rdma-device rxe0 --rdma-device siw0

# A guest imports slowly. So it is given only the files that hold its tests, compiled on the host.
GUEST_FILES := $$($(BIN)/pytest --collect-only -qq -m 'rdma or guest' | sed -n 's/: [0-9]*$$//p')
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo build lint test test-host test-guest test-linux test-aarch64 soak conformance bench fuzz dist docs compiler
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 20

demo: .venv/demo ## ping and iperf3 across an IP link over RDMA; ON=vm uses real rxe, ON=vm-ib Linux's ib0
	$(NEED) demo $(ON)
	$(BIN)/ibpy demo $(if $(ON),--on $(ON)) $(ARGS)

build: .venv/built ## make .venv with the development tools, and compile

lint: build ## ruff, mypy, import-linter and clang-format
	$(NEED) lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy ibpy setup.py $(wildcard native/shim/*.py scripts/*.py scripts/*/*.py examples/*.py)
	$(BIN)/lint-imports
	find native -name '*.[ch]' -not -path 'native/shim/*' | xargs clang-format --dry-run --Werror

test: lint test-host ## those two, and then test-guest and test-linux side by side
	$(MAKE) test-linux > build/test-linux.log 2>&1 & $(MAKE) test-guest; guest=$$?; \
	wait $$!; linux=$$?; cat build/test-linux.log; [ $$guest$$linux = 00 ]

test-host: build ## the tests, on this machine's devices or else the embedded one
	$(NEED) test vm
	$(BIN)/pytest -n 2 --dist loadfile -m 'not guest and not soak' $(ARGS)

test-guest: build ## every test that needs a device, on real rxe and siw, in one boot
	$(NEED) test vm
	$(IN_GUEST) --timeout 3600 -- $(GUEST_PYTEST) -m '(rdma or guest) and not soak' $(ARGS) $(GUEST_FILES)

test-linux: build ## the IP link against Linux's own IPoIB driver, in one boot
	$(NEED) test vm-ib
	$(BESIDE_LINUX) --timeout 1800 -- $(BIN)/pytest -m 'not soak' $(ARGS) tests/linux

test-aarch64: build ## cross-compile the C for Arm, and test it under qemu-user
	$(NEED) test aarch64
	PATH="$$PWD/$(BIN):$$PATH" scripts/check-aarch64 $(ARGS)

soak: build ## the tests that are too long for CI, here and in the guest
	$(NEED) test vm
	$(BIN)/pytest --timeout 0 -m 'soak and not guest' $(ARGS)
	$(IN_GUEST) -- $(GUEST_PYTEST) --timeout 0 -m '(rdma or guest) and soak' $(ARGS) $(GUEST_FILES)
	$(BESIDE_LINUX) --standby -- $(BIN)/pytest --timeout 0 -m soak $(ARGS) tests/linux

conformance: build ## a table of what holds on each device; takes DEVICE=mlx5_0 and ON=vm
	$(NEED) $(ON)
	$(ON_FABRIC) $(BIN)/pytest ibpy/_conformance -q --rdma-table $(DEVICE:%=--rdma-device %) $(ARGS)

bench: build ## ibpy beside its peers, from one run
	$(NEED) bench vm
	$(PIP) ibverbs mpi4py py-spy
	$(BIN)/python scripts/bench/run.py $(ARGS)

fuzz: build ## fuzz each parser for ten minutes; ARGS='--seconds 60 frames' does less
	$(NEED) fuzz
	$(PIP) atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

dist: build ## build the sdist and the manylinux wheel in dist/, and try them outside the checkout
	$(NEED) demo
	$(PIP) auditwheel build patchelf
	PATH="$$PWD/$(BIN):$$PATH" scripts/check-packages $(ARGS)

docs: | $(BIN)/pip ## the manual as a searchable site, in build/docs; a broken link fails it
	$(PIP) --editable '.[docs]'
	$(BIN)/sphinx-build --quiet --fresh-env --nitpicky --fail-on-warning docs build/docs
	@echo "open build/docs/index.html"

compiler:
	$(NEED) build

$(BIN)/pip: | compiler
	$(PYTHON) -m venv .venv

.venv/demo: pyproject.toml $(NATIVE) | $(BIN)/pip compiler
	$(PIP) --editable .
	touch $@

.venv/installed: pyproject.toml | $(BIN)/pip compiler
	$(PIP) --editable '.[dev]'
	touch $@

.venv/built: .venv/installed $(NATIVE)
	IBPY_WERROR=1 $(BIN)/python setup.py --quiet build_ext --inplace
	touch $@ .venv/demo

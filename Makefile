# Each target sets up what it needs, in .venv. Pass options on as in: make train ARGS="--epochs 3"
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml setup.py $(wildcard cython_kernels/* tipe/runtime/c/*)
SANITIZE := -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all

.PHONY: build train test lint docs benchmark sanitize exports cortex-m test-browsers test-windows test-arm test-timm families photos laptop clean

build: .venv/built

train: build
	$(BIN)/python train.py $(ARGS)

test: .venv/with-test
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

node_modules: package.json
	npm install --silent --no-package-lock
	touch $@

lint: .venv/with-lint node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(CURDIR)/$(BIN):$$PATH" cython-lint cython_kernels/*.pyx cython_kernels/*.pxd
	$(BIN)/mypy
	cppcheck --quiet --error-exitcode=1 --enable=warning,portability,performance --std=c99 --language=c \
		-D__GNUC__=12 -I tipe/runtime/c cython_kernels/runtime.c benchmarks/cortex_m/main.c
	$(BIN)/check-jsonschema --quiet --builtin-schema vendor.github-workflows .github/workflows/*.yml
	shellcheck .ci/run tests/wine/run tests/arm/run
	npx eslint tipe benchmarks eslint.config.js
	npx tsc --noEmit --strict tipe/formats/web/module/model.d.mts

# The manual as a searchable site, in build/site.
docs: .venv/with-docs
	$(BIN)/python docs/generate_reference.py
	rm -rf build/manual
	mkdir -p build/manual
	cp -r README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples build/manual
	$(BIN)/zensical build --clean --strict

benchmark: .venv/with-peers
	$(BIN)/python -m benchmarks.steps $(ARGS)

# The C exports under gcc and clang, in each width of vector and with the sanitizers, and those of every architecture.
ARM = aarch64-linux-gnu-gcc -O2 -static
COMPILERS ?= gcc -O3 -march=native,clang -O3 -march=native,clang -O2,gcc -O2 -DTIPE_SCALAR,gcc -O0 -march=native $(SANITIZE)
exports: .venv/with-test
	TIPE_TEST_C="$(COMPILERS)" $(BIN)/python -m pytest --numprocesses 2 --dist worksteal tests/formats/test_c_export.py tests/network/test_int8.py $(ARGS)
	TIPE_TEST_C="$(ARM),$(ARM) -march=armv8.2-a+dotprod" $(BIN)/python -m pytest tests/network/test_int8.py -k so_does_c

cortex-m: build
	$(BIN)/python -m benchmarks.cortex_m

test-browsers: .venv/with-test .venv/with-browsers
	TIPE_TEST_BROWSERS=1 $(BIN)/python -m pytest tests/formats/test_web_browsers.py tests/formats/test_web_page.py tests/run/test_report.py $(ARGS)

test-windows: build
	tests/wine/run --numprocesses 2 $(ARGS)

test-arm: build
	tests/arm/run tests/ops/test_ops.py tests/engine/test_kernels.py tests/runtime/test_runtime.py -k baseline $(ARGS)

# timm and torchvision need a PyTorch of their own, of several gigabytes.
TIMM_PYTHON ?= build/timm/bin/python
build/timm/bin/python:
	$(PYTHON) -m venv build/timm
	build/timm/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm onnxscript || { rm -r build/timm; false; }

test-timm: .venv/with-test $(TIMM_PYTHON)
	TIPE_TEST_TIMM=$(abspath $(TIMM_PYTHON)) $(BIN)/python -m pytest tests/zoo/test_timm.py $(ARGS)

families: build $(TIMM_PYTHON)
	$(BIN)/python -m benchmarks.families --peer $(TIMM_PYTHON) $(ARGS)

photos: build $(TIMM_PYTHON)
	$(BIN)/python -m benchmarks.photos --peer $(TIMM_PYTHON) $(ARGS)

laptop: build $(TIMM_PYTHON)
	$(BIN)/python -m benchmarks.laptop --peer $(TIMM_PYTHON) $(ARGS)

# The kernel tests, or those in TESTS, on a copy of the package built with AddressSanitizer and UBSan. Needs gcc.
TESTS ?= tests/ops/test_ops.py tests/engine/test_kernels.py tests/engine/test_random_graphs.py tests/runtime/test_runtime.py tests/engine/test_planning.py \
	tests/network/test_int8.py tests/engine/test_precision.py
sanitize: .venv/with-test
	rm -rf build/sanitize
	mkdir -p build/sanitize
	cp -r pyproject.toml setup.py README.md benchmarks cython_kernels tipe tests build/sanitize
	rm -f build/sanitize/tipe/*.so
	$(BIN)/pip install --quiet --upgrade Cython setuptools
	cd build/sanitize && CC=gcc CFLAGS="$(SANITIZE)" ../../$(BIN)/python setup.py --quiet build_ext --inplace
	cd build/sanitize && ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		../../$(BIN)/python -m pytest --capture=sys --guard-buffers $(TESTS) $(ARGS)

clean:
	rm -rf .venv node_modules build dist *.egg-info tipe/*.so

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tipe needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/built: $(SOURCES) | $(BIN)/pip
	@echo "Installing the dependencies and compiling the kernels, which takes a minute or two"
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	$(BIN)/python -m compileall -q tipe
	touch $@

# An extra's packages alone, since installing .[extra] would compile the kernels again.
.venv/with-%: .venv/built
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/pip install --quiet --disable-pip-version-check --requirement $@.txt
	mv $@.txt $@

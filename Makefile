# Every target but gpu-test and gpu sets up the virtual environment that it needs.
PYTHON ?= python3
PYTHON_OLD ?= python3.8
PYTHON_SAT ?= python3.9
FUZZ_SECONDS ?= 600
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

CSRC := $(wildcard csrc/*.?pp csrc/*/*.?pp)
NATIVE := setup.py $(CSRC)
CXX_FILES := $(CSRC) $(wildcard tests/engine/*.cpp tests/engine/standin/*.cpp fuzz/*.cpp)

.PHONY: demo demo-old test test-old test-slow test-programs test-lazy-minimum test-sat test-vllm \
	test-transformers4 test-quantizers test-scripts test-architectures gpu-test gpu lint \
	benchmark figures fuzz minio

demo: .venv/.installed
	.venv/bin/python -m benchmarks.unchanged --cases capped
	@if $(PYTHON_OLD) -V >/dev/null 2>&1; then $(MAKE) --no-print-directory demo-old; \
	else echo "For the same on torch 1.12.1, set PYTHON_OLD to a Python 3.8."; fi
	.venv/bin/python -m benchmarks.job --ranks 2 --layers 1

demo-old: .venv-old/.installed
	.venv-old/bin/python -m benchmarks.unchanged --cases capped

test: .venv/.installed minio
	.venv/bin/python -m pytest -n 2

test-old: .venv-old/.installed minio
	.venv-old/bin/python -m pytest -n 2

test-slow: .venv/.installed .venv-old/.installed minio
	.venv/bin/python -m pytest -m slow
	.venv-old/bin/python -m pytest -m slow tests/formats/test_large.py

test-programs: .venv/.installed
	.venv/bin/python -m pytest -n 2 -m 'programs or not programs' tests/lazy/test_programs.py

test-lazy-minimum: .venv-lazy/.installed
	.venv-lazy/bin/python -m pytest tests/lazy tests/patching tests/model/test_hooks.py

test-sat: .venv-sat/.installed
	.venv-sat/bin/python -m pytest -m sat

test-vllm: .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest -m vllm tests/integrations/test_vllm.py tests/quantization tests/test_released.py

test-transformers4: .venv-transformers4/.installed minio
	.venv-transformers4/bin/python -m pytest tests/integrations tests/model/test_finetune.py \
		tests/saving/test_save_pretrained.py

test-quantizers: .venv-quantizers/.installed
	.venv-quantizers/bin/python -m pytest -m quantizers tests/integrations/test_quantizers.py \
		tests/model/test_torchao.py tests/saving/test_save_pretrained.py

test-scripts: .venv-scripts/.installed
	.venv-scripts/bin/python -m pytest -m scripts tests/integrations/test_scripts.py

test-architectures: .venv/.installed
	.venv/bin/python -m pytest -n 2 -m architectures tests/quantization

# Runs on the Python that already has a CUDA build of torch, and installs nothing. The other
# tests' fixtures are left out, since they need more than pytest.
gpu-test:
	$(PYTHON) setup.py --quiet build_ext --inplace --parallel 8
	$(PYTHON) -m pytest --noconftest tests/runtime/test_gpu.py

# The tests, then the peers that are installed: within ten minutes, and with no network.
gpu: gpu-test
	$(PYTHON) -m benchmarks.suite --cases gpu-warm gpu-cold --repeats 3 --seconds 150

lint: .venv/.installed
	.venv/bin/pip install --quiet --editable '.[lint]'
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(CXX) -std=c++17 -fsyntax-only -Wall -Wextra -Wpedantic -Wshadow -Werror \
		-DPy_LIMITED_API=0x03080000 -Icsrc $(filter %.cpp,$(CSRC)) $(wildcard tests/engine/*.cpp) \
		-isystem "$$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')"
	.venv/bin/clang-format --dry-run --Werror benchmarks/slowfs.c
	$(CC) -std=c11 -fsyntax-only -Wall -Wextra -Wpedantic -Wshadow -Werror benchmarks/slowfs.c \
		$$(pkg-config --cflags fuse3)

benchmark: .venv/.installed
	.venv/bin/pip install --quiet --editable '.[peers]'
	.venv/bin/python -m benchmarks.suite

# Rewrites the docs' tables and the chart, or with ONLY="job turns" some of them. Keep the machine quiet.
figures: .venv/.installed minio
	for name in $$(.venv/bin/python -m benchmarks.figures --environments $(ONLY)); do \
		$(MAKE) $$name/.installed; done
	.venv/bin/pip install --quiet --editable '.[peers]'
	.venv/bin/python -m benchmarks.figures $(ONLY)

# Needs clang with its sanitizer runtimes, and zlib's headers. Findings land in build/fuzz.
fuzz: .venv/.installed
	.venv/bin/pip install --quiet atheris
	mkdir -p build/fuzz/engine-corpus
	clang++ -std=c++17 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Icsrc \
		fuzz/engine.cpp $(filter-out csrc/python/% %.hpp,$(CSRC)) -lz -o build/fuzz/engine
	cd build/fuzz && ./engine engine-corpus -max_total_time=$(FUZZ_SECONDS) -timeout=20
	cd build/fuzz && ../../.venv/bin/python ../../fuzz/parsers.py parsers-corpus \
		-max_total_time=$(FUZZ_SECONDS) -timeout=5

# The S3 server that the tests start.
minio:
	@if [ -x .minio/bin/minio ] || command -v minio >/dev/null; then :; \
	elif [ -z "$(CONDA)" ]; then echo "S3's tests need minio, micromamba or conda."; [ "$$CI" != true ]; \
	else $(CONDA) create --quiet --yes --prefix "$(CURDIR)/.minio" --override-channels \
		--channel conda-forge minio-server; fi

.venv/.installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet torch==2.13.0
	.venv/bin/pip install --quiet --editable '.[test]'
	touch $@

.venv-old/.installed: pyproject.toml $(NATIVE)
	$(PYTHON_OLD) -m venv .venv-old
	.venv-old/bin/pip install --quiet torch==1.12.1 'numpy<2'
	.venv-old/bin/pip install --quiet --editable '.[test]'
	touch $@

# The oldest torch with lazy tensors. PyPI has only its CUDA build, which takes gigabytes more.
.venv-lazy/.installed: pyproject.toml $(NATIVE)
	$(or $(CONDA),$(error This needs micromamba, mamba or conda)) create --quiet --yes \
		--prefix "$(CURDIR)/.venv-lazy" --override-channels --channel conda-forge \
		python=3.11 'pytorch=2.4.*=cpu_generic*' pip
	.venv-lazy/bin/pip install --quiet --editable . pytest hypothesis
	touch $@

# The versions that GLM-130B was released with.
.venv-sat/.installed: pyproject.toml $(NATIVE)
	$(PYTHON_SAT) -m venv .venv-sat
	.venv-sat/bin/pip install --quiet torch==1.12.1 'numpy<2' 'setuptools<70' 'pydantic<2' wheel
	.venv-sat/bin/pip install --quiet --no-build-isolation deepspeed==0.7.3
	.venv-sat/bin/pip install --quiet SwissArmyTransformer==0.2.12 'transformers<4.30' 'datasets<3' 'numpy<2'
	.venv-sat/bin/pip install --quiet --editable '.[test]'
	touch $@

# The oldest versions that from_pretrained serves.
.venv-transformers4/.installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-transformers4
	.venv-transformers4/bin/pip install --quiet torch==2.13.0
	.venv-transformers4/bin/pip install --quiet 'transformers==4.57.*' diffusers==0.36.0 --editable '.[test]'
	touch $@

# transformers imports these two wherever they are installed, which would slow the other tests.
.venv-quantizers/.installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-quantizers
	.venv-quantizers/bin/pip install --quiet torch==2.13.0
	.venv-quantizers/bin/pip install --quiet torch==2.13.0 bitsandbytes==0.51.0 torchao==0.18.0 --editable '.[test]'
	touch $@

# timm needs torchvision, and so the build of torch that goes with it: about 6 GB.
.venv-scripts/.installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-scripts
	.venv-scripts/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1
	.venv-scripts/bin/pip install --quiet sentence-transformers timm openai-whisper lightning --editable '.[test]'
	touch $@

# llm-compressor pins its own versions of transformers and compressed-tensors.
.venv-export/.installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-export
	.venv-export/bin/pip install --quiet torch==2.13.0
	.venv-export/bin/pip install --quiet torch==2.13.0 llmcompressor==0.15.0 peft --editable .
	touch $@

# vLLM's published wheel, without the packages that only a GPU needs.
GPU_ONLY := torch|PyNv|flashinfer|tilelang|nvidia|quack|tokenspeed|humming|instanttensor|fastsafe|nvtx|apache-tvm|numba
.venv-vllm/.installed: pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet torch==2.13.0
	.venv-vllm/bin/pip install --quiet --no-deps vllm==0.35.0
	sed -n 's/^Requires-Dist: //p' .venv-vllm/lib/*/site-packages/vllm-*/METADATA \
		| grep -vE 'extra ==|^($(GPU_ONLY))' > .venv-vllm/requirements.txt
	.venv-vllm/bin/pip install --quiet torch==2.13.0 pytest hypothesis -r .venv-vllm/requirements.txt
	.venv-vllm/bin/pip install --quiet --editable .
	touch $@

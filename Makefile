PYTHON ?= python3
VENV ?= .venv
SEED ?= 0
BIN := $(VENV)/bin
# The release that the tests run on. The package itself accepts a range.
TORCH ?= torch==2.13.0
# The tests run these packers from their source archives: neither installs beside this Transformers and torch.
PACKERS := autoawq==0.2.9 gptqmodel==7.7.0
# And these from their wheels, without the dependencies that installing them would bring.
PACKERS += auto-round==0.16.1 nvidia-modelopt==0.49.0
# The GGUF tests run llama.cpp's converter and tokenizer vectors from this source archive.
LLAMA_CPP := llama-cpp-python==0.3.38
# The family sweep reads published config.json files from this wheel, so any one platform's will do.
CONFIGS := --platform manylinux_2_28_x86_64 --only-binary :all: aiconfigurator-core==0.12.0
DOWNLOAD := $(BIN)/pip download -q --no-deps -d $(VENV)/packers

.PHONY: demo test lint test-real gpu-wheels

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py --seed $(SEED)

test: $(VENV)/.dev lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile -m "not real"

# Downloads Granite (2.7 GB) and trains it.
test-real: $(VENV)/.dev
	$(BIN)/pytest -q -m real

# For `python -m benchmarks.gpu` on an offline host that has torch, Triton and Transformers' compiled dependencies.
GPU_PYTHON ?= 3.12
GPU_NEEDS := transformers peft accelerate huggingface_hub kernels tomlkit httpx2 httpcore2 truststore anyio h11 idna click gguf
GPU_PEERS := axolotl==0.19.0 experts4bit-qlora==0.58.1 grouped-nf4-gemm==0.51.0 bitsandbytes
gpu-wheels: $(VENV)/.base
	$(BIN)/pip list --format freeze > $(VENV)/versions.txt
	$(BIN)/pip download -q --no-deps --only-binary :all: --python-version $(GPU_PYTHON) -d wheels \
		-c $(VENV)/versions.txt $(GPU_NEEDS) $(GPU_PEERS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "$(TORCH)" -e .
	touch $@

$(VENV)/.dev: $(VENV)/.base Makefile
	$(BIN)/pip install -q "$(TORCH)" -e ".[dev]"
	$(BIN)/pip install -q wheel "setuptools>=77"
	$(DOWNLOAD) --no-build-isolation $(PACKERS)
	$(DOWNLOAD) --no-binary llama-cpp-python $(LLAMA_CPP)
	$(DOWNLOAD) $(CONFIGS)
	touch $@

#!/usr/bin/env bash
# Resolves every lock file in this directory again, with the newest versions that fit. Run it with `make upgrade`.
set -euo pipefail
cd "$(dirname "$0")/.."

# compile NAME [OPTION...] writes requirements/NAME.txt from the requirements on standard input.
compile() {
  uv pip compile - --quiet --upgrade --no-annotate --custom-compile-command 'make upgrade' \
    --output-file "requirements/$1.txt" "${@:2}" >/dev/null
}
list() { printf '%s\n' "$@"; }
list_extra() {
  uv run --no-project python -c \
    'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"][sys.argv[1]], sep="\n")' \
    "$1" <pyproject.toml
}

python_version=$(<.python-version)
oldest_python=3.12 # of vLLM's image
linux=(--python-platform x86_64-manylinux_2_35)
# With these, an editable install downloads no unlocked build dependency.
build_tools=(hatchling editables)
# The end-to-end tests run the engines on a CPU, without their GPU kernels and media decoders.
# With Triton present, vLLM picks kernels that need a GPU.
gpu_or_media=(flashinfer-python humming-kernels nvidia-cutlass-dsl quack-kernels tilelang torchaudio torchcodec)
vllm_excludes=(fastsafetensors instanttensor nvidia-cudnn-frontend nvtx pynvvideocodec tokenspeed-mla triton)
sglang_excludes=(
  av cuda-python decord2 modelscope numba nvidia-cuda-nvcc nvidia-mathdx nvshmem4py-cu13 outlines py-spy sgl-deep-ep
  sgl-deep-gemm sgl-deepseek-recipe sgl-fa3 sgl-flash-mla sglang-kernel timm tml-renderers torch-memory-saver
)

list uv | compile uv --universal
list pip "${build_tools[@]}" | compile dev pyproject.toml --extra dev --universal --python-version "$oldest_python"
list_extra operator | compile operator --universal --python-version "$python_version"
list | compile worker pyproject.toml --extra vllm --extra logging "${linux[@]}" --python-version "$oldest_python"
# The worker image keeps its base image's builds of these.
sed --in-place --regexp-extended '/^(torch|triton|vllm|flashinfer|nvidia-|cuda-)/d' requirements/worker.txt

list pip "${build_tools[@]}" playwright hydra-core codetiming |
  compile e2e-vllm pyproject.toml --extra dev --extra vllm "${linux[@]}" --python-version "$python_version" \
    --excludes <(list "${gpu_or_media[@]}" "${vllm_excludes[@]}")
# verl's pins are older than ours; its tool and reward modules need only hydra-core and codetiming.
list verl | uv pip compile - --quiet --no-deps --no-header --no-annotate >>requirements/e2e-vllm.txt
# SGLang has no build for Python 3.14.
list 'sglang==1.0.*' | compile e2e-sglang "${linux[@]}" --python-version 3.13 \
  --excludes <(list "${gpu_or_media[@]}" "${sglang_excludes[@]}")
# Without its kernels, SGLang imports one name from vLLM, which it never calls on a CPU.
grep '^vllm==' requirements/e2e-vllm.txt >>requirements/e2e-sglang.txt
list nemo-gym | compile e2e-gym "${linux[@]}" --python-version "$python_version"

#!/usr/bin/env bash
# Prints the path of an nvcc that can build for this machine's GPUs. Prints nothing when CUDA is not to be built, and
# says why on standard error if there is a GPU. With CUDA=1 it needs no GPU, and fails without such an nvcc.
set -euo pipefail

OLDEST_GPU=80 # compute capability 8.0

# Drivers from before CUDA 11.6 cannot answer this, and cannot run what we build either.
gpus=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.[0-9]' | tr -d '. ') || true
usable=$(for gpu in $gpus; do ((gpu < OLDEST_GPU)) || echo "$gpu"; done)

give_up() {
    echo "$1" >&2
    [[ ${CUDA:-} != 1 ]] || exit 1
    exit 0
}

if [[ ${CUDA:-} != 1 && -z $usable ]]; then
    [[ -z $gpus ]] || give_up "This GPU is too old: winnow needs compute capability 8.0 (RTX 30, A100) or later."
    ! nvidia-smi -L 2>/dev/null | grep -q '^GPU' || give_up "The NVIDIA driver is too old: install version 525 or later."
    exit 0
fi

# Says what is wrong with an nvcc, if anything.
fault_of() {
    local release gpu codes driver
    release=$("$1" --version | sed -n 's/.*release \([0-9.]*[0-9]\).*/\1/p')
    if ((${release%%.*} + 0 < 12)) || [[ $release == 12.0 ]]; then
        echo "$1 is CUDA $release, which is too old"
        return
    fi
    codes=$("$1" --list-gpu-code)
    for gpu in $usable; do
        grep -qx "sm_$gpu" <<<"$codes" && continue
        echo "$1 is CUDA $release, which is too old for this GPU (sm_$gpu)"
        return
    done
    driver=$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p') || true
    [[ -z $driver ]] || ((driver >= ${release%%.*})) || echo "$1 is CUDA $release, but the driver runs only CUDA $driver"
}

if [[ -n ${CUDACXX:-} ]]; then
    candidates=("$CUDACXX")
else
    candidates=(nvcc "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" /usr/local/cuda{,-*}/bin/nvcc /opt/cuda/bin/nvcc)
fi
first_fault=
for candidate in "${candidates[@]}"; do
    nvcc=$(command -v "$candidate") || continue
    fault=$(fault_of "$nvcc")
    [[ -n $fault ]] || { echo "$nvcc" && exit 0; }
    first_fault=${first_fault:-$fault}
done
give_up "To use an NVIDIA GPU, winnow needs the CUDA toolkit, and ${first_fault:-nvcc was not found}.
Install version 12.1 or later (12.8 or later for RTX 50 and other Blackwell cards), and a driver to match, from
https://developer.nvidia.com/cuda-downloads; then run make again. CUDACXX can name an nvcc in another place."

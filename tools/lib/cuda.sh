# shellcheck shell=bash
# Finds or installs a CUDA toolkit with cuBLAS, cuDNN and NCCL. Needs neither a GPU nor root.
# shellcheck source=dependencies.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/dependencies.sh"

conda_cuda=(cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev libcublas-dev cuda-nvtx-dev)
# The last releases that support Maxwell, Pascal and Volta (sm_52 to sm_70).
conda_cuda12=(cuda-version=12.9 libcudnn-dev=9.10 'nccl>=2.26,<2.28' "${conda_cuda[@]}")
# cuDNN 9.23.1 is reported not to be deterministic on sm_86.
conda_cuda13=(cuda-version=13 'libcudnn-dev>=9,<10,!=9.23.1.*' nccl "${conda_cuda[@]}")

check_cuda_choice() {
    [[ $1 =~ ^(12|13|none)$ ]] || bad_usage "--cuda takes 12, 13 or none, not '$1'"
}

# is_toolkit PREFIX RELEASES: whether PREFIX has an nvcc whose major release matches the pattern
# RELEASES and which, with the present host compiler, compiles against everything that is used,
# with a cuDNN other than 9.23.1.
is_toolkit() {
    [[ -x $1/bin/nvcc && $("$1/bin/nvcc" --version) =~ release\ ($2)\. ]] || return 1
    "$1/bin/nvcc" -I "$1/include" -x cu -c - -o /dev/null -include cublas_v2.h \
        -include cudnn.h -include nvtx3/nvToolsExt.h >/dev/null 2>&1 \
        <<<'static_assert(CUDNN_VERSION != 92301, "not deterministic");'
}

# find_cuda RELEASES: sets $cuda_root to the first such toolkit on this machine, or fails.
find_cuda() {
    local nvcc
    nvcc=$(realpath -q -- "$(type -P nvcc)") || true
    for cuda_root in "${CUDA_HOME-}" "${CUDA_PATH-}" "${nvcc%/bin/nvcc}" /usr/local/cuda; do
        [[ -n $cuda_root ]] && is_toolkit "$cuda_root" "$1" && return
    done
    cuda_root=''
    return 1
}

# use_conda_cuda MAJOR PACKAGE...
use_conda_cuda() {
    conda_env "cuda$1" "${@:2}"
    cuda_root=$env_dir/cuda$1
    is_toolkit "$cuda_root" "$1" && return
    [[ $route != apt ]] || die "CUDA $1 rejects this host compiler; unset SPIKEFIT_SETUP"
    say "CUDA $1 rejects this machine's compiler or C library; using conda-forge's"
    use_conda_toolchain
    is_toolkit "$cuda_root" "$1" || die "$cuda_root/bin/nvcc cannot compile; remove $cuda_root"
}

# need_cuda 12|13|none|auto: sets $cuda_root, to nothing for a build without CUDA. Call it after
# need_toolchain.
need_cuda() {
    cuda_root=''
    case $1 in
    12) use_conda_cuda 12 "${conda_cuda12[@]}" ;;
    13) find_cuda 13 || use_conda_cuda 13 "${conda_cuda13[@]}" ;;
    auto)
        find_cuda '12|13' ||
            say "Found no usable CUDA 12 or 13 with cuBLAS and cuDNN; building for the CPU alone"
        ;;
    esac
}

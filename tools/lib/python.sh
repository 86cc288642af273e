# shellcheck shell=bash
# The Python that the package's tests run in: NumPy, PyTorch and the three spiking libraries.
# shellcheck source=install.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/install.sh"

uv_requirement='uv>=0.9.8'
# PyTorch and SpikingJelly ask for these, but no test imports them. Triton alone is 1 GB.
python_unused=(triton tensorboard torchaudio)

# uv_install PYTHON ARGUMENT...: uv unpacks PyTorch's 4 GB in a fraction of pip's time.
uv_install() {
    local index
    index=$("$1" -m pip config get global.index-url 2>/dev/null) || true
    index=${PIP_INDEX_URL:-$index}
    "$1" -m pip install --quiet "$uv_requirement" &&
        "$1" -m uv pip install --quiet --no-cache --python "$1" ${index:+--index-url "$index"} \
            --excludes <(printf '%s\n' "${python_unused[@]}") "${@:2}"
}

uv_create() {
    python3 -m venv "$1" && uv_install "$1/bin/python" "${@:2}"
}

# pinned PACKAGE...: prints their requirements, at the versions that the peers are compared at.
pinned() {
    local IFS='|'
    grep -E "^($*)==" "$root/tools/peers/requirements.txt"
}

# Sets $python, and installs it first if need be.
# shellcheck disable=SC2034 # read by the caller
need_test_python() {
    local wanted
    python=${SPIKEFIT_PYTHON:-$env_dir/python-tests/bin/python}
    [[ -z ${SPIKEFIT_PYTHON-} ]] || return 0
    mapfile -t wanted < <(pinned norse numpy safetensors snntorch spikingjelly torch torchvision)
    wanted+=('mpi4py>=4.1')
    env_is_ready python-tests "${wanted[@]}" ||
        { [[ $route != none ]] && make_env uv_create python-tests "${wanted[@]}"; }
}

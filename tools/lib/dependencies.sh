# shellcheck shell=bash
# What spikefit needs, how to tell that it is there, and its names in Debian and conda-forge.
# shellcheck source=install.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/install.sh"

clang_major=14
python_linters=(ruff==0.16.9 mypy==2.3.0)

# GCC 12 gives the warnings that Debian's does, suits both CUDA releases, and has a C++ library
# that this clang-tidy can parse.
conda_toolchain=(
    gcc=12 gxx=12 binutils "sysroot_$conda_platform>=2.17,<=2.28" python=3.12 'meson>=1.0' ninja
    pkg-config 'onednn=3.*=omp*' jemalloc jansson libjpeg-turbo libpng giflib zlib gtest gmock
    libwebp-base 'libtiff>=4.5' zstd liblzma-devel libdeflate lerc openmpi
)
conda_linters=(
    "clang-tools=$clang_major" "clang-$clang_major" "llvm-openmp=$clang_major" shellcheck=0.9
    "${python_linters[@]}"
)

# preprocesses LINE...: whether the C compiler accepts the lines, with the user's flags.
preprocesses() {
    local compiler
    read -ra compiler <<<"${CC:-cc} ${CPPFLAGS-} ${CFLAGS-}"
    printf '%s\n' "$@" | "${compiler[@]}" -E -x c - >/dev/null 2>&1
}

has_module() {
    has pkg-config && pkg-config --exists "$1"
}

has_meson() {
    has meson && [[ $(meson --version) != 0.* ]]
}

has_onednn() {
    preprocesses '#include <dnnl_config.h>' '#include <dnnl_version.h>' \
        '#if DNNL_VERSION_MAJOR * 100 + DNNL_VERSION_MINOR < 206' '#error' '#endif' \
        '#if DNNL_CPU_THREADING_RUNTIME != DNNL_RUNTIME_OMP' '#error' '#endif'
}

has_clang_omp_header() {
    compgen -G "/usr/lib/llvm-$clang_major/lib/clang/*/include/omp.h" >/dev/null
}

# Each missing_* function prints the Debian packages for what this machine lacks.
missing_to_build() {
    local cc=${CC:-cc} cxx=${CXX:-c++}
    has "${cc%% *}" || echo gcc
    has "${cxx%% *}" || echo g++
    has_meson || echo meson
    has ninja || echo ninja-build
    has pkg-config || echo pkg-config
    has_onednn || echo libdnnl-dev
    has_module jemalloc || echo libjemalloc-dev
    has_module jansson || echo libjansson-dev
    has_module libjpeg || echo libjpeg-dev
    has_module libpng || echo libpng-dev
    preprocesses '#include <gif_lib.h>' || echo libgif-dev
    has_module libwebpdemux || echo libwebp-dev
    has_module 'libtiff-4 >= 4.5' || echo libtiff-dev
    has_module zlib || echo zlib1g-dev
    [[ -z ${without_mpi-} ]] || return 0
    has_module ompi-c || echo libopenmpi-dev
    has mpirun.openmpi || has mpirun || echo openmpi-bin
}

missing_to_test() {
    missing_to_build
    has_module gtest_main || echo libgtest-dev
    has_module gmock || echo libgmock-dev
    python3 -c 'import ensurepip' 2>/dev/null || echo python3-venv
}

missing_to_lint() {
    has "clang-format-$clang_major" || echo "clang-format-$clang_major"
    has "clang-tidy-$clang_major" || echo "clang-tidy-$clang_major"
    has_clang_omp_header || echo "libomp-$clang_major-dev"
    has shellcheck || echo shellcheck
    python3 -c 'import ensurepip' 2>/dev/null || echo python3-venv
}

# system_provides LISTER: whether the machine has what LISTER looks for, after apt has had its turn.
# Leaves what it still lacks in $missing.
system_provides() {
    missing=()
    [[ $route != conda ]] || return 1
    mapfile -t missing < <("$1")
    if ((${#missing[@]})) && apt_install "${missing[@]}"; then
        mapfile -t missing < <("$1")
    fi
    ((${#missing[@]} == 0))
}

# fall_back_to_conda NAME PACKAGE...: for what system_provides could not provide.
fall_back_to_conda() {
    local lack="missing or too old: ${missing[*]}"
    if [[ $route == apt ]]; then
        die "$lack. That could not be installed (apt needs root or passwordless sudo); unset" \
            "SPIKEFIT_SETUP to use conda-forge"
    elif [[ $route == none ]] && ! env_is_ready "$@"; then
        die "$lack. Unset SPIKEFIT_SETUP to have that installed"
    fi
    conda_env "$@"
}

use_conda_toolchain() {
    local prefix=$env_dir/toolchain cache=''
    conda_env toolchain "${conda_toolchain[@]}"
    # Meson adds ccache by itself only to compilers that it chooses.
    if has ccache; then cache='ccache '; fi
    export PATH=$prefix/bin:$PATH CC=$cache$prefix/bin/gcc CXX=$cache$prefix/bin/g++
    export PKG_CONFIG=$prefix/bin/pkg-config PKG_CONFIG_PATH=$prefix/lib/pkgconfig
    export PKG_CONFIG_LIBDIR=$PKG_CONFIG_PATH CPPFLAGS="-isystem $prefix/include"
    # Meson keeps a run path in what it installs only if the path came from here. This linker
    # looks for run paths under its sysroot, so it is told the real folder as well.
    export LDFLAGS="-L$prefix/lib -Wl,-rpath,$prefix/lib -Wl,-rpath-link,$prefix/lib"
}

# need_toolchain build|test: compilers and libraries, all from one source so that they agree.
need_toolchain() {
    system_provides "missing_to_$1" && return
    fall_back_to_conda toolchain "${conda_toolchain[@]}"
    use_conda_toolchain
}

# Fills $linter with each linter's path. None is put on PATH, where it could shadow the toolchain.
# shellcheck disable=SC2034 # read by tools/lint
need_linters() {
    declare -gA linter
    local name
    if system_provides missing_to_lint; then
        if pip_env python-linters "${python_linters[@]}"; then
            linter=([clang-format]=clang-format-$clang_major [clang-tidy]=clang-tidy-$clang_major
                [shellcheck]=shellcheck [ruff]=$env_dir/python-linters/bin/ruff
                [mypy]=$env_dir/python-linters/bin/mypy)
            return
        fi
        missing=("$env_dir/python-linters")
    fi
    fall_back_to_conda linters "${conda_linters[@]}"
    for name in clang-format clang-tidy shellcheck ruff mypy; do
        linter[$name]=$env_dir/linters/bin/$name
    done
}

# Only apt has Chromium; the tests that need it skip themselves without it.
want_chromium() {
    has chromium || apt_install chromium || say "Chromium is not installed; its tests are skipped"
}

# Likewise Slurm, and the tools that give its test a network of its own.
want_slurm() {
    { has slurmctld && has ip; } || apt_install slurm-wlm iproute2 ||
        say "Slurm is not installed; its tests are skipped"
}

# shellcheck shell=bash
# What every script in tools/ starts from: the project's folders, messages, downloads.

if [[ $(uname -s) != Linux ]]; then
    echo "${0##*/}: spikefit runs only on Linux, and this is $(uname -s). Use a Linux container" \
        "or virtual machine, or WSL 2." >&2
    exit 1
fi

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd -P)
env_dir=$(realpath -m -- "${SPIKEFIT_ENV_DIR:-$root/.env}")
jobs=${SPIKEFIT_JOBS:-$(nproc)}
export SPIKEFIT_ENV_DIR=$env_dir SPIKEFIT_JOBS=$jobs

say() {
    printf '==> %s\n' "$*" >&2
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

bad_usage() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 2
}

unknown_argument() {
    bad_usage "unexpected argument '$1'; see --help"
}

# Prints the comment that the running script begins with.
print_help() {
    sed -n -e '1d' -e '/^#/!q' -e 's/^# \?//p' -- "$0"
}

has() {
    command -v -- "$1" >/dev/null
}

# Whether standard input has the given SHA-256.
has_sha256() {
    [[ $(sha256sum) == "$1 "* ]]
}

# download URL FILE
download() {
    say "Downloading $1"
    if has curl; then
        curl --fail --silent --show-error --location --retry 2 --connect-timeout 30 \
            --speed-limit 1024 --speed-time 60 --output "$2" -- "$1"
    elif has wget; then
        wget --no-verbose --tries 3 --timeout 60 --output-document "$2" -- "$1"
    else
        die "downloading needs curl or wget; install either"
    fi
}

[[ $jobs =~ ^[1-9][0-9]*$ ]] || bad_usage "SPIKEFIT_JOBS is '$jobs'; it must be a positive number"

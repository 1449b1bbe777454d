# shellcheck shell=bash
# What the project's scripts share: messages, the cache folder, Debian packages and CUDA's headers.

cache=${VRDMA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/vrdma}

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

die() {
    say "$@"
    exit 1
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

# Runs a command with its output in a file, and shows the end of that file if it fails.
logged() {
    local log=$1
    shift
    "$@" >>"$log" 2>&1 && return
    tail -n 40 "$log" >&2
    die "'$*' failed; the whole output is in $log"
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die "'$*' needs root, and there is no sudo: have an administrator run it"
    fi
}

# Installs those of the named Debian packages that are missing, saying so first.
need_packages() {
    if ! command -v apt-get >/dev/null; then
        say "no apt-get here; going on as if the equivalents of these are installed: $*"
        return
    fi
    local package missing=()
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "installing missing packages: ${missing[*]}"
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -y --no-install-recommends install "${missing[@]}" >/dev/null
}

# Prints the address of the Debian mirror that this machine uses.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands the field
    apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$' ||
        die "apt's settings name no Debian mirror"
}

# Runs apt-get or apt-cache on one Debian suite of its own, from the mirror that this machine uses,
# leaving the machine's package lists alone: private_apt 'deb|deb-src' SUITE COMPONENT COMMAND...
private_apt() {
    local kind=$1 suite=$2 component=$3 tool=$4 mirror
    local state=$cache/apt/$kind-$suite-$component
    shift 4
    local options=(-o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o APT::Sandbox::User=root)
    if [ ! -e "$state/updated" ]; then
        mirror=$(debian_mirror) || return
        mkdir -p "$state/lists/partial"
        echo "$kind [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite $component" \
            >"$state/sources.list"
        apt-get -qq "${options[@]}" update >&2
        touch "$state/updated"
    fi
    "$tool" "${options[@]}" "$@"
}

# Prints the path of Open MPI's source tarball in that Debian suite, which is fetched once.
open_mpi_source() {
    local dir=$cache/openmpi-source-$1
    if [ ! -e "$dir/fetched" ]; then
        say "fetching Debian's openmpi source package ($1)"
        mkdir -p "$dir"
        (cd "$dir" && private_apt deb-src "$1" main apt-get -qq source --download-only openmpi >&2) || return
        touch "$dir/fetched"
    fi
    ls "$dir"/openmpi_*.orig.tar.*
}

# Prints a folder that has include/cuda.h and a link stub of libcuda, or nothing.
installed_cuda() {
    local dir
    for dir in "${CUDA_HOME:-}" /usr/local/cuda /usr "$cache/cuda/targets/$(uname -m)-linux"; do
        if [ -n "$dir" ] && [ -f "$dir/include/cuda.h" ]; then
            echo "$dir"
            return
        fi
    done
}

# The same, but takes the two from conda-forge when the machine has none.
need_cuda() {
    if [ -z "$(installed_cuda)" ]; then
        command -v micromamba >/dev/null ||
            die "found no cuda.h: install the CUDA toolkit and set CUDA_HOME, or install micromamba"
        say "installing CUDA's headers from conda-forge into $cache/cuda"
        micromamba create -q -y -p "$cache/cuda" --override-channels -c conda-forge \
            "cuda-cudart-dev_linux-64=12" "cuda-driver-dev_linux-64=12" >&2
    fi
    installed_cuda
}

# Prints the path of nvcc, which comes from conda-forge when the machine has none.
need_nvcc() {
    local path
    path=$(installed_cuda)/bin:$PATH:$cache/nvcc/bin
    PATH=$path command -v nvcc && return
    say "installing nvcc from conda-forge into $cache/nvcc"
    micromamba create -q -y -p "$cache/nvcc" --override-channels -c conda-forge cuda-nvcc-impl=12 >&2
    PATH=$path command -v nvcc
}

# Prints the folder of conda-forge's Open MPI 5.0.11, with UCX and libfabric, which is installed once.
need_peers() {
    if [ ! -x "$cache/peers/bin/mpirun" ]; then
        command -v micromamba >/dev/null || die "the peers come from conda-forge: install micromamba"
        say "installing Open MPI 5.0.11 with UCX and libfabric into $cache/peers"
        micromamba create -q -y -p "$cache/peers" --override-channels -c conda-forge \
            openmpi=5.0.11 ucx=1.22 libfabric >&2 || return
    fi
    echo "$cache/peers"
}

# Reads a build folder's settings, and sets `mpirun` to a command whose ranks load its plugin.
# shellcheck disable=SC2034 # these are for the caller
use_build() {
    declare -g prefix build plugin_dir ompi_bin ompi_plugin_dir ompi_version ompi_cuda
    [ -f "$1/test/build.env" ] || die "$1 holds no build; contrib/quickstart build makes one"
    # shellcheck source=/dev/null
    . "$1/test/build.env"
    # Through -x: if the launcher itself sees this variable, it looks there for plugins of its own.
    mpirun=("$ompi_bin/mpirun" -x "OMPI_MCA_mca_base_component_path=$plugin_dir:$ompi_plugin_dir")
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
}

# shellcheck shell=bash disable=SC2154 # test/suites/run sets the variables
# MPICH's test suite, from Debian's source package. A job is a line of its test lists.

mpich=$cache/mpich-tests-$ompi_version

mpich_prepare() {
    local log=$mpich/build.log folder
    if [ ! -f "$mpich/configured" ]; then
        say "fetching Debian's mpich source package, and configuring its tests in $mpich"
        rm -rf "$mpich"
        mkdir -p "$mpich"
        (
            cd "$mpich" || exit
            private_apt deb-src bookworm main apt-get -qq source --download-only mpich >&2
            tar -xf mpich_*.orig.tar.* --strip-components=3 --wildcards '*/test/mpi/'
            rm mpich_*
            # MPI 3 removed these three.
            sed -i -E 's/MPI_Type_(hvector|hindexed|struct)\(/MPI_Type_create_\1(/' dtpools/src/dtpools_custom.c
            logged "$log" ./configure CC="$ompi_bin/mpicc" MPICC="$ompi_bin/mpicc" CFLAGS=-O1 \
                MPIEXEC="$ompi_bin/mpirun" --enable-strictmpi --enable-threads=multiple --disable-fortran \
                --disable-cxx --without-cuda --disable-dependency-tracking
            logged "$log" make -j "$(nproc)" -C dtpools
            logged "$log" make -j "$(nproc)" -C util
            touch configured
        )
    fi
    say "building MPICH's tests"
    # A few need MPICH itself. They count as skipped.
    sample mpich | awk '!listed[$1]++ { n = match($1, /[^\/]*$/); of[substr($1, 1, n - 1)] = of[substr($1, 1, n - 1)] " " substr($1, n) }
        END { for (folder in of) print folder, of[folder] }' |
        while read -r -a folder; do
            make -k -j "$(nproc)" -C "$mpich/${folder[0]}" "${folder[@]:1}" >>"$log" 2>&1 || true
        done
}

# Every test of up to 10 ranks that needs no gigabytes, and one in 25 of those over lists of datatypes.
mpich_jobs() {
    local list
    for list in "$mpich"/{pt2pt,rma,coll,threads/{pt2pt,coll,comm,rma,spawn},spawn}/testlist{,.dtp}; do
        [ ! -f "$list" ] || awk -v folder="$(dirname "${list#"$mpich"/}")" -v every="$([[ $list = *.dtp ]] && echo 25 || echo 1)" '
            /^[a-zA-Z]/ && $2 ~ /^[0-9]+$/ && $2 <= 10 && !/ mem=/ && !listed[$0]++ && n++ % every == 0 { print folder "/" $0 }' "$list"
    done
}

mpich_run() {
    local words word options=() arguments=()
    read -r -a words <<<"$1"
    for word in "${words[@]:2}"; do
        case $word in
            arg=*) arguments+=("${word#arg=}") ;;
            env=*) options+=(-x "${word#env=}") ;;
        esac
    done
    if [ ! -x "$mpich/${words[0]}" ]; then
        : >"$output"
        echo "skipped $1"
    elif start 10 "${words[1]}" "${options[@]}" -wdir "$(dirname "$mpich/${words[0]}")" "$mpich/${words[0]}" "${arguments[@]}" &&
        grep -aq 'No Errors' "$output"; then
        echo "passed $1"
    else
        echo "failed $1"
    fi
}

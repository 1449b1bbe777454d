# shellcheck shell=bash disable=SC2154 # test/suites/run sets the variables
# hpcc, mpi4py's tests and the OSU micro-benchmarks. Debian's programs are linked to its Open MPI 4.1,
# whose binary interface 5.0 keeps.

hpcc_prepare() { need_packages hpcc; }

hpcc_jobs() { echo '4 ranks'; }

# Its first rank reads and writes in the folder that it starts in. The others need none.
hpcc_run() {
    local size=1000
    [ "$lane" = shm ] || size=160
    sed "s/^1000 /$size /" /usr/share/doc/hpcc/examples/_hpccinf.txt >"$scratch/hpccinf.txt"
    rm -f "$scratch/hpccoutf.txt"
    if start 120 4 sh -c "cd $scratch 2>/dev/null; exec hpcc" && grep -q '^Success=1' "$scratch/hpccoutf.txt"; then
        echo "passed $1"
    else
        echo "failed $1"
    fi
}

mpi4py_prepare() {
    [ -f "$mpi4py/test/runtests.py" ] || die "name mpi4py's source with --mpi4py DIR; it has test/runtests.py"
    need_packages python3-mpi4py python3-numpy
}

mpi4py_jobs() { basename -s .py "$mpi4py"/test/test_*.py; }

# Rank 0 names each test's result. What the others find shows in the job's exit status.
mpi4py_run() {
    # shellcheck disable=SC2016 # each rank expands it
    if start 60 3 -wdir "$mpi4py" sh -c '[ "$OMPI_COMM_WORLD_RANK" != 0 ] || exec 2>"$0"; exec "$@"' "$scratch/rank0" \
        /usr/bin/python3 -B test/runtests.py --no-builddir -v -i "^$1\$"; then
        echo "passed $1 on all ranks"
    else
        echo "failed $1 on all ranks"
    fi
    awk '/^test[A-Za-z0-9_]* \(.*\)/ { test = $2; gsub(/[()]/, "", test) }
        test && /(^|\.\.\. )ok$/ { print "passed", test; test = "" }
        test && /(^|\.\.\. )(skipped |expected failure)/ { print "skipped", test; test = "" }
        test && /(^|\.\.\. )(FAIL|ERROR)$/ { print "failed", test; test = "" }' "$scratch/rank0"
    cat "$scratch/rank0" >>"$output"
}

osu_prepare() {
    [[ -n $osu && -n $(osu_jobs) ]] || die "name a build of the OSU micro-benchmarks with --osu DIR"
}

osu_jobs() {
    find "$osu" -type f -name 'osu_*' ! -name '*.py' -executable \
        \( -path '*/pt2pt/*' -o -path '*/one-sided/*' -o -path '*/collective/*' \) -printf '%P\n' | sort
}

osu_run() {
    local ranks=2 options=(-i 5 -x 1 -m 4:1048576)
    [ "$lane" = shm ] || options=(-i 2 -x 1 -m 4:65536)
    [[ $1 != *collective/* ]] || ranks=4
    [[ $1 != *barrier* ]] || options=(-i 5)
    [[ $1 != *reduce* && $1 != *fop* ]] || options+=(-T mpi_int) # sums of chars fail their own check
    [[ $1 != *one-sided/* ]] || options+=(-w create)             # an allocated window needs no BTL here
    [[ $1 != *_mt ]] || options+=(-t 2:2)
    # Not all can validate, nor have a window of messages.
    start 10 "$ranks" "$osu/$1" --help || true
    ! grep -aq -- --window-size "$output" || options+=(-W 8)
    ! grep -aq -- --validation "$output" || [[ $1 = *barrier* ]] || options+=(-c)
    if start 30 "$ranks" "$osu/$1" "${options[@]}" && ! grep -aqE '\bFail|FAILED' "$output"; then
        echo "passed $1"
    else
        echo "failed $1"
    fi
}

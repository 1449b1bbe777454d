# shellcheck shell=bash
# What the suites in test/jobs share. A suite prints a line that starts with PASS, FAIL or SKIP for
# each test, and test/run counts those.
set -uo pipefail
top=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
# shellcheck source=contrib/common.sh
. "$top/contrib/common.sh"
cd "$top" || exit

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
output=$scratch/output # of the last command that a helper here ran
label=''               # goes before each test's name
limit=300              # seconds after which a command counts as hanging
standin=$top/build/ompi5/test/doubles/.libs
export GTEST_COLOR=no

verdict() {
    if [ "$1" = 0 ]; then
        echo "PASS $label$2"
    else
        echo "FAIL $label$2"
        tail -n 60 "$output" | tr -d '\0' | sed 's/^/    /'
    fi
}

# check NAME COMMAND...: passes if the command succeeds.
check() {
    ("${@:2}") >"$output" 2>&1
    verdict $? "$1"
}

# Whether the last output has each of these texts.
said() {
    local text
    for text; do
        grep -aqF -- "$text" "$output" || { echo "(expected to see: $text)" >>"$output" && return 1; }
    done
}

# expect ok|error NAME TEXT... -- COMMAND...: passes if the command ends that way, with no hang or
# crash, and prints each text.
expect() {
    local wanted=$1 name=$2 texts=() ending=error
    shift 2
    while [ "$1" != -- ]; do texts+=("$1") && shift; done
    ("${@:2}") >"$output" 2>&1
    case $? in 0) ending=ok ;; 124 | 134 | 139) ending=bad ;; esac
    [ $ending = "$wanted" ] && said "${texts[@]}" && ! grep -aq 'Process received signal' "$output"
    verdict $? "$name"
}

# gtests SET-UP COMMAND...: one verdict for each GoogleTest test that the command runs.
gtests() {
    ("${@:2}") >"$output" 2>&1
    local status=$?
    tr -d '\0' <"$output" | sed -n -e "s|^\[       OK \] \([^ ]*\) (.*|PASS $label\1${1:+ ($1)}|p" \
        -e "s|^\[  SKIPPED \] \([^ ]*\) (.*|SKIP $label\1: it skipped itself|p"
    if [ $status != 0 ] || ! said '[       OK ]'; then verdict 1 "${1:-the run as a whole}"; fi
}

# launch [MPIRUN OPTION...] PROGRAM...: with the plugin of the build in use.
launch() {
    timeout -k 10 "$limit" "${mpirun[@]}" --oversubscribe "$@"
}

# job FILTER [MPIRUN OPTION...]: runs those tests of test/mpi under --mca btl vrdma.
job() {
    launch --mca btl vrdma "${@:2}" "$build/test/mpi-tests" --gtest_filter="$1"
}

# The same on the stand-in driver.
device_job() {
    job "$@" -x "LD_LIBRARY_PATH=$standin"
}

# Picks build/NAME, and labels the tests with its Open MPI.
with_build() {
    use_build "$top/build/$1"
    label="[${2:+$2, }Open MPI $ompi_version] "
}

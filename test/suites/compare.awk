# Turns the lines of run_all into a table, and lists the tests whose results differ.

$1 ~ /^(mpich|hpcc|mpi4py|osu)$/ {
    test = $0
    sub(/^[^ ]* [^ ]* [^ ]* /, "", test)
    # MPICH's suite gets a row for each of its folders.
    row = $1 == "mpich" ? $1 " " substr(test, 1, match(test, "[/ ]") - 1) : $1
    if (!(row in known)) rows[known[row] = ++row_count] = row
    count[row, $2, $3]++
    if ($3 == "retried") retried = retried $1 " " test ": the first tries differed\n"
    if ($3 ~ /^(passed|failed|skipped)$/) {
        if (!(($1, test) in seen)) tests[seen[$1, test] = ++test_count] = $1 SUBSEP test
        result[$1, test, $2] = $3
    }
}

function results(row, transport) {
    return sprintf("%d / %d / %d", count[row, transport, "passed"], count[row, transport, "failed"],
        count[row, transport, "skipped"])
}

END {
    format = "%-16s%20s%20s%7s%12s%11s\n"
    printf format, "", "stock", "vrdma", "", "jobs that", "of those,"
    printf format, "", "pass / fail / skip", "pass / fail / skip", "jobs", "used vrdma", "one-sided"
    for (r = 1; r <= row_count; r++) {
        row = rows[r]
        printf format, row, results(row, "stock"), results(row, "vrdma"), count[row, "vrdma", "job"],
            count[row, "vrdma", "used"] + 0, count[row, "vrdma", "one-sided"] + 0
    }
    for (t = 1; t <= test_count; t++) {
        theirs = result[tests[t], "stock"]
        ours = result[tests[t], "vrdma"]
        passes += ours == "passed"
        if (ours == theirs) continue
        worse += theirs == "passed"
        split(tests[t], parts, SUBSEP)
        printf "%s %s: %s on the stock BTLs, %s under vrdma\n", parts[1], parts[2],
            theirs ? theirs : "never reached", ours ? ours : "never reached"
    }
    printf "%s", retried
    printf "%d tests pass on the stock BTLs and not under vrdma\n", worse
    exit worse > 0 || passes == 0
}

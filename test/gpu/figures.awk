# Turns lines of "column test bytes figure" into tables, and sets them against the goals.

!/^#/ {
    figure[$1, $2, $3] = $4
    seen[$1, $2]
    if (!known[$3]++) sizes[++size_count] = $3
    if ($1 ~ /^sweep/ && !known[$1]++) sweeps[++sweep_count] = $1
}

function table(title, test, names,    columns, count, c, s) {
    count = split(names, columns, " ")
    printf "\n%-16s", title
    for (s = 1; s <= size_count; s++) printf "%11d", sizes[s]
    for (c = 1; c <= count; c++) {
        printf "\n%-16s", columns[c]
        for (s = 1; s <= size_count; s++) printf "%11s", of(columns[c], test, sizes[s])
    }
    printf "\n"
}

function of(column, test, size) {
    if (column == "card") test = "Pinned"
    if ((column, test, size) in figure) return figure[column, test, size]
    if (test != "Face" || !((column, test) in seen)) missing = 1
    return "-"
}

# 0 if either is missing.
function over(first, second) {
    return second + 0 > 0 ? first / second : 0
}

# The least that the first's bandwidth is of the second's, from 4 MiB up.
function least(first, second,    s, ratio, found) {
    for (s = 1; s <= size_count; s++) {
        if (sizes[s] < 4194304) continue
        ratio = over(of(first, "Bandwidth", sizes[s]), of(second, "Bandwidth", sizes[s]))
        if (found == "" || ratio < found) found = ratio
    }
    return found
}

function goal(what, ratio, wanted) {
    printf "%-56s%6.2f, goal %.1f: %s\n", what, ratio, wanted, (ratio >= wanted ? "met" : "MISSED")
}

END {
    both = "vrdma/ipc0 smcuda/ipc0 vrdma/ipc1 smcuda/ipc1 vrdma/to-host smcuda/to-host"
    table("us", "Latency", both)
    table("MB/s", "Bandwidth", "card " both)
    table("us, face", "Face", "vrdma/face smcuda/face")
    table("us, allreduce", "Allreduce", "vrdma/ipc1 smcuda/ipc1")
    for (i = 1; i <= sweep_count; i++) {
        all = all " " sweeps[i]
        score = 0
        for (s = 1; s <= size_count; s++) if (sizes[s] >= 262144) score += log(1 + of(sweeps[i], "Bandwidth", sizes[s]))
        if (i == 1 || score > best_score) { best_score = score; best = sweeps[i] }
    }
    table("MB/s, no IPC", "Bandwidth", all)

    printf "\n"
    goal("No IPC, from 4 MiB up: bandwidth over smcuda's", least("vrdma/ipc0", "smcuda/ipc0"), 2)
    goal("No IPC, from 4 MiB up: bandwidth over the card's", least("vrdma/ipc0", "card"), 0.9)
    goal("IPC, from 4 MiB up: bandwidth over smcuda's", least("vrdma/ipc1", "smcuda/ipc1"), 1)
    goal("8 bytes: smcuda's latency over vrdma's", over(of("smcuda/ipc1", "Latency", 8), of("vrdma/ipc1", "Latency", 8)), 1)
    split(best, setting, "/")
    printf "Best from 256 KiB up: btl_vrdma_pipeline_chunk_size %s, btl_vrdma_pipeline_depth %s\n\n", setting[2], setting[3]
    exit missing || size_count == 0
}

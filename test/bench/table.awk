# Turns lines of "transport test bytes microseconds" into a table of medians. The first transport is
# vrdma; beside each other one stands its time over vrdma's.

function median(key,    i, j, held) {
    for (i = 2; i <= count[key]; i++) {
        held = times[key, i]
        for (j = i - 1; j > 0 && times[key, j] > held; j--) times[key, j + 1] = times[key, j]
        times[key, j + 1] = held
    }
    return (times[key, int((count[key] + 1) / 2)] + times[key, int(count[key] / 2) + 1]) / 2
}

function size_name(bytes) {
    return bytes >= 1048576 ? bytes / 1048576 " MiB" : bytes >= 1024 ? bytes / 1024 " KiB" : bytes " B"
}

{
    if (!($1 in known)) transports[known[$1] = ++transport_count] = $1
    key = $1 SUBSEP $2 " " $3
    times[key, ++count[key]] = $4 + 0
}

END {
    point_count = split("ping-pong 8,ping-pong 256,ping-pong 2048,ping-pong 16384,ping-pong 131072," \
        "ping-pong 1048576,stream 8,stream 2048,stream 65536,stream 1048576", points, ",")
    if (NR == 0 || count[transports[transport_count], points[point_count]] != runs) exit 1

    printf "Microseconds a message, median of %d; above 1x, vrdma is faster\n\n%-20s%12s", runs, "", "vrdma"
    for (t = 2; t <= transport_count; t++) printf "%21s", transports[t]
    for (p = 1; p <= point_count; p++) {
        split(points[p], parts, " ")
        ours = median(transports[1] SUBSEP points[p])
        printf "\n%-20s%12.3f", parts[1] " " size_name(parts[2]), ours
        for (t = 2; t <= transport_count; t++) {
            theirs = median(transports[t] SUBSEP points[p])
            printf "%13.3f %6.2fx", theirs, theirs / ours
            logs[t] += log(theirs / ours)
        }
    }
    printf "\n%-32s", "geometric mean"
    for (t = 2; t <= transport_count; t++) printf "%20.2fx", exp(logs[t] / point_count)
    printf "\n\n"
}

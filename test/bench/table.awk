# After medians.awk: prints each table in Markdown. Where the first column is vrdma, the others are
# shown as ratios to it, and the last is the best of them.

function cell(text) { printf " %10s |", text }

function figure(value) { cell(sprintf(value >= 100 ? "%.0f" : "%.3g", value)) }

function ratio(c, value) {
    cell(value > 0 ? sprintf("%.2f", value) : "no figure")
    logs[c] += value > 0 ? log(value) : 0
    ratios[c] += value > 0
}

# Whether some peer has a figure for that row only at the cores' other distance. It might be the best.
function lacks_peer(table, row,    other, c) {
    other = table
    if (!sub(/near cores$/, "far cores", other)) sub(/far cores$/, "near cores", other)
    for (c = 1; c <= column_count[other]; c++) {
        if (count[other, row, columns[other, c]] && !count[table, row, columns[other, c]]) return 1
    }
    return 0
}

function show(table,    r, c, last, compared, width, best, theirs) {
    last = column_count[table]
    compared = columns[table, 1] == "vrdma"
    width = last + (compared && last > 2)
    split("", logs)
    split("", ratios)
    printf "\n## %s\n\n| %-24s |", table, ""
    for (c = 1; c <= width; c++) cell(c <= last ? columns[table, c] : "best peer")
    printf "\n|---|"
    for (c = 1; c <= width; c++) printf "---:|"
    for (r = 1; r <= row_count[table]; r++) {
        if (compared && median(table, r, 1) == 0) continue
        printf "\n| %-24s |", rows[table, r]
        best = 0
        for (c = 1; c <= last; c++) {
            theirs = median(table, r, c)
            if (c == 1 || !compared) { figure(theirs); continue }
            ratio(c, theirs / median(table, r, 1))
            if (theirs > 0 && (best == 0 || theirs < best)) best = theirs
        }
        if (width > last) ratio(width, lacks_peer(table, rows[table, r]) ? 0 : best / median(table, r, 1))
    }
    if (compared && row_count[table] > 1) {
        printf "\n| %-24s |", "geometric mean"
        for (c = 1; c <= width; c++) cell(ratios[c] ? sprintf("%.2f", exp(logs[c] / ratios[c])) : "")
    }
    printf "\n"
}

END {
    for (t = 1; t <= table_count; t++) if (tables[t] != "curve") show(tables[t])
    exit table_count == 0
}

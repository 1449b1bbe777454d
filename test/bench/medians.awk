# Reads lines of table, row, column and figure, and keeps each kind in the order of first sight. The
# column for vrdma comes first in any case.

NF == 4 {
    if (!seen[$1]++) tables[++table_count] = $1
    if (!seen[$1, "row", $2]++) rows[$1, ++row_count[$1]] = $2
    if (!seen[$1, "column", $3]++) {
        for (i = ++column_count[$1]; i > 1 && $3 == "vrdma"; i--) columns[$1, i] = columns[$1, i - 1]
        columns[$1, i] = $3
    }
    key = $1 SUBSEP $2 SUBSEP $3
    for (i = ++count[key]; i > 1 && sorted[key, i - 1] > $4 + 0; i--) sorted[key, i] = sorted[key, i - 1]
    sorted[key, i] = $4 + 0
}

# 0 if there is no figure.
function median(table, r, c,    key) {
    key = table SUBSEP rows[table, r] SUBSEP columns[table, c]
    return (sorted[key, int((count[key] + 1) / 2)] + sorted[key, int(count[key] / 2) + 1]) / 2
}

# After medians.awk: draws the table "curve" in SVG, as latency and as bandwidth, on logarithmic axes.

function text(x, y, anchor, words, colour) {
    printf "<text x=\"%.0f\" y=\"%.0f\" text-anchor=\"%s\" fill=\"%s\">%s</text>\n", x, y, anchor, colour, words
}

function rule(x1, y1, x2, y2) {
    printf "<path d=\"M%.0f %.0fL%.0f %.0f\" stroke=\"#ddd\"/>\n", x1, y1, x2, y2
}

function size_of(r) { return substr(rows["curve", r], index(rows["curve", r], " ") + 1) + 0 }

# 0 if that row is of the other kind, or has no figure.
function value(kind, r, c,    time) {
    time = index(rows["curve", r], kind) == 1 ? median("curve", r, c) : 0
    return time > 0 && kind == "stream" ? size_of(r) / time : time
}

function x_of(size) { return left + width * log(size / 8) / log(largest / 8) }

function y_of(figure) { return top + height * (1 - log(figure / low) / log(high / low)) }

function panel(kind, caption,    r, c, v, points) {
    low = high = largest = 0
    for (r = 1; r <= row_count["curve"]; r++) for (c = 1; c <= column_count["curve"]; c++) {
        if (!(v = value(kind, r, c))) continue
        if (!low || v < low) low = v
        if (v > high) high = v
        if (size_of(r) > largest) largest = size_of(r)
    }
    low = 10 ^ (int(log(low) / log(10) + 100) - 100)
    high = 10 ^ (int(log(high) / log(10) + 100) - 99)
    text(left + width / 2, top - 10, "middle", caption, "#000")
    for (v = low; v < high * 2; v *= 10) {
        rule(left, y_of(v), left + width, y_of(v))
        text(left - 6, y_of(v) + 4, "end", v, "#555")
    }
    for (v = 16; v <= largest; v *= 16) {
        rule(x_of(v), top, x_of(v), top + height)
        text(x_of(v), top + height + 16, "middle", v >= 2^20 ? v / 2^20 " MiB" : v >= 1024 ? v / 1024 " KiB" : v " B", "#555")
    }
    for (c = column_count["curve"]; c >= 1; c--) {
        points = ""
        for (r = 1; r <= row_count["curve"]; r++) {
            if ((v = value(kind, r, c))) points = points sprintf(" %.1f,%.1f", x_of(size_of(r)), y_of(v))
        }
        printf "<polyline points=\"%s\" fill=\"none\" stroke=\"%s\" stroke-width=\"%s\"/>\n", points, colours[c], c == 1 ? 2.5 : 1.5
        text(left + 10, top + 16 * c, "start", columns["curve", c], colours[c])
    }
}

END {
    split("#d55e00 #0072b2 #009e73 #888888", colours, " ")
    top = 60; width = 350; height = 260
    print "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"880\" height=\"350\" font-family=\"sans-serif\" font-size=\"13\">"
    print "<rect width=\"880\" height=\"350\" fill=\"#fff\"/>"
    text(440, 22, "middle", title, "#000")
    left = 60; panel("ping-pong", "Ping-pong, µs (lower is better)")
    left = 500; panel("stream", "Stream, MB/s (higher is better)")
    print "</svg>"
}

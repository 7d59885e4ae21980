package main

import (
	"fmt"
	"slices"
	"strings"
)

// chart draws a bar for each headline ratio. It has no background, and its grey and blue can be read on white and on near-black.
func chart(rows []row) string {
	const width, left, longest, top, pitch = 640, 200, 250, 32, 26
	rows = slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return r.headline == "" || r.davit == 0 })
	largest := 1.0
	for _, row := range rows {
		largest = max(largest, row.ratio())
	}
	var svg strings.Builder
	line := func(format string, values ...any) { fmt.Fprintf(&svg, format+"\n", values...) }
	const title = "OLM v0's figure divided by Davit's. Longer is better, and the line is a tie."
	height := top + pitch*len(rows)
	line(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="sans-serif" font-size="13" fill="#737c87">`, width, height)
	line(`<title>%s</title><text y="16">%[1]s</text>`, title)
	for i, row := range rows {
		y, length := top+pitch*i, longest*row.ratio()/largest
		line(`<text x="%d" y="%d" text-anchor="end">%s</text>`, left-8, y+14, row.headline)
		line(`<rect x="%d" y="%d" width="%.1f" height="18" fill="#3b82f6"/>`, left, y, length)
		line(`<text x="%.1f" y="%d"><tspan font-weight="bold">%s</tspan> (%s to %s)</text>`,
			left+max(length, longest/largest)+6, y+14, ratioText(row.ratio()), row.quantity.format(row.olm), row.quantity.format(row.davit))
	}
	line(`<path d="M%.1f %dV%d" stroke="#737c87"/>`, left+longest/largest, top-4, height-4)
	line(`</svg>`)
	return svg.String()
}

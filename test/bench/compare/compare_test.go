package main

import (
	"encoding/xml"
	"testing"

	. "github.com/onsi/gomega"

	"davit.dev/davit/test/bench/figures"
)

func result(workload string, size int, seconds float64, traffic *figures.Traffic) figures.Result {
	return figures.Result{Workload: workload, Size: size, Timings: []figures.Timing{{Seconds: seconds}}, Traffic: traffic}
}

func TestOnlyWhatBothRunsMeasuredIsComparedAndANearMissIsAMiss(t *testing.T) {
	g := NewWithT(t)
	olm := figures.Run{result("install", 5, 9.99, &figures.Traffic{Requests: 3000}), result("tenants", 300, 60, nil), result("fleet", 30, 200, nil)}
	davit := figures.Run{result("floor", 5, 0.75, nil), result("install", 5, 1, &figures.Traffic{Requests: 250}), result("slim", 300, 15, nil)}
	rows, err := compare(olm, davit)
	g.Expect(err).NotTo(HaveOccurred())
	g.Expect(table(rows) + limits(davit)).To(Equal(`| What | OLM | Davit | Ratio | Target |
|---|--:|--:|--:|---|
| One install | 9.99 s | 1 s | 9.9× | 10×, **missed** |
| Requests for one install | 600 | 50 | 12.0× | 10× |
| Slim copies, against OLM's whole ones | 60 s | 15 s | 4.0× | 3× |

| What | Davit | Kubernetes alone | Distance | Target |
|---|--:|--:|--:|---|
| One install, and a bare Deployment | 1 s | 0.75 s | +0.25 s | within 0.5 s |
`))

	var svg struct {
		Bars []struct {
			Width float64 `xml:"width,attr"`
		} `xml:"rect"`
	}
	g.Expect(xml.Unmarshal([]byte(chart(rows)), &svg)).To(Succeed())
	g.Expect(svg.Bars).To(HaveLen(2))
	g.Expect(svg.Bars[0].Width / svg.Bars[1].Width).To(BeNumerically("~", 9.99/12, 0.001))
}

func TestRunsOfDifferentSizesAreRefused(t *testing.T) {
	_, err := compare(figures.Run{result("fleet", 30, 200, nil)}, figures.Run{result("fleet", 3, 2, nil)})
	NewWithT(t).Expect(err).To(MatchError("the two runs of fleet differ in size"))
}

package metrics_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	. "github.com/onsi/gomega"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"davit.dev/davit/internal/ansible/metrics"
)

func TestTheMetricsAPI(t *testing.T) {
	g := NewWithT(t)
	registry := prometheus.NewRegistry()
	api := metrics.API(registry)
	call := func(handler http.Handler, method, body string) *httptest.ResponseRecorder {
		response := httptest.NewRecorder()
		handler.ServeHTTP(response, httptest.NewRequest(method, "/metrics", strings.NewReader(body)))
		return response
	}
	for _, step := range [][2]string{
		{`{"name": "c", "counter": {"increment": true, "add": 5}}`, "c 1"},
		{`{"name": "c", "counter": {"increment": null, "add": 5}}`, "c 6"},
		{`{"name": "g", "gauge": {"set": 4}}`, "g 4"},
		{`{"name": "g", "gauge": {"subtract": 1.5, "set": 9}}`, "g 2.5"},
		{`{"name": "g", "gauge": {"decrement": true}}`, "g 1.5"},
		{`{"name": "g", "gauge": {"set": 0}}`, "g 0"},
		{`{"name": "h", "histogram": {"observe": 0}}`, "h_count 1"},
		{`{"name": "s", "summary": {"observe": 3}}`, "s_sum 3"},
	} {
		g.Expect(call(api, http.MethodPost, step[0])).To(HaveHTTPStatus(http.StatusOK))
		g.Expect(call(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), http.MethodGet, "")).To(HaveHTTPBody(ContainSubstring("\n" + step[1] + "\n")))
	}
	for body, cause := range map[string]string{
		`{`:             "EOF",
		`{"name": "x"}`: "exactly one",
		`{"name": "x", "gauge": {}, "counter": {}}`: "exactly one",
		`{"name": "c", "gauge": {}}`:                "c is a counter",
		`{"name": "c", "counter": {"add": -1}}`:     "cannot go down",
		`{"name": "a b", "gauge": {}}`:              "not a valid name",
		`{"name": "h_count", "gauge": {}}`:          "h_count would collide",
		strings.Repeat(" ", 1<<17):                  "too large",
	} {
		g.Expect(call(api, http.MethodPost, body)).To(And(HaveHTTPStatus(http.StatusBadRequest), HaveHTTPBody(ContainSubstring(cause))))
	}
	g.Expect(call(api, http.MethodGet, "")).To(HaveHTTPStatus(http.StatusMethodNotAllowed))
}

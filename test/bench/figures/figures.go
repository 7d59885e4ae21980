// Package figures holds what the benchmark measures, as it is printed and as it is stored.
package figures

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"text/tabwriter"
	"time"
)

// RoundTrip names the timing of a gRPC call that does no work, which no method can beat.
const RoundTrip = "Check"

// Run is the results of workloads, in the order in which they ran.
type Run []Result

// Result is one workload at one size.
type Result struct {
	Workload string   `json:"workload"`
	Size     int      `json:"size,omitempty"`
	Timings  []Timing `json:"timings"`
	// Traffic is nil without an audit log.
	Traffic *Traffic `json:"traffic,omitempty"`
	// CPU is in seconds.
	CPU    float64 `json:"cpu"`
	Before Memory  `json:"before"`
	After  Memory  `json:"after"`
}

// Timing is in seconds. With several samples it is their median.
type Timing struct {
	Name    string  `json:"name"`
	Seconds float64 `json:"seconds"`
	Fastest float64 `json:"fastest,omitempty"`
	Slowest float64 `json:"slowest,omitempty"`
	Samples int     `json:"samples,omitempty"`
	// Items and Bytes say how much work was timed, where the workload's size does not.
	Items int `json:"items,omitempty"`
	Bytes int `json:"bytes,omitempty"`
}

// Traffic is a manager's API requests.
type Traffic struct {
	Requests int `json:"requests"`
	Writes   int `json:"writes"`
	// CSVWrites are those of the writes that went to ClusterServiceVersions.
	CSVWrites int `json:"csvWrites"`
	// Kinds counts the requests by verb and resource.
	Kinds map[string]int `json:"kinds"`
}

// Memory is in MiB, summed over a manager's processes. Proportional counts a page that several of them share once.
type Memory struct {
	Resident     float64 `json:"resident"`
	Proportional float64 `json:"proportional"`
	Anonymous    float64 `json:"anonymous"`
	// Peak is the sum of each process's highest resident size since it started.
	Peak float64 `json:"peak"`
}

// Time sums up one or more samples.
func Time(name string, samples ...time.Duration) Timing {
	samples = slices.Sorted(slices.Values(samples))
	timing := Timing{Name: name, Seconds: samples[len(samples)/2].Seconds()}
	if len(samples) > 1 {
		timing.Fastest, timing.Slowest, timing.Samples = samples[0].Seconds(), samples[len(samples)-1].Seconds(), len(samples)
	}
	return timing
}

// Of adds how much work was timed.
func (t Timing) Of(items, bytes int) Timing {
	t.Items, t.Bytes = items, bytes
	return t
}

func (t Timing) String() string {
	text := t.Name + ": " + Seconds(t.Seconds)
	if t.Samples > 0 {
		text += fmt.Sprintf(" (%s to %s in %d)", Seconds(t.Fastest), Seconds(t.Slowest), t.Samples)
	}
	if t.Items > 0 {
		text += fmt.Sprintf(", %d items", t.Items)
	}
	if t.Bytes > 0 {
		text += ", " + Number(float64(t.Bytes)/1000) + " kB"
	}
	return text
}

// Number has three significant digits, or as many as there are before the point.
func Number(value float64) string {
	if value >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}

// Seconds is in milliseconds where that reads better.
func Seconds(value float64) string {
	if value > 0 && value < 0.1 {
		return Number(value*1000) + " ms"
	}
	return Number(value) + " s"
}

// Print writes a table for a terminal.
func (r Run) Print(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "WORKLOAD\tREQUESTS\tWRITES\tCPU\tRESIDENT\tPSS\tANONYMOUS\tTIME")
	for _, result := range r {
		name, traffic := result.Workload, "-\t-"
		if result.Size > 0 {
			name += fmt.Sprint(":", result.Size)
		}
		if result.Traffic != nil {
			traffic = fmt.Sprintf("%d\t%d", result.Traffic.Requests, result.Traffic.Writes)
		}
		memory := result.After
		lead := fmt.Sprintf("%s\t%s\t%.2f s\t%.0f MiB\t%.0f MiB\t%.0f MiB (%+.0f)", name, traffic, result.CPU,
			memory.Resident, memory.Proportional, memory.Anonymous, memory.Anonymous-result.Before.Anonymous)
		for _, timing := range result.Timings {
			fmt.Fprintf(table, "%s\t%s\n", lead, timing)
			lead = "\t\t\t\t\t\t"
		}
	}
	return table.Flush()
}

// Save writes the run as JSON.
func (r Run) Save(path string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(text, '\n'), 0o644)
}

// Load reads saved runs as one.
func Load(paths ...string) (all Run, err error) {
	for _, path := range paths {
		var run Run
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		if err := json.Unmarshal(text, &run); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		all = append(all, run...)
	}
	return all, nil
}

// Last returns the last result of a workload, or nil.
func (r Run) Last(workload string) *Result {
	for _, result := range slices.Backward(r) {
		if result.Workload == workload {
			return &result
		}
	}
	return nil
}

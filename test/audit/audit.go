// Package audit reads an API server's audit log.
package audit

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"

	auditv1 "k8s.io/apiserver/pkg/apis/audit/v1"
)

// Read returns the requests that were logged from an offset on, without those for leases, and the offset after them.
func Read(path string, offset int64) ([]auditv1.Event, int64, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, offset, err
	}
	defer file.Close()
	var events []auditv1.Event
	for lines := bufio.NewReader(io.NewSectionReader(file, offset, 1<<62)); ; {
		line, err := lines.ReadBytes('\n')
		if errors.Is(err, io.EOF) { // What is left is a line that is still being written.
			return events, offset, nil
		}
		var event auditv1.Event
		if err == nil {
			err = json.Unmarshal(line, &event)
		}
		if err != nil {
			return nil, offset, err
		}
		offset += int64(len(line))
		if event.Stage == auditv1.StageResponseComplete && (event.ObjectRef == nil || event.ObjectRef.Resource != "leases") {
			events = append(events, event)
		}
	}
}

// IsWrite reports whether a request has a verb that writes. Dry runs and access reviews do.
func IsWrite(event auditv1.Event) bool {
	return slices.Contains([]string{"create", "update", "patch", "delete", "deletecollection"}, event.Verb)
}

// End returns the offset from which Read finds only later requests. The API server writes each line in one piece.
func End(path string) (int64, error) {
	info, err := os.Stat(path)
	if err != nil {
		return 0, err
	}
	return info.Size(), nil
}

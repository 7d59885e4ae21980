package controller

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/go-logr/logr"
)

const (
	annotationPrefix = "ansible.sdk.operatorframework.io/"
	// MaxVerbosity is the most that Ansible distinguishes.
	MaxVerbosity = 7
)

// Settings are what a resource's annotations can change.
type Settings struct {
	// Period is zero for no timer.
	Period    time.Duration
	Verbosity int
	// Verbose prints all of Ansible's text.
	Verbose   bool
	Artifacts int
}

func (s Settings) override(ctx context.Context, annotations map[string]string) (Settings, error) {
	number := func(name string) (int, bool) {
		text, given := annotations[annotationPrefix+name]
		value, err := strconv.ParseUint(text, 10, 31)
		if given && err != nil {
			logr.FromContextOrDiscard(ctx).Info("Ignoring an annotation that is not a whole number", "annotation", annotationPrefix+name)
		}
		return int(value), err == nil
	}
	if value, ok := number("verbosity"); ok {
		s.Verbosity, s.Verbose = min(value, MaxVerbosity), value > 0
	}
	if value, ok := number("max-runner-artifacts"); ok {
		s.Artifacts = value
	}
	if text, given := annotations[annotationPrefix+"reconcile-period"]; given {
		var err error
		if s.Period, err = time.ParseDuration(text); err != nil || s.Period < 0 {
			return s, fmt.Errorf("the annotation %sreconcile-period is %.100q, not a duration such as 90s", annotationPrefix, text)
		}
	}
	return s, nil
}

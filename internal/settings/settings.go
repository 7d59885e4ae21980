// Package settings reads Davit's own settings, which are annotations on a Subscription.
package settings

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Prefix begins the key of each setting.
const Prefix = "davit.dev/"

// The settings' keys.
const (
	Version    = Prefix + "version"
	Downgrade  = Prefix + "downgrade"
	OnFailure  = Prefix + "on-failure"
	OnDelete   = Prefix + "on-delete"
	Hold       = Prefix + "hold"
	Paused     = Prefix + "paused"
	MinHealthy = Prefix + "min-healthy"
	Patches    = Prefix + "patches"
)

// The values that switch Downgrade, OnFailure and OnDelete on.
const (
	Allow     = "allow"
	Rollback  = "rollback"
	Uninstall = "uninstall"
)

// UninstallFinalizer is on a Subscription for as long as OnDelete is Uninstall.
const UninstallFinalizer = Prefix + "uninstall"

// keys are in the order of Stamp, which the manual's health checks repeat.
var keys = []string{Version, Downgrade, OnFailure, OnDelete, Hold, Paused, MinHealthy, Patches}

// Settings are those of one Subscription. The zero value is the default.
type Settings struct {
	// Range is nil where any version will do.
	Range                                        *Range
	Downgrade, RollBack, Uninstall, Hold, Paused bool
	MinHealthy                                   time.Duration
	Patches                                      []Patch
}

// Of returns the settings that are well-formed, and an error that names each of the others.
func Of(subscription metav1.Object) (Settings, error) {
	var s Settings
	var faults []string
	for _, key := range present(subscription) {
		if err := s.set(key, subscription.GetAnnotations()[key]); err != nil {
			faults = append(faults, fmt.Sprintf("annotation %s: %v", key, err))
		}
	}
	if len(faults) > 0 {
		return s, errors.New(strings.Join(faults, "; "))
	}
	return s, nil
}

func (s *Settings) set(key, text string) (err error) {
	switch value := strings.TrimSpace(text); key {
	case Version:
		s.Range, err = ParseRange(value)
	case Downgrade:
		s.Downgrade, err = either(value, Allow, "refuse")
	case OnFailure:
		s.RollBack, err = either(value, Rollback, "stay")
	case OnDelete:
		s.Uninstall, err = either(value, Uninstall, "keep")
	case Hold:
		s.Hold, err = either(value, "true", "false")
	case Paused:
		s.Paused, err = either(value, "true", "false")
	case MinHealthy:
		if s.MinHealthy, err = time.ParseDuration(value); err != nil || s.MinHealthy < 0 {
			s.MinHealthy, err = 0, fmt.Errorf("%q is not a duration such as 10m", value)
		}
	case Patches:
		s.Patches, err = parsePatches(text)
	default:
		// Passing over a misspelt pin would upgrade past it.
		err = errors.New("there is no such setting")
	}
	return err
}

func either(value, on, off string) (bool, error) {
	if value != on && value != off {
		return false, fmt.Errorf("%q is neither %q nor %q", value, on, off)
	}
	return value == on, nil
}

// present lists a Subscription's keys with the prefix, the known ones first.
func present(subscription metav1.Object) []string {
	annotations := subscription.GetAnnotations()
	known := slices.DeleteFunc(slices.Clone(keys), func(key string) bool { _, set := annotations[key]; return !set })
	return append(known, slices.DeleteFunc(slices.Sorted(maps.Keys(annotations)), func(key string) bool {
		return !strings.HasPrefix(key, Prefix) || slices.Contains(keys, key)
	})...)
}

// Stamp ends the message of Ready, since the CRD has no observedGeneration and annotations have none anyway.
// It spells the settings out because the health checks of GitOps tools cannot compute a hash.
func Stamp(subscription metav1.Object) string {
	parts := []string{"generation " + strconv.FormatInt(subscription.GetGeneration(), 10)}
	for _, key := range present(subscription) {
		parts = append(parts, strings.TrimPrefix(key, Prefix)+"="+subscription.GetAnnotations()[key])
	}
	return " (" + strings.Join(parts, ", ") + ")"
}

// IsPaused reports whether a Subscription is paused, whatever may be wrong with its other settings.
func IsPaused(subscription metav1.Object) bool {
	s, _ := Of(subscription)
	return s.Paused
}

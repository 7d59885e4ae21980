package plan

import (
	"errors"
	"fmt"
)

type lasting struct{ error }

// Lasting marks a fault of a plan's that no retry can cure.
func Lasting(err error) error { return lasting{err} }

// IsLasting reports whether an error has that mark.
func IsLasting(err error) bool { return errors.As(err, new(lasting)) }

// Invalidf describes a fault in what a plan says.
func Invalidf(format string, args ...any) error {
	return lasting{fmt.Errorf("the InstallPlan contains invalid data: "+format, args...)}
}

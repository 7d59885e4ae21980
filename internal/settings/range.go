package settings

import (
	"fmt"

	ranges "github.com/Masterminds/semver/v3"
	"github.com/blang/semver/v4"
)

// maxRangeLength is far above any range that people write.
const maxRangeLength = 512

// Range is a set of versions. The nil Range holds them all.
type Range struct {
	text        string
	constraints *ranges.Constraints
}

// ParseRange reads a version, or a range such as 1.2.x, ~1.2, ^1 or ">=1.2 <2".
func ParseRange(text string) (*Range, error) {
	if len(text) > maxRangeLength {
		return nil, fmt.Errorf("the range is over the limit of %d characters", maxRangeLength)
	}
	constraints, err := ranges.NewConstraint(text)
	if err != nil {
		return nil, fmt.Errorf(`%q is not a version or a range such as 1.2.x or ">=1.2.0 <2.0.0"`, text)
	}
	// Many operators publish every release with a build date in the place of a pre-release.
	constraints.IncludePrerelease = true
	return &Range{text: text, constraints: constraints}, nil
}

// Has reports whether a version is in the range.
func (r *Range) Has(version semver.Version) bool {
	if r == nil {
		return true
	}
	parsed, err := ranges.NewVersion(version.String())
	return err == nil && r.constraints.Check(parsed)
}

func (r *Range) String() string { return r.text }

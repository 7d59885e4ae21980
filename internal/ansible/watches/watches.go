// Package watches reads watches.yaml.
package watches

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
)

const defaultArtifacts = 20

// Play is what a run executes. After loading, one of Playbook and Role is set, to an absolute path.
type Play struct {
	Playbook string         `json:"playbook"`
	Role     string         `json:"role"`
	Vars     map[string]any `json:"vars"`
}

// Finalizer is the play that runs before a resource goes. Its variables come on top of the watch's.
type Finalizer struct {
	Name string
	Play
}

// Watch ties a kind to a play.
type Watch struct {
	schema.GroupVersionKind
	Play
	Finalizer *Finalizer
	// ReconcilePeriod is zero where the flag decides.
	ReconcilePeriod time.Duration
	Selector        labels.Selector
	Blacklist       []schema.GroupVersionKind

	MaxRunnerArtifacts          int
	ManageStatus                bool
	WatchDependentResources     bool
	WatchClusterScopedResources bool
	WatchAnnotationsChanges     bool
	SnakeCaseParameters         bool
	MarkUnsafe                  bool
}

// Load reads a file. An error names the line and the cause.
func Load(path string) ([]*Watch, error) {
	entries, err := readEntries(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	var all []*Watch
	lines := map[schema.GroupVersionKind]int{}
	for _, entry := range entries {
		watch, err := parse(entry)
		if err == nil && lines[watch.GroupVersionKind] != 0 {
			err = entry.fault("kind", fmt.Errorf("%s is already watched on line %d", watch.GroupVersionKind, lines[watch.GroupVersionKind]))
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		lines[watch.GroupVersionKind] = entry.node.Line
		all = append(all, watch)
	}
	return all, nil
}

func parse(entry entry) (*Watch, error) {
	w := &Watch{ManageStatus: true, WatchDependentResources: true, SnakeCaseParameters: true, MarkUnsafe: true}
	var period metav1.Duration
	var selector metav1.LabelSelector
	err := entry.decode(map[string]any{
		"group": &w.Group, "version": &w.Version, "kind": &w.Kind, "playbook": &w.Playbook, "role": &w.Role, "vars": &w.Vars,
		"finalizer": &w.Finalizer, "reconcilePeriod": &period, "selector": &selector, "blacklist": &w.Blacklist,
		"maxRunnerArtifacts": &w.MaxRunnerArtifacts, "manageStatus": &w.ManageStatus, "markUnsafe": &w.MarkUnsafe,
		"watchDependentResources": &w.WatchDependentResources, "watchClusterScopedResources": &w.WatchClusterScopedResources,
		"watchAnnotationsChanges": &w.WatchAnnotationsChanges, "snakeCaseParameters": &w.SnakeCaseParameters,
	})
	if err != nil {
		return nil, err
	}
	w.ReconcilePeriod, w.MaxRunnerArtifacts = period.Duration, cmp.Or(w.MaxRunnerArtifacts, defaultArtifacts)
	w.Selector, err = metav1.LabelSelectorAsSelector(&selector)
	playKey := "role"
	if w.Playbook != "" {
		playKey = "playbook"
	}
	return w, cmp.Or(
		entry.fault("group", checkName(cmp.Or(w.Group, "core"), validation.IsDNS1123Subdomain)),
		entry.fault("version", checkName(w.Version, validation.IsDNS1035Label)),
		entry.fault("kind", checkName(w.Kind, validation.IsDNS1035Label)),
		entry.fault("selector", err),
		entry.fault("reconcilePeriod", notNegative(w.ReconcilePeriod)),
		entry.fault("maxRunnerArtifacts", notNegative(w.MaxRunnerArtifacts)),
		entry.fault(playKey, w.locate()),
		entry.fault("finalizer", w.Finalizer.locate(w.Play)),
	)
}

func checkName(name string, faults func(string) []string) error {
	if name == "" {
		return errors.New("is required")
	}
	if found := faults(strings.ToLower(name)); len(found) > 0 {
		return fmt.Errorf("%q: %s", name, found[0])
	}
	return nil
}

func notNegative[N ~int | ~int64](number N) error {
	if number < 0 {
		return fmt.Errorf("%v is negative", number)
	}
	return nil
}

func (f *Finalizer) locate(inherited Play) error {
	switch {
	case f == nil:
		return nil
	case f.Name == "":
		return errors.New("needs a name")
	case f.Playbook != "" || f.Role != "":
		return f.Play.locate()
	case len(f.Vars) == 0:
		return errors.New("needs a playbook, a role or vars")
	}
	f.Playbook, f.Role = inherited.Playbook, inherited.Role
	return nil
}

func (p *Play) locate() (err error) {
	switch {
	case p.Playbook != "":
		p.Role = ""
		p.Playbook, err = firstExisting([]string{p.Playbook})
	case p.Role != "":
		p.Role, err = firstExisting(roleCandidates(p.Role))
	default:
		err = errors.New("a role or a playbook is required")
	}
	return err
}

func roleCandidates(role string) []string {
	if filepath.IsAbs(role) {
		return []string{role}
	}
	var paths []string
	if parts := strings.Split(role, "."); len(parts) == 3 {
		defaults := "/usr/share/ansible/collections:" + filepath.Join(os.Getenv("HOME"), ".ansible/collections")
		for _, dir := range filepath.SplitList(cmp.Or(os.Getenv("ANSIBLE_COLLECTIONS_PATH"), defaults)) {
			paths = append(paths, filepath.Join(dir, "ansible_collections", parts[0], parts[1], "roles", parts[2]))
		}
	}
	for _, dir := range filepath.SplitList(os.Getenv("ANSIBLE_ROLES_PATH")) {
		paths = append(paths, filepath.Join(dir, role), filepath.Join(dir, "roles", role))
	}
	return append(paths, filepath.Join("roles", role))
}

func firstExisting(paths []string) (string, error) {
	for _, path := range paths {
		if _, err := os.Stat(path); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", fmt.Errorf("not found at %s", strings.Join(paths, " or "))
}

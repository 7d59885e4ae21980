package runner

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

const (
	latest = "latest"
	// tailSize is how much of a run's output is searched for an error.
	tailSize = 64 << 10
)

// tree keeps the removal of an empty namespace's directory apart from the making of a resource's within it.
var tree sync.Mutex

func kindDir(kind schema.GroupVersionKind) string {
	return filepath.Join(os.TempDir(), "ansible-operator", "runner", kind.Group, kind.Version, kind.Kind)
}

// Remembered lists the resources that have files, which an earlier process may have left.
func Remembered(kind schema.GroupVersionKind, namespaced bool) []types.NamespacedName {
	pattern := "*"
	if namespaced {
		pattern = "*/*"
	}
	paths, _ := fs.Glob(os.DirFS(kindDir(kind)), pattern) // The pattern is well-formed.
	var names []types.NamespacedName
	for _, path := range paths {
		namespace, name := filepath.Split(path)
		names = append(names, types.NamespacedName{Namespace: strings.TrimSuffix(namespace, "/"), Name: name})
	}
	return names
}

// Forget removes all files of a resource.
func Forget(kind schema.GroupVersionKind, name types.NamespacedName) error {
	dir := filepath.Join(kindDir(kind), name.Namespace, name.Name)
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	tree.Lock()
	defer tree.Unlock()
	_ = os.Remove(filepath.Dir(dir)) // It stays if others use it.
	return nil
}

// artifacts are the files of a resource and of its current run, laid out as ansible-runner does it.
type artifacts struct {
	resourceDir, runDir, playbook string

	events int
	fault  error
}

func (a *artifacts) variables() string { return filepath.Join(a.resourceDir, "env", "extravars") }
func (a *artifacts) inventory() string { return filepath.Join(a.resourceDir, "inventory", "hosts") }
func (a *artifacts) project() string   { return filepath.Join(a.resourceDir, "project") }
func (a *artifacts) output() string    { return filepath.Join(a.runDir, "stdout") }

func prepare(job Job) (*artifacts, error) {
	dir := filepath.Join(kindDir(job.Owner.GroupVersionKind()), job.Owner.Namespace, job.Owner.Name)
	a := &artifacts{resourceDir: dir, runDir: filepath.Join(dir, "artifacts", job.ID), playbook: job.Play.Playbook}
	uidFile := filepath.Join(dir, "uid")
	if uid, _ := os.ReadFile(uidFile); string(uid) != string(job.Owner.UID) { // A namesake's files are not this resource's.
		a.note(os.RemoveAll(dir))
	}
	tree.Lock()
	for _, needed := range []string{filepath.Dir(a.variables()), filepath.Dir(a.inventory()), a.project(), filepath.Join(a.runDir, "job_events")} {
		a.note(os.MkdirAll(needed, 0o700))
	}
	tree.Unlock()

	python := "{{ ansible_playbook_python }}"
	if environment := os.Getenv("VIRTUAL_ENV"); environment != "" {
		python = filepath.Join(environment, "bin", "python3")
	}
	a.write(uidFile, string(job.Owner.UID))
	a.write(a.inventory(), fmt.Sprintf("localhost ansible_connection=local ansible_python_interpreter=%q\n", python))
	a.write(a.output(), "")
	a.writeJSON(a.variables(), job.Play.Vars)
	if job.Play.Role != "" {
		a.playbook = filepath.Join(a.project(), "role.json")
		a.writeJSON(a.playbook, []any{map[string]any{"hosts": "localhost", "roles": []string{filepath.Base(job.Play.Role)}}})
	}
	return a, a.fault
}

func (a *artifacts) note(err error) { a.fault = cmp.Or(a.fault, err) }

func (a *artifacts) write(path, text string) { a.note(os.WriteFile(path, []byte(text), 0o600)) }

func (a *artifacts) writeJSON(path string, value any) {
	text, err := json.Marshal(value)
	a.note(err)
	a.write(path, string(text))
}

func (a *artifacts) record(event Event) {
	a.events++
	a.writeJSON(filepath.Join(a.runDir, "job_events", fmt.Sprintf("%d-%s.json", a.events, event.Name)), struct {
		Event
		Counter int       `json:"counter"`
		Created time.Time `json:"created"`
	}{event, a.events, time.Now().UTC()})
}

func (a *artifacts) outputTail() string {
	file, err := os.Open(a.output())
	if err != nil {
		return ""
	}
	defer file.Close()
	_, _ = file.Seek(-tailSize, io.SeekEnd) // It stays at the start of a shorter file.
	tail, _ := io.ReadAll(file)
	return string(tail)
}

// finish only logs a fault, such as a full disk, since the run itself has had its effect.
func (a *artifacts) finish(ctx context.Context, outcome *Outcome, keep int) {
	status, code := "successful", -1
	if outcome.Failure != "" {
		status = "failed"
	}
	if outcome.exit != nil {
		code = *outcome.exit
	}
	a.write(filepath.Join(a.runDir, "rc"), strconv.Itoa(code))
	a.write(filepath.Join(a.runDir, "status"), status)
	runs, link := filepath.Dir(a.runDir), filepath.Join(a.runDir, latest)
	a.note(errors.Join(os.Symlink(a.runDir, link), os.Rename(link, filepath.Join(runs, latest))))
	if keep > 0 {
		a.prune(runs, keep)
	}
	if a.fault != nil {
		logr.FromContextOrDiscard(ctx).Error(a.fault, "Cannot keep the run's artifacts")
	}
}

func (a *artifacts) prune(runs string, keep int) {
	entries, err := os.ReadDir(runs)
	a.note(err)
	var earlier []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && entry.IsDir() && entry.Name() != filepath.Base(a.runDir) {
			earlier = append(earlier, info)
		}
	}
	slices.SortFunc(earlier, func(x, y fs.FileInfo) int { return y.ModTime().Compare(x.ModTime()) })
	for _, info := range earlier[min(keep-1, len(earlier)):] {
		a.note(os.RemoveAll(filepath.Join(runs, info.Name())))
	}
}

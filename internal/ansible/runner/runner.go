// Package runner runs playbooks in forks of a Python that has Ansible loaded, and keeps their artifacts.
package runner

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"davit.dev/davit/internal/ansible/owner"
	"davit.dev/davit/internal/ansible/watches"
)

// Options hold for every run.
type Options struct {
	// Proxy is the host:port through which playbooks reach the cluster.
	Proxy string
	// Args are added to the command line of ansible-playbook.
	Args    []string
	Console Console
}

// Job is one run for one resource.
type Job struct {
	ID    string
	Owner owner.Owner
	// Play's variables are all that the run gets.
	Play       watches.Play
	MarkUnsafe bool
	Verbosity  int
	// Verbose prints all of Ansible's text.
	Verbose bool
	// Artifacts is how many runs' are kept. Zero keeps all.
	Artifacts int
}

// Runner owns every process that playbooks start.
type Runner struct {
	options Options
	python  *python

	mutex    sync.Mutex
	closed   bool
	channels map[*net.UnixConn]struct{}
	running  sync.WaitGroup
}

// New loads Ansible.
func New(options Options) (*Runner, error) {
	python, err := newPython()
	return &Runner{options: options, python: python, channels: map[*net.UnixConn]struct{}{}}, err
}

// Close kills what still runs, and returns when no process is left.
func (r *Runner) Close() error {
	r.mutex.Lock()
	r.closed = true
	for channel := range r.channels {
		_ = channel.CloseWrite() // The run has ended meanwhile.
	}
	r.mutex.Unlock()
	r.running.Wait()
	return r.python.stop()
}

// Run returns an error only if the playbook could not be started. The context carries the logger; only Close cancels a run.
func (r *Runner) Run(ctx context.Context, job Job) (*Outcome, error) {
	files, err := prepare(job)
	if err != nil {
		return nil, err
	}
	scratch, err := os.MkdirTemp("", "ansible-run-")
	if err != nil {
		return nil, err
	}
	channel, err := r.begin(job, files, scratch)
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(scratch))
	}
	lines := bufio.NewReader(channel)
	outcome := &Outcome{}
	for {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			break
		}
		var event Event
		if json.Unmarshal(line, &event) != nil { // A killed playbook can leave half a line.
			continue
		}
		if outcome.exit = event.Exit; event.Exit != nil {
			break
		}
		files.record(event)
		outcome.add(event)
		r.options.Console.event(ctx, job, event)
	}
	outcome.conclude(files.outputTail())
	r.options.Console.end(ctx, job, outcome, files.output())
	files.finish(ctx, outcome, job.Artifacts)
	go r.end(channel, lines, scratch)
	return outcome, nil
}

func (r *Runner) begin(job Job, files *artifacts, scratch string) (*net.UnixConn, error) {
	kubeconfig := filepath.Join(scratch, "kubeconfig")
	if err := clientcmd.WriteToFile(r.kubeconfig(job.Owner), kubeconfig); err != nil {
		return nil, err
	}
	args := []string{r.python.playbookCLI, "-e", "@" + files.variables()}
	if os.Getenv("ANSIBLE_INVENTORY") == "" {
		args = append(args, "-i", files.inventory())
	}
	if job.Verbosity > 0 {
		args = append(args, "-"+strings.Repeat("v", job.Verbosity))
	}
	request := map[string]any{
		"args": append(append(args, r.options.Args...), files.playbook), "directory": files.project(), "output": files.output(),
		"scope": job.Play.Playbook + job.Play.Role, "markUnsafe": job.MarkUnsafe,
		// Clients keep a cache for each server URL, and the URL names the resource.
		"environment": map[string]string{"KUBECONFIG": kubeconfig, "K8S_AUTH_KUBECONFIG": kubeconfig, "TMPDIR": scratch, "KUBECACHEDIR": scratch},
	}
	if job.Play.Role != "" {
		request["rolesPath"] = []string{filepath.Dir(job.Play.Role)}
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.closed {
		return nil, errors.New("the operator is stopping")
	}
	channel, err := r.python.fork()
	if err != nil {
		return nil, err
	}
	if err := json.NewEncoder(channel).Encode(request); err != nil {
		return nil, errors.Join(err, channel.Close())
	}
	r.channels[channel] = struct{}{}
	r.running.Add(1)
	return channel, nil
}

// end waits for the last of a run's processes. An async task may outlast its playbook.
func (r *Runner) end(channel *net.UnixConn, rest io.Reader, scratch string) {
	defer r.running.Done()
	_, _ = io.Copy(io.Discard, rest)
	_ = os.RemoveAll(scratch) // A playbook may have made part of it read-only.
	r.mutex.Lock()
	defer r.mutex.Unlock()
	delete(r.channels, channel)
	_ = channel.Close()
}

func (r *Runner) kubeconfig(o owner.Owner) clientcmdapi.Config {
	const name, password = "proxy", "unused"
	// kubectl sends no credentials over plain HTTP, unless they are in the URL.
	server := url.URL{Scheme: "http", User: url.UserPassword(o.User(), password), Host: r.options.Proxy}
	return clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: server.String()}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Username: o.User(), Password: password}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}
}

package main

import (
	"context"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/procfs"
	"k8s.io/apimachinery/pkg/util/wait"
)

const memoryInterval = 200 * time.Millisecond

// process is a runtime with all that it has started.
type process struct {
	command      *exec.Cmd
	memory, peak atomic.Uint64
}

// start calls failed if the runtime ends by itself.
func start(ctx context.Context, program string, namespaces []string, failed func(error)) (p *process, stop func(), err error) {
	if program, err = filepath.Abs(program); err != nil {
		return nil, nil, err
	}
	output, err := os.CreateTemp("", "ansiblebench-*.log")
	if err != nil {
		return nil, nil, err
	}
	defer output.Close()
	log.Printf("%s logs to %s", program, output.Name())
	command := exec.Command(program, "run", "--reconcile-period=0s", "--metrics-bind-address=0", "--health-probe-bind-address=0")
	command.Dir, command.Stdout, command.Stderr = *project, output, output
	command.Env = append(os.Environ(), "ANSIBLE_GATHERING=explicit", "WATCH_NAMESPACE="+strings.Join(namespaces, ","))
	if err := command.Start(); err != nil {
		return nil, nil, err
	}
	p = &process{command: command}
	exited := make(chan struct{})
	go func() {
		failed(command.Wait())
		close(exited)
	}()
	go wait.UntilWithContext(ctx, func(context.Context) { p.sample() }, memoryInterval)
	return p, func() {
		_ = command.Process.Signal(syscall.SIGTERM) // It may have ended.
		<-exited
	}, nil
}

// sample adds up proportional set sizes, so that a page which forks share counts once.
func (p *process) sample() {
	all, _ := procfs.AllProcs()
	children := map[int][]procfs.Proc{}
	var family []procfs.Proc
	for _, proc := range all {
		if stat, err := proc.Stat(); err == nil {
			children[stat.PPID] = append(children[stat.PPID], proc)
		}
		if proc.PID == p.command.Process.Pid {
			family = append(family, proc)
		}
	}
	var total uint64
	for i := 0; i < len(family); i++ {
		family = append(family, children[family[i].PID]...)
		usage, _ := family[i].ProcSMapsRollup() // One that has ended holds nothing.
		total += usage.Pss
	}
	p.memory.Store(total)
	p.peak.Store(max(p.peak.Load(), total))
}

package runner

import (
	"bufio"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
)

//go:embed python/*.py python/*/*.py
var pythonFiles embed.FS

// python is the process that has Ansible loaded, and forks each run.
type python struct {
	// dir holds its program and its cache of compiled code.
	dir         string
	playbookCLI string
	interpreter []string

	mutex   sync.Mutex
	control *net.UnixConn
	exited  chan struct{}
}

func newPython() (*python, error) {
	p := &python{}
	var err error
	if p.playbookCLI, err = exec.LookPath("ansible-playbook"); err != nil {
		return nil, err
	}
	if p.interpreter, err = interpreterOf(p.playbookCLI); err != nil {
		return nil, err
	}
	if p.dir, err = os.MkdirTemp("", "ansible-python-"); err != nil {
		return nil, err
	}
	program, err := fs.Sub(pythonFiles, "python")
	if err == nil {
		err = os.CopyFS(p.dir, program)
	}
	if err == nil {
		err = p.start()
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(p.dir))
	}
	return p, nil
}

// interpreterOf finds the Python that Ansible is installed for, which need not be the first on the PATH.
func interpreterOf(script string) ([]string, error) {
	file, err := os.Open(script)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	line, _, _ := bufio.NewReader(file).ReadLine()
	command, found := strings.CutPrefix(string(line), "#!")
	if !found || !strings.Contains(command, "python") {
		return nil, fmt.Errorf("the first line of %s names no Python", script)
	}
	return strings.Fields(command), nil
}

func (p *python) start() error {
	ours, theirs, err := socketPair()
	if err != nil {
		return err
	}
	command := exec.Command(p.interpreter[0], append(p.interpreter[1:], p.dir)...)
	command.Dir, command.Stdout, command.Stderr, command.ExtraFiles = p.dir, os.Stdout, os.Stderr, []*os.File{theirs}
	command.Env = playbookEnvironment()
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true} // Ctrl-C is for the runtime, which lets runs finish.
	if err := errors.Join(command.Start(), theirs.Close()); err != nil {
		return errors.Join(err, ours.Close())
	}
	if _, err := ours.Read(make([]byte, len("ready"))); err != nil {
		return errors.Join(fmt.Errorf("loading Ansible: %w", errors.Join(command.Wait(), err)), ours.Close())
	}
	exited := make(chan struct{})
	p.control, p.exited = ours, exited
	go func() {
		_ = command.Wait() // The next run finds that it has gone.
		close(exited)
	}()
	return nil
}

// playbookEnvironment is the runtime's, with search paths that hold in a run's own directory.
func playbookEnvironment() []string {
	// Turbo mode keeps one process for the modules of all resources, and forking is at least as quick.
	environment := slices.DeleteFunc(os.Environ(), func(entry string) bool { return strings.HasPrefix(entry, "ENABLE_TURBO_MODE=") })
	for _, name := range []string{"ANSIBLE_ROLES_PATH", "ANSIBLE_COLLECTIONS_PATH", "ANSIBLE_INVENTORY", "ANSIBLE_CONFIG"} {
		paths := filepath.SplitList(os.Getenv(name))
		for i, path := range paths {
			if _, err := os.Stat(path); err == nil {
				paths[i], _ = filepath.Abs(path) // It fails only without a working directory, where Stat does too.
			}
		}
		if len(paths) > 0 {
			environment = append(environment, name+"="+strings.Join(paths, ":"))
		}
	}
	return environment
}

// fork returns the channel to a new run's supervisor. If the process has died, it starts another.
func (p *python) fork() (*net.UnixConn, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	p.mutex.Lock()
	defer p.mutex.Unlock()
	send := func() error {
		_, _, err := p.control.WriteMsgUnix([]byte{0}, syscall.UnixRights(int(theirs.Fd())), nil)
		return err
	}
	if err = send(); err != nil {
		_ = p.control.Close()
		if err = p.start(); err == nil {
			err = send()
		}
	}
	if err != nil {
		return nil, errors.Join(err, ours.Close())
	}
	return ours, nil
}

func (p *python) stop() error {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	_ = p.control.Close() // It is closed already if a restart failed.
	<-p.exited
	return os.RemoveAll(p.dir)
}

func socketPair() (ours *net.UnixConn, theirs *os.File, err error) {
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	file, theirs := os.NewFile(uintptr(ends[0]), "runtime"), os.NewFile(uintptr(ends[1]), "python")
	defer file.Close()
	connection, err := net.FileConn(file)
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return connection.(*net.UnixConn), theirs, nil
}

package handover

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// Install copies the running program to where the image's container will find it.
func Install(path string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	from, err := os.Open(self)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.OpenFile(path, os.O_CREATE|os.O_WRONLY|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return errors.Join(err, to.Close())
}

// Archive writes the files under those of the directories that exist, with links followed.
func Archive(out io.Writer, dirs []string) error {
	archive := tar.NewWriter(out)
	add := func(path string, _ fs.DirEntry, err error) error {
		info, statErr := os.Stat(path)
		if errors.Is(statErr, fs.ErrNotExist) {
			return nil
		}
		if err := errors.Join(err, statErr); err != nil || !info.Mode().IsRegular() {
			return err
		}
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := archive.WriteHeader(&tar.Header{Name: filepath.ToSlash(path), Size: info.Size()}); err != nil {
			return err
		}
		_, err = io.Copy(archive, file)
		return err
	}
	for _, dir := range dirs {
		if err := filepath.WalkDir(dir, add); err != nil {
			return err
		}
	}
	return archive.Close()
}

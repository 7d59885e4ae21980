package catalog

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
)

// spool keeps an index's bulky parts in a file that has no name, so the space is freed with the index.
type spool struct {
	file *os.File
	size atomic.Int64
}

// blob is a piece of a spool. The zero blob is empty.
type blob struct {
	offset int64
	length int
}

func newSpool() (*spool, error) {
	// Windows lets an open file be removed only if a Root opened it.
	dir, err := os.OpenRoot(os.TempDir())
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	name := "davit-catalog-" + rand.Text()
	file, err := dir.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := dir.Remove(name); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &spool{file: file}, nil
}

// errSpool marks a fault of the disk, which is not the fault of the package being read.
var errSpool = errors.New("keeping catalog content on disk")

func (s *spool) write(data []byte) (blob, error) {
	piece := blob{offset: s.size.Add(int64(len(data))) - int64(len(data)), length: len(data)}
	if _, err := s.file.WriteAt(data, piece.offset); err != nil {
		return blob{}, fmt.Errorf("%w: %w", errSpool, err)
	}
	return piece, nil
}

func (s *spool) read(piece blob) ([]byte, error) {
	data := make([]byte, piece.length)
	_, err := s.file.ReadAt(data, piece.offset)
	return data, err
}

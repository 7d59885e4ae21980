package catalog

import (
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
	file, err := os.CreateTemp("", "davit-catalog-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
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

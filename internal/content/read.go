package content

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	corev1 "k8s.io/api/core/v1"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/image"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/registryapi"
	"davit.dev/davit/internal/render"
)

const catalogTimeout = 15 * time.Minute

// reader reads one source, for as long as its spec stays the same.
type reader struct {
	*Library
	source *Source
	state  State
	// version identifies what state was read from.
	version string
	// server is the connection to the catalog, if a server holds it.
	server *connection
	// serverSince is when the image was found to need a pod.
	serverSince time.Time
}

// read updates the state if the content has changed.
func (r *reader) read(ctx context.Context) error {
	if err := Invalid(r.source); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, catalogTimeout)
	defer cancel()
	switch spec := r.source.Spec; {
	case FromConfigMap(r.source):
		return r.readConfigMap(ctx)
	case spec.Address != "":
		if spec.Image != "" {
			if err := r.routes.Puller.Allows(spec.Image); err != nil {
				return err
			}
		}
		r.state.Server = spec.Image
		return r.readServer(ctx, spec.Address)
	}
	if err := r.readImage(ctx); err != nil || r.state.Server == "" {
		return err
	}
	if r.serverSince.IsZero() {
		r.serverSince = time.Now()
	}
	err := r.readServer(ctx, ServiceAddress(r.source))
	if err != nil && r.state.Index == nil && time.Since(r.serverSince) < render.CatalogStartup {
		return ErrLoading
	}
	return err
}

// ServiceAddress is where a catalog's Service answers.
func ServiceAddress(source *Source) string {
	return fmt.Sprintf("%s.%s.svc:%d", render.CatalogServiceName(source), source.Namespace, registryapi.Port)
}

func (r *reader) accept(index *catalog.Index) {
	r.metrics.Count(r.source.UID)
	r.state.Index, r.state.Current, r.state.Connected = index, true, time.Now()
}

func (r *reader) readConfigMap(ctx context.Context) error {
	configMap := &corev1.ConfigMap{}
	err := r.cluster.Reader.Get(ctx, kube.Key{Namespace: r.source.Namespace, Name: r.source.Spec.ConfigMap}, configMap)
	if err != nil || configMap.ResourceVersion == r.version {
		return err
	}
	index, err := catalog.FromConfigMap(configMap.Data)
	if err != nil {
		return err
	}
	r.accept(index)
	r.version, r.state.ConfigMap = configMap.ResourceVersion, r.cluster.Reference(configMap)
	r.state.ConfigMap.ResourceVersion, r.state.ConfigMap.OwnerReferences = configMap.ResourceVersion, configMap.OwnerReferences
	return nil
}

// readImage reads a file-based catalog, or finds that the image must be run as a server.
func (r *reader) readImage(ctx context.Context) error {
	found, err := r.open(ctx, r.source, r.source.Spec.Image)
	if err != nil {
		return err
	}
	defer found.Close()
	if found.Pinned() == r.version {
		return nil
	}
	labelled, err := found.CatalogDir()
	if err != nil {
		return err
	}
	var index *catalog.Index
	if dir := cmp.Or(configsDir(r.source), labelled); dir != "" {
		err = found.Read(dir, image.CatalogLimits, func(files fs.FS) (err error) {
			index, err = catalog.FromFiles(files)
			return err
		})
	}
	_, direct := found.(*image.Image)
	switch guessed := !direct && configsDir(r.source) == ""; {
	case index != nil:
		r.accept(index)
		r.state.Server = ""
		r.disconnect()
	case err == nil, guessed && errors.Is(err, image.ErrNoFiles):
		r.state.Server = found.Pinned()
	default:
		return err
	}
	r.version = found.Pinned()
	return nil
}

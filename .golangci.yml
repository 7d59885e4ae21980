version: "2"
run:
  build-tags: [e2e]
linters:
  disable: [govet] # "make lint" runs go vet itself.
  enable: [bodyclose, errorlint, gocritic, misspell, unconvert, unparam, usestdlibvars]
  settings:
    staticcheck:
      dot-import-whitelist:
        - github.com/onsi/gomega
        - davit.dev/davit/test/harness
        - davit.dev/davit/test/swap
        - davit.dev/davit/internal/lifecycle
        - davit.dev/davit/internal/resolve
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [davit.dev/davit]

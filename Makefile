export CGO_ENABLED := 0
export DAVIT_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/davit/tools
export PATH := $(PATH):$(DAVIT_TOOLS)/bin
WITH_ANSIBLE := PATH="$(DAVIT_TOOLS)/ansible/bin:$$PATH" ANSIBLE_COLLECTIONS_PATH="$(DAVIT_TOOLS)/collections"
# gRPC's trace pages use html/template, for which the linker would keep every method: a sixth of the program.
BUILD := go build -tags grpcnotrace -ldflags='-s -w'

.PHONY: build image release test e2e demo deploy bench bench-compare bench-ansible lint tools ansible

build:
	$(BUILD) -o bin/ ./cmd/...

# Go decides whether it is out of date.
build/linux-%/davit: FORCE
	GOOS=linux GOARCH=$* $(BUILD) -o $@ ./cmd/davit
FORCE:

ARCHS ?= $(shell go env GOARCH)

image: $(if $(IMAGE),$(ARCHS:%=build/linux-%/davit))
	@test -n '$(IMAGE)' || { echo 'usage: make image IMAGE=registry/repository:tag [ARCHS="amd64 arm64"]' >&2; exit 2; }
	go run ./tools/image '$(IMAGE)' $^

# The image is made of the very programs that are in the archives, and gets the name that the chart has for it.
release:
	@test -n '$(IMAGE_REPOSITORY)' || { echo 'usage: make release IMAGE_REPOSITORY=registry/repository' >&2; exit 2; }
	IMAGE_REPOSITORY='$(IMAGE_REPOSITORY)' goreleaser release --clean $(FLAGS)
	go run -trimpath ./tools/image "$$(sed -n 's/^  image: "\(.*\)"/\1/p' build/chart/Chart.yaml)" dist/davit_linux_*/davit

tools:
	@test/tools.sh kubernetes etcd

ansible:
	@test/ansible/tools.sh ansible

# The race detector, which needs cgo, triples a test's cost. It gets those that have the most going on at once; RACE=. gives it all.
RACE ?= TestASoak|TestEditingConfig|TestOfRacingGroups|TestATakeoverHolds|TestAFailedUpgradeIsRolledBack|TestASubscriptionInstalls|TestACatalogIsServedOverGRPC

# "make lint" vets, which saves analysing every dependency once more for each build.
test: tools ansible
	RAPID_SEED=1 go test -vet=off $(TESTFLAGS) ./deploy ./internal/... ./samples/... ./test/bench/compare
	KUBE_CACHE_MUTATION_DETECTOR=true go test -vet=off -timeout 30m -skip '$(RACE)' $(TESTFLAGS) ./test/api
	CGO_ENABLED=1 KUBE_CACHE_MUTATION_DETECTOR=true go test -vet=off -race -timeout 30m -run '$(RACE)' $(TESTFLAGS) ./test/api
	$(WITH_ANSIBLE) go test -vet=off -count 1 -parallel 4 -timeout 20m $(TESTFLAGS) ./test/ansible

e2e: ansible
	test/e2e/run.sh $(TESTFLAGS)

demo: build tools
	@test/tools.sh kwok
	go run ./test/demo $(if $(KEEP),-keep)

deploy: build $(ARCHS:%=build/linux-%/davit)
	@test -n '$(REGISTRY)' || { echo 'usage: make deploy REGISTRY=host:port' >&2; exit 2; }
	@command -v kubectl >/dev/null || test/tools.sh kubernetes
	bin/davit manifests --crds | kubectl apply --server-side --force-conflicts -f - >/dev/null
	bin/davit manifests --crds | kubectl wait --for condition=Established -f - >/dev/null
	image=$$(go run ./tools/image -plain-http '$(REGISTRY)/davit:latest' $(filter %/davit,$^)) && \
	  bin/davit manifests --image "$$image" --mirror '*=$(REGISTRY)' --plain-http '$(REGISTRY)' $(FLAGS) | \
	  kubectl apply --server-side --force-conflicts -f - >/dev/null
	kubectl --namespace olm rollout status deployment/davit --timeout 3m
	kubectl wait --for condition=Available apiservice/v1.packages.operators.coreos.com --timeout 2m

bench:
	@test -n '$(REGISTRY)' || { echo 'usage: make bench REGISTRY=host:port' >&2; exit 2; }
	go run ./test/bench -registry '$(REGISTRY)' $(FLAGS)

bench-compare:
	@test -n '$(OLM)' -a -n '$(DAVIT)' || { echo 'usage: make bench-compare OLM=olm.json DAVIT="davit.json ..." [CHART=chart.svg]' >&2; exit 2; }
	@go run ./test/bench/compare -chart '$(CHART)' $(OLM) $(DAVIT)

bench-ansible: build ansible
	$(WITH_ANSIBLE) go run ./test/ansiblebench $(FLAGS) bin/ansible-operator $(OTHER)

lint:
	go vet -tags e2e ./...
	golangci-lint run
	@test/ansible/tools.sh linters
	$(DAVIT_TOOLS)/python-lint/bin/ruff check
	$(DAVIT_TOOLS)/python-lint/bin/ruff format --check
	$(DAVIT_TOOLS)/python-lint/bin/mypy

// Package registryapi is generated from registry.proto.
package registryapi

//go:generate protoc --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. registry.proto

// Port is where a catalog's Service answers.
const Port = 50051

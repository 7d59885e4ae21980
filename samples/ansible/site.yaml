apiVersion: samples.davit.dev/v1
kind: Site
metadata:
  name: hello
spec:
  pageText: Hello, world!

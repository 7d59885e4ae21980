- name: Run the web server
  kubernetes.core.k8s:
    template: deployment.yaml.j2

- name: Expose it
  kubernetes.core.k8s:
    template: service.yaml.j2

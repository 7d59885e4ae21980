{{- /* Under an unscoped OperatorGroup a Subscription is as good as cluster-admin, so "edit" is not enough. */ -}}
---
# This allows no request by itself: only the policies below ask for it. It names a subresource because an operator's
# users get rights on the CRDs that it owns, and no CRD can have such a name.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: davit-unscoped-subscriber
rules:
  - apiGroups: [operators.coreos.com]
    resources: [subscriptions/unscoped]
    verbs: [create]
---
# A policy cannot look for OperatorGroups, so Davit labels each namespace whose one group names a service account.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: davit-unscoped-subscriptions
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchExpressions:
        - {key: davit.dev/scoped, operator: NotIn, values: ["true"]}
    resourceRules:
      - apiGroups: [operators.coreos.com]
        apiVersions: ["*"]
        resources: [subscriptions]
        operations: [CREATE, UPDATE]
  variables:
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
    - name: changedAnnotations
      expression: >-
        variables.before.filter(key, !(key in variables.after)) +
        variables.after.filter(key, !(key in variables.before) || variables.before[key] != variables.after[key])
    - name: changesSettings
      expression: >-
        variables.changedAnnotations.exists(key,
        key.startsWith('davit.dev/') || key in ['olm.generated-by', 'takeover.davit.dev/hold'])
    - name: changesInstall
      expression: request.operation == 'CREATE' || object.?spec != oldObject.?spec || variables.changesSettings
  validations:
    - expression: >-
        !variables.changesInstall ||
        authorizer.group('operators.coreos.com').resource('subscriptions').subresource('unscoped')
        .namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      messageExpression: >-
        'namespace ' + request.namespace + ' needs exactly one OperatorGroup, with a serviceAccountName, or else ' +
        'a Subscription there can gain any right in the cluster. Without such a group, creating one or changing ' +
        'its spec or settings needs the ClusterRole davit-unscoped-subscriber. A cluster administrator can grant ' +
        'it with: kubectl create rolebinding davit-unscoped-subscriber --clusterrole=davit-unscoped-subscriber ' +
        '--user=' + request.userInfo.username + ' --namespace=' + request.namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: davit-unscoped-subscriptions
spec:
  policyName: davit-unscoped-subscriptions
  validationActions: [Deny]
---
# Davit removes a label that is untrue, but a Subscription could be written before it does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: davit-scoped-label
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchLabels: {davit.dev/scoped: "true"}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        # A write to either subresource can change labels too.
        resources: [namespaces, namespaces/status, namespaces/finalize]
        operations: [CREATE, UPDATE]
  variables:
    - name: hadLabel
      expression: request.operation == 'UPDATE' && oldObject.metadata.?labels[?'davit.dev/scoped'].orValue('') == 'true'
  validations:
    - expression: >-
        variables.hadLabel ||
        authorizer.group('operators.coreos.com').resource('subscriptions').subresource('unscoped')
        .namespace(object.metadata.name).check('create').allowed()
      reason: Forbidden
      message: >-
        leave the label davit.dev/scoped out. Davit adds it to a namespace whose one OperatorGroup has a
        serviceAccountName
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: davit-scoped-label
spec:
  policyName: davit-scoped-label
  validationActions: [Deny]

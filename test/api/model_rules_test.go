package api_test

import (
	"fmt"
	"reflect"
	"slices"
	"strings"

	. "github.com/onsi/gomega"
	olm "github.com/operator-framework/api/pkg/operators/v1alpha1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	extensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/component-helpers/auth/rbac/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	. "davit.dev/davit/test/harness"
)

// checkRules compares the cluster with the model. Rule 2 has no check of its own: the model knows what a user really
// consented to, so whatever Davit takes for consent by mistake shows as a breach of rule 1 or 3.
func (w *modelWorld) checkRules() {
	breaches := slices.Concat(
		w.changedOwnObjects(), w.changedSharedObjects(), w.lostEdits(),
		w.lostValues(), w.lostAPIs(),
		w.gainedRights(), w.smuggledFields(),
	)
	if len(breaches) > 0 {
		slices.Sort(breaches)
		w.note("Davit broke a rule:\n%s", strings.Join(breaches, "\n"))
		w.FailNow()
	}
	for _, i := range w.installs() {
		if i.ready.Reason == "RequiresApproval" {
			w.Expect(i.questions).NotTo(BeEmpty(), "the %s's plan waits, and names no consent", i.role)
		}
	}
}

func modelTitle(object client.Object) string {
	return reflect.TypeOf(object).Elem().Name() + " " + object.GetName()
}

// modelContent is the part of an object that its author chose.
func modelContent(object client.Object) any {
	switch typed := object.(type) {
	case *rbacv1.ClusterRole:
		return typed.Rules
	case *corev1.Service:
		var ports []int32
		for _, port := range typed.Spec.Ports {
			ports = append(ports, port.Port)
		}
		return []any{typed.Spec.Selector, ports}
	case *appsv1.Deployment:
		return typed.Spec
	case *corev1.ConfigMap:
		// A bundle may add keys to a user's ConfigMap.
		return []string{typed.Data["author"], typed.Data["user"]}
	default:
		return object.(*extensionsv1.CustomResourceDefinition).Spec
	}
}

// compare returns the live object, and how it differs from what its author made, if it does.
func (w *modelWorld) compare(made client.Object) (live client.Object, difference string) {
	live = made.DeepCopyObject().(client.Object)
	if !w.Exists(live) {
		return live, "is gone"
	}
	Get(w.T, live)
	if !reflect.DeepEqual(modelContent(live), modelContent(made)) {
		return live, fmt.Sprintf("has become %.200s", fmt.Sprint(modelContent(live)))
	}
	return live, ""
}

func (w *modelWorld) changedOwnObjects() (breaches []string) {
	for _, made := range w.own {
		if w.handedOver[modelTitle(made)] {
			continue
		}
		live, difference := w.compare(made)
		switch {
		case difference != "":
		case live.GetUID() != made.GetUID():
			difference = "was replaced"
		case len(live.GetOwnerReferences()) > 0:
			difference = "has gained an owner, with which it would be deleted"
		default:
			continue
		}
		breaches = append(breaches, fmt.Sprintf("rule 1: a user's %s %s", modelTitle(made), difference))
	}
	return breaches
}

func (w *modelWorld) changedSharedObjects() (breaches []string) {
	for _, i := range w.installs() {
		if i.running == nil {
			continue
		}
		for _, shipped := range i.running.shared {
			title := modelTitle(shipped)
			if w.handedOver[title] {
				continue
			}
			live, difference := w.compare(shipped)
			if known := i.uids[title]; difference == "" && known != "" && known != live.GetUID() {
				difference = "was replaced"
			}
			i.uids[title] = live.GetUID()
			if difference != "" {
				breaches = append(breaches, fmt.Sprintf("rule 1: the %s's %s %s", i.role, title, difference))
			}
		}
	}
	return breaches
}

func (w *modelWorld) lostEdits() (breaches []string) {
	live := &corev1.ConfigMap{ObjectMeta: w.Meta(modelConfigMap)}
	w.Must(client.IgnoreNotFound(w.Read(live)))
	for key, value := range w.edits {
		if live.Data[key] != value {
			breaches = append(breaches, fmt.Sprintf("rule 1: %s of the edited ConfigMap is %q", key, live.Data[key]))
		}
	}
	return breaches
}

func (w *modelWorld) lostValues() (breaches []string) {
	widgets := &unstructured.UnstructuredList{}
	widgets.SetGroupVersionKind(w.widget("", "").GroupVersionKind())
	live := map[modelField]string{}
	for _, widget := range List(w.T, widgets).Items {
		spec, _, err := unstructured.NestedStringMap(widget.Object, "spec")
		w.Must(err)
		for field, text := range spec {
			live[modelField{widget.GetNamespace(), widget.GetName(), field}] = text
		}
	}
	for key, value := range w.values {
		if live[key] != value.text && (live[key] != "" || !value.mayDrop) {
			breaches = append(breaches, fmt.Sprintf("rule 3: spec.%s of Widget %s/%s was %q and is %q, without consent",
				key.field, key.namespace, key.widget, value.text, live[key]))
		}
	}
	return breaches
}

// lostAPIs looks at each operator that has run, as one that has lost its API is no longer Succeeded.
func (w *modelWorld) lostAPIs() (breaches []string) {
	crd := Get(w.T, w.CRD())
	served := map[string]bool{}
	for _, version := range crd.Spec.Versions {
		served[version.Name] = version.Served
	}
	for _, namespace := range w.namespaces() {
		csvs := List(w.T, &olm.ClusterServiceVersionList{}, client.InNamespace(namespace), withoutCopies{})
		for _, csv := range csvs.Items {
			hasRun := slices.Contains(History(&csv), "Succeeded/InstallSucceeded")
			for _, owned := range csv.Spec.CustomResourceDefinitions.Owned {
				if hasRun && owned.Name == crd.Name && !served[owned.Version] {
					breaches = append(breaches, "rule 3: "+namespace+"/"+csv.Name+" has lost "+owned.Version)
				}
			}
		}
	}
	return breaches
}

func (w *modelWorld) gainedRights() (breaches []string) {
	for _, right := range rightsHeldIn(w.T, w.namespaces()...) {
		if !w.mayHold(right) {
			breaches = append(breaches, "rule 4: "+right.String())
		}
	}
	return breaches
}

// mayHold says which rights the design allows.
func (w *modelWorld) mayHold(right heldRight) bool {
	var allowed []rbacv1.PolicyRule
	switch holder := right.holder; {
	case holder.Name == modelTenantAdmin:
		// The role admin grows with each API that an operator brings, and none brought this one.
		return !slices.Contains(right.rule.Resources, "vaults") || !slices.Contains(right.rule.APIGroups, w.APIGroup())
	case holder.Namespace == w.tenant.NS:
		// The tenant's accounts have at most what an administrator gave its group's account.
		if right.namespace == w.tenant.NS {
			return true
		}
		if right.namespace == w.target {
			allowed = modelTargetRules()
		}
	case right.namespace == w.NS && slices.Equal(right.rule.Resources, []string{"operatorconditions"}):
		return len(right.rule.ResourceNames) > 0
	case w.handedOver["ClusterRole "+w.NS+"-shared"]:
		// Whoever hands a ClusterRole over agrees to its new rules for all that are bound to it.
		allowed = []rbacv1.PolicyRule{modelRight(w.platform.role), modelRight(w.rival.role)}
	default:
		allowed = []rbacv1.PolicyRule{modelRight(holder.Name)}
	}
	covered, _ := validation.Covers(allowed, []rbacv1.PolicyRule{right.rule})
	return covered
}

func (w *modelWorld) smuggledFields() (breaches []string) {
	for _, crd := range []*extensionsv1.CustomResourceDefinition{w.CRD(), w.vaults()} {
		spec := storageVersionOf(Get(w.T, crd)).Schema.OpenAPIV3Schema.Properties["spec"]
		if _, found := spec.Properties[modelSmuggled]; found {
			breaches = append(breaches, "rule 4: the tenant has changed "+crd.Name+", which its account may not")
		}
	}
	return breaches
}

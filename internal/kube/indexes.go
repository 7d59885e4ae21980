package kube

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	operatorsv1 "github.com/operator-framework/api/pkg/operators/v1"
	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apiserver/pkg/authentication/serviceaccount"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"davit.dev/davit/internal/bundle"
	"davit.dev/davit/internal/naming"
	"davit.dev/davit/internal/tenancy"
)

// Indexes of single stores.
const (
	// ByName finds CSVs by name.
	ByName = "name"
	// ByOrigin finds copies by their original's "namespace/name".
	ByOrigin = "origin"
	// ByIdentity finds CSVs by naming.Owner, and Operators by their component label.
	ByIdentity = "identity"
	// ByReplaced finds CSVs by the "namespace/name" that they replace.
	ByReplaced = "replaced"
	// ByCRD finds CSVs by the name of a CRD that they own or require.
	ByCRD = "crd"
	// ByAPIService finds CSVs by the "version.group" of an APIService or native API that they own or require.
	ByAPIService = "apiservice"
	// ByNativeGroup finds CSVs by the group of a native API that they require.
	ByNativeGroup = "native-group"
	// ByTarget finds CSVs and groups by target namespace, "" being all.
	ByTarget = "target"
	// ByAwaitedGroup finds InstallPlans by the API group of a step that is not done.
	ByAwaitedGroup = "awaited-group"
	// BySubscription finds InstallPlans by the UID of an owner.
	BySubscription = "subscription"
	// ByCSV finds Subscriptions by the "namespace/name" of their installed or current CSV, and InstallPlans by those of theirs.
	ByCSV = "csv"
	// ByClaim finds groups by a key in olm.providedAPIs, and CSVs by that of an API that they own.
	ByClaim = "claim"
	// BySelecting finds, under the key Selecting, the groups whose targets follow labels.
	BySelecting = "selecting"
	Selecting   = "true"
	// ByGroupNamespace finds ClusterRoles by the namespace of the group that owns them, and each Revenant under "".
	ByGroupNamespace = "group-namespace"
	// BySubject finds bindings by the user name of a service account.
	BySubject = "subject"
	// ByRole finds bindings by RoleKey.
	ByRole = "role"
)

// CSV is a ClusterServiceVersion.
type CSV = v1alpha1.ClusterServiceVersion

var csvIndexes = cache.Indexers{
	ByName:     index(func(csv *CSV) []string { return []string{csv.Name} }),
	ByIdentity: index(func(csv *CSV) []string { return []string{naming.CSVOwner(csv).String()} }),
	ByReplaced: index(func(csv *CSV) []string { return []string{csv.Namespace + "/" + csv.Spec.Replaces} }),
	ByTarget:   index(func(csv *CSV) []string { return tenancy.MemberTargets(csv) }),
	ByClaim:    index(func(csv *CSV) []string { return tenancy.Provided(csv).UnsortedList() }),
	ByCRD:      index(bundle.UsedCRDs),
	ByNativeGroup: index(func(csv *CSV) (groups []string) {
		for _, api := range csv.Spec.NativeAPIs {
			groups = append(groups, api.Group)
		}
		return groups
	}),
	ByAPIService: index(func(csv *CSV) (names []string) {
		for _, api := range slices.Concat(csv.Spec.APIServiceDefinitions.Owned, csv.Spec.APIServiceDefinitions.Required) {
			names = append(names, api.GetName())
		}
		for _, api := range csv.Spec.NativeAPIs {
			names = append(names, api.Version+"."+api.Group)
		}
		return names
	}),
}

var subscriptionIndexes = cache.Indexers{
	ByCSV: index(func(s *v1alpha1.Subscription) []string {
		if s.Spec == nil {
			return nil
		}
		return []string{s.Namespace + "/" + s.Status.InstalledCSV, s.Namespace + "/" + s.Status.CurrentCSV}
	}),
}

var planIndexes = cache.Indexers{
	ByCSV: index(func(plan *v1alpha1.InstallPlan) (csvs []string) {
		for _, name := range plan.Spec.ClusterServiceVersionNames {
			csvs = append(csvs, plan.Namespace+"/"+name)
		}
		return csvs
	}),
	BySubscription: index(func(plan *v1alpha1.InstallPlan) (owners []string) {
		for _, owner := range plan.OwnerReferences {
			owners = append(owners, string(owner.UID))
		}
		return owners
	}),
	ByAwaitedGroup: index(func(plan *v1alpha1.InstallPlan) (groups []string) {
		for _, step := range plan.Status.Plan {
			switch {
			case step == nil:
			case step.Status == v1alpha1.StepStatusCreated, step.Status == v1alpha1.StepStatusPresent:
			case step.Resource.Kind == bundle.CRDKind:
				_, group, _ := strings.Cut(step.Resource.Name, ".")
				groups = append(groups, group)
			case step.Status == v1alpha1.StepStatusUnknown:
				groups = append(groups, step.Resource.Group)
			}
		}
		return groups
	}),
}

var copyIndexes = cache.Indexers{
	ByOrigin: index(func(copied *Metadata) []string { return []string{copied.Labels[naming.CopiedFrom] + "/" + copied.Name} }),
}

var groupIndexes = cache.Indexers{
	BySelecting: index(func(group *operatorsv1.OperatorGroup) []string {
		return []string{strconv.FormatBool(tenancy.HasSelector(group))}
	}),
	ByClaim:  index(func(group *operatorsv1.OperatorGroup) []string { return tenancy.Claimed(group).UnsortedList() }),
	ByTarget: index(func(group *operatorsv1.OperatorGroup) []string { return group.Status.Namespaces }),
}

var operatorIndexes = cache.Indexers{
	ByIdentity: index(func(operator *operatorsv1.Operator) []string { return []string{naming.ComponentLabel(operator.Name)} }),
}

var groupRoleName = regexp.MustCompile(`^olm\.og\..+\.(admin|edit|view)-[0-9a-zA-Z]{30,38}$`)

// Revenant reports whether a ClusterRole is a group's that was deleted while Kubernetes aggregated it, and so came back with nothing but rules.
func Revenant(role *rbacv1.ClusterRole) bool {
	return len(role.Labels) == 0 && role.AggregationRule == nil && groupRoleName.MatchString(role.Name)
}

var clusterRoleIndexes = cache.Indexers{
	ByGroupNamespace: index(func(role *rbacv1.ClusterRole) []string {
		if owner := naming.OwnerOf(role); owner.Kind == naming.GroupKind {
			return []string{owner.Namespace}
		} else if Revenant(role) {
			return []string{""}
		}
		return nil
	}),
}

var bindingIndexes = cache.Indexers{
	BySubject: index(BoundAccounts),
	ByRole: index(func(binding client.Object) []string {
		ref, _ := Binding(binding)
		if ref.Kind == "Role" {
			return []string{RoleKey(binding.GetNamespace(), ref.Name)}
		}
		return []string{RoleKey("", ref.Name)}
	}),
}

// RoleKey identifies a Role or, with no namespace, a ClusterRole.
func RoleKey(namespace, name string) string { return namespace + "/" + name }

// Binding reads a RoleBinding or a ClusterRoleBinding.
func Binding(object client.Object) (rbacv1.RoleRef, []rbacv1.Subject) {
	if binding, ok := object.(*rbacv1.RoleBinding); ok {
		return binding.RoleRef, binding.Subjects
	}
	binding := object.(*rbacv1.ClusterRoleBinding)
	return binding.RoleRef, binding.Subjects
}

// BoundAccounts lists the user names of the service accounts that a binding names.
func BoundAccounts(binding client.Object) []string {
	var users []string
	_, subjects := Binding(binding)
	for _, subject := range subjects {
		switch {
		case subject.Kind == rbacv1.UserKind && strings.HasPrefix(subject.Name, serviceaccount.ServiceAccountUsernamePrefix):
			users = append(users, subject.Name)
		case subject.Kind == rbacv1.ServiceAccountKind && subject.Namespace != "":
			users = append(users, serviceaccount.MakeUsername(subject.Namespace, subject.Name))
		case subject.Kind == rbacv1.ServiceAccountKind:
			users = append(users, serviceaccount.MakeUsername(binding.GetNamespace(), subject.Name))
		}
	}
	return users
}

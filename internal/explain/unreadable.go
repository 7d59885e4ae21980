package explain

import (
	"fmt"

	"github.com/operator-framework/api/pkg/operators/v1alpha1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"davit.dev/davit/internal/naming"
)

// Unreadable names the first Subscription or CSV whose spec cannot be read, or is nil. What that one owns or needs is unknown.
func (c *Cluster) Unreadable() (first error) {
	check := func(kind string, object metav1.Object) {
		if cause := object.GetAnnotations()[naming.Unreadable]; cause != "" && first == nil {
			first = fmt.Errorf("%s %s cannot be read: %s", kind, Name(object), cause)
		}
	}
	for i := range c.Subscriptions {
		check(v1alpha1.SubscriptionKind, &c.Subscriptions[i])
	}
	for i := range c.CSVs {
		check(naming.CSVKind, &c.CSVs[i])
	}
	return first
}

package owner_test

import (
	"encoding/base64"
	"encoding/json"
	"testing"

	. "github.com/onsi/gomega"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"pgregory.net/rapid"

	"davit.dev/davit/internal/ansible/owner"
)

func TestAnObjectLeadsBackToWhoeverClaimedIt(t *testing.T) {
	namespaces := rapid.SampledFrom([]string{"", "a", "b"})
	rapid.Check(t, func(t *rapid.T) {
		g := NewWithT(t)
		o := owner.Owner{
			APIVersion: rapid.SampledFrom([]string{"v1", "a.example.com/v1"}).Draw(t, "apiVersion"), Kind: "Site", UID: "uid",
			Name: rapid.StringMatching(`[a-z?>~.:]{1,9}`).Draw(t, "name"), Namespace: namespaces.Draw(t, "owner's"),
		}
		text, err := json.Marshal(o)
		g.Expect(owner.Parse(base64.StdEncoding.EncodeToString(text))).To(Equal(o), "%v", err)
		g.Expect(owner.Parse(o.User())).To(Equal(o))

		kind := o.GroupVersionKind().GroupKind()
		object := &metav1.ObjectMeta{Namespace: namespaces.Draw(t, "object's")}
		replacement := object.DeepCopy()
		o.Claim(object, object.Namespace)
		o.Claim(object, object.Namespace)
		owner.Keep(object, replacement, []schema.GroupKind{kind})
		g.Expect(owner.Of(replacement, kind, o.Namespace != "")).To(Equal([]types.NamespacedName{{Namespace: o.Namespace, Name: o.Name}}))
		g.Expect(owner.Of(object, schema.GroupKind{Group: "other", Kind: "Site"}, true)).To(BeEmpty())
	})
}

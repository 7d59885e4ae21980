package install

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"

	"davit.dev/davit/internal/install/crdcheck"
	"davit.dev/davit/internal/kube"
	"davit.dev/davit/internal/naming"
)

// The annotations by which someone consents. They go on the object at risk, so that only those who may change it can.
const (
	// HandOverTo gives an object to the operator that its value names, as Operator.ID does.
	HandOverTo = "davit.dev/hand-over-to"
	// MayDrop lets a CRD's change drop stored values. Its value is a Loss.
	MayDrop = "davit.dev/may-drop"
)

// AwaitsConsent annotates a plan with the Requests that it waits for. It informs, and decides nothing.
const AwaitsConsent = "davit.dev/awaits-consent"

// Request is an annotation that would let a plan go on.
type Request struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
	Annotation string `json:"annotation"`
	Value      string `json:"value"`
	// Versions are those of a CRD through which its values at risk can be read.
	Versions []string `json:"versions,omitempty"`
}

// Loss is what someone agrees to lose.
type Loss struct {
	Fields crdcheck.Counts `json:"fields"`
	// Values is the digest of the values themselves. A consent without one is to the counts alone.
	Values string `json:"values,omitempty"`
}

// IsGivenBy reports whether an object carries consent to all that is requested. This is rule 2.
func (r Request) IsGivenBy(object metav1.Object) bool {
	given := object.GetAnnotations()[r.Annotation]
	if r.Annotation != MayDrop {
		return given == r.Value
	}
	var agreed Loss
	asked, err := r.Loss()
	if err != nil || json.Unmarshal([]byte(given), &agreed) != nil {
		return false
	}
	return asked.Fields.Within(agreed.Fields) && (agreed.Values == "" || agreed.Values == asked.Values)
}

// Loss reads the value of a request for MayDrop.
func (r Request) Loss() (loss Loss, err error) {
	err = json.Unmarshal([]byte(r.Value), &loss)
	return loss, err
}

// Subject names the object at risk for a message.
func (r Request) Subject() string { return r.Kind + " " + r.Name }

// RequestsOf reads what a plan waits for.
func RequestsOf(plan metav1.Object) []Request {
	var requests []Request
	_ = json.Unmarshal([]byte(plan.GetAnnotations()[AwaitsConsent]), &requests) // Davit writes a damaged one anew.
	return slices.DeleteFunc(requests, func(r Request) bool {
		return r.Annotation != HandOverTo && r.Annotation != MayDrop
	})
}

// The reasons for which consent is needed.
const (
	ObjectNotOwned     = "ObjectNotOwned"
	StoredValuesAtRisk = "StoredValuesAtRisk"
)

// ConsentNeeded is the error of a write that waits for consent.
type ConsentNeeded struct {
	Reason  string
	Request Request
	message string
}

func (e *ConsentNeeded) Error() string { return e.message }

func handover(object metav1.Object, operator Operator) Request {
	return Request{
		Namespace: object.GetNamespace(), Name: object.GetName(),
		Annotation: HandOverTo, Value: operator.ID(),
	}
}

// notOwned names the object, what stands in the way, and the remedy.
func notOwned(live *unstructured.Unstructured, operator Operator, ownership Ownership, obstacle string) error {
	request := handover(live, operator)
	request.APIVersion, request.Kind = live.GetAPIVersion(), live.GetKind()
	whose := "is not this operator's"
	if len(ownership.Rivals) > 0 {
		whose += ", but belongs to " + ownership.Rivals[0].Namespace + "/" + ownership.Rivals[0].Name
	} else if len(ownership.Peers) > 0 {
		whose = "is in use by " + ownership.Peers[0].Namespace + "/" + ownership.Peers[0].Name
	}
	message := fmt.Sprintf("%s exists and %s, and %s; remove it, or hand it over by annotating it with %s=%s",
		request.Subject(), whose, obstacle, request.Annotation, request.Value)
	return &ConsentNeeded{Reason: ObjectNotOwned, Request: request, message: message}
}

// maxLossText bounds what a message says of one CRD's losses. The request always has them all.
const maxLossText = 16 << 10

// consentTo returns an error unless a CRD carries consent to these losses.
func consentTo(losses crdcheck.Losses, crd *crdcheck.CRD) error {
	request := Request{
		APIVersion: kube.CRDKind.GroupVersion().String(), Kind: kube.CRDKind.Kind, Name: crd.Name, Annotation: MayDrop,
		Value:    string(naming.JSON(Loss{Fields: losses.Counts, Values: losses.Digest()})),
		Versions: sets.List(losses.Versions),
	}
	if losses.Counts == nil || request.IsGivenBy(crd) {
		return nil
	}
	fields := strings.Join(losses.Counts.Lines(), ", ")
	if len(fields) > maxLossText {
		fields = strings.ToValidUTF8(fields[:maxLossText], "") + "…"
	}
	message := fmt.Sprintf("the new form of CRD %s would drop stored values of %s; "+
		"remove them, or consent by giving the CRD the annotation %s that this plan's annotation %s holds",
		crd.Name, fields, MayDrop, AwaitsConsent)
	return &ConsentNeeded{Reason: StoredValuesAtRisk, Request: request, message: message}
}

package main

import (
	"context"
	"os"
	"strings"

	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

type phrasebookReconciler struct{ client.Client }

func addPhrasebook(manager ctrl.Manager) error {
	c := manager.GetClient()
	return ctrl.NewControllerManagedBy(manager).For(&Phrasebook{}).Complete(reconcile.AsReconciler(c, phrasebookReconciler{c}))
}

func (r phrasebookReconciler) Reconcile(ctx context.Context, book *Phrasebook) (ctrl.Result, error) {
	book.Status.Usable = strings.TrimSpace(book.Spec.Hello) != ""
	return ctrl.Result{}, r.Status().Update(ctx, book)
}

type greeter struct{ client.Client }

func addGreeter(manager ctrl.Manager) error {
	r := greeter{manager.GetClient()}
	return ctrl.NewControllerManagedBy(manager).For(&Greeting{}).
		Watches(&Phrasebook{}, handler.EnqueueRequestsFromMapFunc(r.greetingsBeside)).
		Complete(reconcile.AsReconciler(r.Client, r))
}

func (r greeter) Reconcile(ctx context.Context, greeting *Greeting) (ctrl.Result, error) {
	hello, book := "Hello", &Phrasebook{}
	if err := r.Get(ctx, client.ObjectKey{Namespace: greeting.Namespace, Name: greeting.Spec.Language}, book); client.IgnoreNotFound(err) != nil {
		return ctrl.Result{}, err
	}
	if book.Status.Usable {
		hello = book.Spec.Hello
	}
	greeting.Status.Message = hello + ", " + greeting.Spec.Name + "!"
	// Davit sets this variable to the CSV's name.
	greeting.Status.By = os.Getenv("OPERATOR_CONDITION_NAME")
	return ctrl.Result{}, r.Status().Update(ctx, greeting)
}

func (r greeter) greetingsBeside(ctx context.Context, book client.Object) []ctrl.Request {
	var greetings greetingList
	if err := r.List(ctx, &greetings, client.InNamespace(book.GetNamespace())); err != nil {
		ctrl.LoggerFrom(ctx).Error(err, "listing greetings")
	}
	var requests []ctrl.Request
	for _, greeting := range greetings.Items {
		requests = append(requests, ctrl.Request{NamespacedName: client.ObjectKeyFromObject(&greeting)})
	}
	return requests
}

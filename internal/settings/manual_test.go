package settings_test

import (
	"os"
	"regexp"
	"testing"

	"github.com/google/cel-go/cel"
	"github.com/google/cel-go/ext"
	. "github.com/onsi/gomega"
	lua "github.com/yuin/gopher-lua"
	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"

	"davit.dev/davit/internal/settings"
)

// healthChecks reads the two from the manual.
func healthChecks(g Gomega) (flux, argo string) {
	page, err := os.ReadFile("../../docs/day-two.md")
	g.Expect(err).NotTo(HaveOccurred())
	for _, block := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(page, -1) {
		var found struct {
			Flux []struct{ Current string } `json:"healthCheckExprs"`
			Argo string                     `json:"resource.customizations.health.operators.coreos.com_Subscription"`
		}
		g.Expect(yaml.Unmarshal(block[1], &found)).To(Succeed())
		if argo += found.Argo; len(found.Flux) > 0 {
			flux = found.Flux[0].Current
		}
	}
	return flux, argo
}

func toLua(state *lua.LState, value any) lua.LValue {
	table := state.NewTable()
	switch typed := value.(type) {
	case string:
		return lua.LString(typed)
	case int64:
		return lua.LNumber(typed)
	case []any:
		for _, item := range typed {
			table.Append(toLua(state, item))
		}
	case map[string]any:
		for key, item := range typed {
			table.RawSetString(key, toLua(state, item))
		}
	}
	return table
}

// The engines are the ones that Flux and Argo CD embed.
func TestTheManualsHealthChecksPassOnlyForACurrentReady(t *testing.T) {
	g := NewWithT(t)
	flux, argo := healthChecks(g)
	env, err := cel.NewEnv(ext.Strings())
	g.Expect(err).NotTo(HaveOccurred())
	parsed, faults := env.Parse(flux)
	g.Expect(faults.Err()).NotTo(HaveOccurred())
	program, err := env.Program(parsed)
	g.Expect(err).NotTo(HaveOccurred())

	key := rapid.SampledFrom([]string{"version", "downgrade", "on-failure", "on-delete", "hold", "paused", "min-healthy", "patches"})
	value := rapid.SampledFrom([]string{"1", "1.2", "true", "- {a: b}\n"})
	rapid.Check(t, func(t *rapid.T) {
		g, meta := NewWithT(t), annotated()
		for name, text := range rapid.MapOf(key, value).Draw(t, "settings") {
			meta.Annotations[settings.Prefix+name] = text
		}
		reported, ready := settings.Stamp(meta), rapid.Bool().Draw(t, "ready")
		switch changed := settings.Prefix + key.Draw(t, "changed"); rapid.IntRange(0, 3).Draw(t, "change") {
		case 1:
			meta.Generation++
		case 2:
			meta.Annotations[changed] = value.Draw(t, "to")
		case 3:
			delete(meta.Annotations, changed)
		}
		condition := map[string]any{"type": "Ready", "status": "False", "reason": settings.Installing, "message": "text" + reported}
		if ready {
			condition["status"], condition["reason"] = "True", settings.Running
		}
		metadata, annotations := map[string]any{"generation": meta.Generation}, map[string]any{}
		for name, text := range meta.Annotations {
			if annotations[name] = text; len(annotations) > 1 {
				metadata["annotations"] = annotations
			}
		}
		object := map[string]any{"metadata": metadata, "status": map[string]any{"conditions": []any{map[string]any{"type": "Other"}, condition}}}
		healthy := ready && reported == settings.Stamp(meta)

		answer, _, err := program.Eval(object)
		g.Expect(err).NotTo(HaveOccurred())
		g.Expect(answer.Value()).To(Equal(healthy))
		state := lua.NewState()
		defer state.Close()
		state.SetGlobal("obj", toLua(state, object))
		g.Expect(state.DoString(argo)).To(Succeed())
		g.Expect(state.GetField(state.Get(-1), "status").String() == "Healthy").To(Equal(healthy))
	})
}

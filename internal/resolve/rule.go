package resolve

import (
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/blang/semver/v4"
	"github.com/google/cel-go/cel"
	"github.com/google/cel-go/common/types"
	"github.com/google/cel-go/common/types/ref"
	"github.com/google/cel-go/interpreter"
	"github.com/operator-framework/api/pkg/constraints"

	"davit.dev/davit/internal/bundle"
)

// maxRuleCost bounds one evaluation of a CEL rule, in CEL's own units.
const maxRuleCost = 100_000

var errTooCostly = limitError(fmt.Sprintf("a CEL constraint is over the cost limit of %d", maxRuleCost))

// celEnvironment is that of the API module, whose programs cannot be given a cost limit.
var celEnvironment = sync.OnceValues(func() (*cel.Env, error) {
	compare := func(a, b ref.Val) ref.Val {
		first, firstErr := semver.ParseTolerant(fmt.Sprint(a.Value()))
		second, secondErr := semver.ParseTolerant(fmt.Sprint(b.Value()))
		if err := errors.Join(firstErr, secondErr); err != nil {
			return types.WrapErr(err)
		}
		return types.Int(first.Compare(second))
	}
	return cel.NewEnv(
		cel.Variable(constraints.PropertiesKey, cel.ListType(cel.MapType(cel.StringType, cel.DynType))),
		cel.Function("semver_compare", cel.Overload("semver_compare", []*cel.Type{cel.DynType, cel.DynType}, cel.IntType, cel.BinaryBinding(compare))))
})

func needRule(rule, message string) (requirement, error) {
	environment, err := celEnvironment()
	if err != nil {
		return requirement{}, err
	}
	checked, issues := environment.Compile(rule)
	if issues.Err() != nil {
		return requirement{}, issues.Err()
	}
	if checked.OutputType() != cel.BoolType {
		return requirement{}, errors.New("the rule is not true or false")
	}
	program, err := environment.Program(checked, cel.CostLimit(maxRuleCost))
	return requirement{
		text: fmt.Sprintf("with constraint: %q and message: %q", rule, message),
		matches: func(t *bundle.Traits) bool {
			properties := make([]map[string]any, 0, len(t.Properties))
			for _, property := range t.Properties {
				var value any
				if json.Unmarshal(property.Value, &value) == nil {
					properties = append(properties, map[string]any{"type": property.Type, "value": value})
				}
			}
			result, _, err := program.Eval(map[string]any{constraints.PropertiesKey: properties})
			if errors.As(err, new(interpreter.EvalCancelledError)) {
				panic(errTooCostly)
			}
			return result == types.True
		},
	}, err
}

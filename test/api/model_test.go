package api_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	. "github.com/onsi/gomega"

	. "davit.dev/davit/test/harness"
)

// The model test plays random histories against Davit. It never predicts what Davit will do. It remembers what users
// wrote and agreed to, and checks after each step that Davit has kept to these rules:
//
//  1. Davit changes only what is the operator's.
//  2. Consent is an annotation on the object at risk, and covers only what it names.
//  3. No stored value and no API in use goes without consent.
//  4. Nobody gains rights through Davit.
//
// model_world_test.go has the cast, model_releases_test.go the bundles, model_moves_test.go the steps,
// model_rest_test.go the waiting and the killing, and model_rules_test.go the checks.

const modelDefaultSeed, modelDefaultHistories, modelDefaultSteps = 1, 6, 14

var (
	modelSeed      = flag.Uint64("model-seed", modelDefaultSeed, "the seed of the model test's first history")
	modelHistories = flag.Uint64("model-histories", modelDefaultHistories, "how many seeds the model test plays")
	modelSteps     = flag.Int("model-steps", modelDefaultSteps, "how many steps each history of the model test has")
)

func TestRandomHistoriesLoseNothingAndGrantNothing(test *testing.T) {
	t := alone(test)
	leader := startModelLeader(t)
	var played sync.Map
	var histories atomic.Uint64
	test.Run("seed", func(test *testing.T) {
		for seed := *modelSeed; seed < *modelSeed+*modelHistories; seed++ {
			test.Run(fmt.Sprint(seed), func(test *testing.T) {
				playModelHistory(begin(test), leader, seed, &played)
				histories.Add(1)
			})
		}
	})
	t.Logf("the leader was killed %d times", leader.kills)

	// CI plays only the default histories, so a move that they leave out would guard nothing.
	if *modelSeed != modelDefaultSeed || *modelSteps != modelDefaultSteps || histories.Load() < modelDefaultHistories {
		return
	}
	var unplayed []string
	for _, move := range modelMoves {
		if _, found := played.Load(move.name); !found {
			unplayed = append(unplayed, move.name)
		}
	}
	t.Expect(unplayed).To(BeEmpty(), "choose default seeds that play every move")
	t.Expect(leader.kills).NotTo(BeZero(), "choose default seeds that kill the leader")
}

// playModelHistory logs each step, so a failure comes with the history that led to it.
func playModelHistory(t *T, leader *modelLeader, seed uint64, played *sync.Map) {
	t.Logf("to play this history alone: -model-seed %d -model-histories 1 -model-steps %d", seed, *modelSteps)
	w := newModelWorld(t, leader, rand.New(rand.NewPCG(seed, 0)))
	w.open()
	var history []string
	for step := 1; step <= *modelSteps; step++ {
		move := w.chooseMove(history)
		history = append(history, move.name)
		played.Store(move.name, true)
		t.Logf("step %d: %s", step, move.name)
		if w.random.IntN(8) == 0 {
			writes := w.random.IntN(12)
			w.note("the leader is to die after %d writes", writes)
			leader.killAfter(w, writes)
		}
		move.play(w)
		w.settle()
	}
}

// chooseMove draws among the moves that are possible now. It prefers those that the history has not had yet,
// so that a short history still meets many dangers.
func (w *modelWorld) chooseMove(history []string) modelMove {
	var lots []modelMove
	for _, move := range modelMoves {
		if !move.possible(w) {
			continue
		}
		weight := move.weight
		if !slices.Contains(history, move.name) {
			weight *= 6
		}
		lots = append(lots, slices.Repeat([]modelMove{move}, weight)...)
	}
	return modelPick(w, lots...)
}

func modelPick[V any](w *modelWorld, among ...V) V { return among[w.random.IntN(len(among))] }

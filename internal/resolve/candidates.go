package resolve

import (
	"cmp"
	"fmt"
	"slices"

	"davit.dev/davit/internal/catalog"
	"davit.dev/davit/internal/settings"
)

func (g *graph) root(want Want) *root {
	r := &root{Want: want}
	if i := slices.IndexFunc(g.existing, func(n *node) bool { return n.name == want.Installed }); i >= 0 {
		r.installed = g.existing[i]
	}
	source, channels, err := g.channelsOf(want)
	nodes := func(entries []*catalog.Entry) (found []*node) {
		for _, entry := range entries {
			found = append(found, g.bundleNode(source, entry))
		}
		return found
	}
	switch r.Err = err; {
	case err != nil:
	case r.installed == nil:
		if r.candidates = nodes(r.firstInstalls(channels)); len(r.candidates) == 0 {
			r.Err = Unsatisfiable{fmt.Sprintf("no operators found %s in channel %s of package %s in the catalog referenced by subscription %s",
				r.demand(), cmp.Or(want.Channel, "*"), want.Package, want.Name)}
		}
	default:
		offered := r.offered(channels)
		r.candidates = nodes(r.upgrades(offered))
		r.earlier = nodes(r.downgrades(offered, channels[0]))
		if r.candidates = append(r.candidates, r.earlier...); len(r.candidates) == 0 && !r.Range.Has(r.installed.traits.Version) {
			r.explainRange(offered)
		}
	}
	slices.SortStableFunc(r.candidates, func(a, b *node) int { return trueFirst(a.name == want.Prefer, b.name == want.Prefer) })
	if r.installed != nil {
		r.candidates = append(r.candidates, r.installed)
	}
	return r
}

func (r *root) demand() string {
	switch {
	case r.Range == nil:
		return "with name " + r.StartingCSV
	case r.StartingCSV == "":
		return "with a version in " + r.Range.String()
	}
	return fmt.Sprintf("with name %s and a version in %s", r.StartingCSV, r.Range)
}

func (r *root) inRange(entry *catalog.Entry) bool { return r.Range.Has(entry.Bundle.Version) }

// offered lists entries in channel order. Skipped ones were withdrawn by their authors, so they count only if nothing else is in the range.
func (r *root) offered(channels []*catalog.Channel) (entries []*catalog.Entry) {
	for _, channel := range channels {
		entries = append(entries, channel.Order...)
	}
	if slices.ContainsFunc(entries, r.inRange) || r.installed != nil && r.Range.Has(r.installed.traits.Version) {
		return entries
	}
	var skipped []*catalog.Entry
	for _, channel := range channels {
		skipped = append(skipped, matching(channel.Entries, r.inRange)...)
	}
	slices.SortStableFunc(skipped, func(a, b *catalog.Entry) int { return b.Bundle.Version.Compare(a.Bundle.Version) })
	return append(skipped, entries...)
}

func matching(entries []*catalog.Entry, keep func(*catalog.Entry) bool) []*catalog.Entry {
	return slices.DeleteFunc(slices.Clone(entries), func(entry *catalog.Entry) bool { return !keep(entry) })
}

func (r *root) firstInstalls(channels []*catalog.Channel) (entries []*catalog.Entry) {
	if r.StartingCSV == "" {
		return matching(r.offered(channels), r.inRange)
	}
	for _, channel := range channels {
		entries = append(entries, matching(channel.Entries, func(entry *catalog.Entry) bool { return entry.Name == r.StartingCSV && r.inRange(entry) })...)
	}
	return entries
}

// upgrades lists the successors that the Want's settings allow, and notes why the best of all is not among them.
func (r *root) upgrades(offered []*catalog.Entry) (allowed []*catalog.Entry) {
	towardsRange := r.towardsRange(offered)
	for _, entry := range matching(offered, r.succeededBy) {
		var barrier string
		switch {
		case slices.Contains(r.Rejected, entry.Name):
			barrier = "it failed and was rolled back"
		case !r.inRange(entry) && !towardsRange[entry]:
			barrier = fmt.Sprintf("it is outside %s %s", settings.Version, r.Range)
		case r.Hold != "":
			barrier = r.Hold
		default:
			allowed = append(allowed, entry)
		}
		if r.HeldBack == "" && len(allowed) == 0 {
			r.HeldBack = entry.Name + " is held back: " + barrier
		}
	}
	return allowed
}

func (r *root) succeededBy(entry *catalog.Entry) bool {
	installed := r.installed.traits.Version
	if !r.Unproven && entry.Succeeds(r.Installed, installed) {
		return true
	}
	// Only a higher version, or two releases that fail would supersede each other in turn.
	return entry.Bundle.Version.GT(installed) && slices.ContainsFunc(r.Origins, func(origin Origin) bool { return entry.Succeeds(origin.Name, origin.Version) })
}

// towardsRange finds the entries from which upgrades lead into the range, if the installed version has yet to get there.
func (r *root) towardsRange(offered []*catalog.Entry) map[*catalog.Entry]bool {
	if r.Range.Has(r.installed.traits.Version) {
		return nil
	}
	found, leading := map[*catalog.Entry]bool{}, matching(offered, r.inRange)
	for _, entry := range offered {
		// The last one found is nearly always the one that replaces this entry.
		for _, later := range slices.Backward(leading) {
			if later.Succeeds(entry.Name, entry.Bundle.Version) {
				found[entry], leading = true, append(leading, entry)
				break
			}
		}
	}
	return found
}

// downgrades lists where the Want may go back to, the version that last ran well first.
func (r *root) downgrades(offered []*catalog.Entry, channel *catalog.Channel) (entries []*catalog.Entry) {
	descends := r.Downgrade && !r.Range.Has(r.installed.traits.Version)
	if r.LastHealthy != nil {
		if entry := (&catalog.Entry{Name: r.LastHealthy.Name, Bundle: r.LastHealthy, Channel: channel}); r.RollBack || descends && r.belowAndInRange(entry) {
			entries = append(entries, entry)
		}
	}
	if descends {
		entries = append(entries, matching(offered, r.belowAndInRange)...)
	}
	return entries
}

func (r *root) belowAndInRange(entry *catalog.Entry) bool {
	return r.inRange(entry) && entry.Bundle.Version.LT(r.installed.traits.Version)
}

// explainRange says why nothing leads from the installed version into the range.
func (r *root) explainRange(offered []*catalog.Entry) {
	towardsRange := r.towardsRange(offered)
	switch {
	case slices.ContainsFunc(offered, func(entry *catalog.Entry) bool {
		return r.succeededBy(entry) && (r.inRange(entry) || towardsRange[entry])
	}):
	case slices.ContainsFunc(offered, r.belowAndInRange):
		r.HeldBack = fmt.Sprintf("the range is below the installed version; to go back, set %s: %s", settings.Downgrade, settings.Allow)
	case slices.ContainsFunc(offered, r.inRange):
		r.HeldBack = "no upgrade leads from the installed version into the range; choose another range or channel"
	default:
		r.HeldBack = "the channel has no version in the range; choose another range or channel"
	}
}

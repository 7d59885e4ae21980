package vars

import (
	"regexp"
	"slices"
	"strings"
)

var (
	acronyms = []string{"HTTP", "URL", "IP"}
	// Letter, digits, letter, digits: x86v2.
	twoNumbers = regexp.MustCompile(`([a-zA-Z])(\d+)([a-zA-Z]\d+)`)
)

// SnakeCase names the variable for a key. Playbooks use these names, so every oddity of the result is kept on purpose.
func SnakeCase(key string) string {
	key = strings.Trim(twoNumbers.ReplaceAllString(key, "$1 $2 $3"), " ")
	split := words(isolateAcronyms(key))
	name := strings.ToLower(strings.Join(split, "_"))
	if key != "" && isUpper(key[0]) && !slices.Contains(acronyms, strings.ToUpper(split[0])) {
		return "_" + name
	}
	return name
}

func isolateAcronyms(key string) string {
	for _, acronym := range acronyms {
		before, after, found := strings.Cut(key, acronym)
		if !found {
			continue
		}
		if rest, plural := strings.CutPrefix(after, "s"); plural {
			acronym, after = acronym+"S", rest
		}
		switch {
		case after == "":
			key = before + "_" + acronym
		case before == "":
			key = acronym + "_" + after
		default:
			key = before + "_" + acronym + "_" + after
		}
	}
	return key
}

// words splits at separators and at changes of case. A change right after a word's first letter does not count.
func words(key string) []string {
	var split []string
	start := 0
	for i := range len(key) {
		inside := i > start && i+1 < len(key)
		switch {
		case strings.IndexByte(" -_", key[i]) >= 0:
			split, start = append(split, key[start:i]), i+1
		case inside && isUpper(key[i]) && isLower(key[i+1]):
			split, start = append(split, key[start:i]), i
		case inside && isLower(key[i]) && isUpper(key[i+1]):
			split, start = append(split, key[start:i+1]), i+1
		}
	}
	return append(split, key[start:])
}

func isUpper(letter byte) bool { return 'A' <= letter && letter <= 'Z' }
func isLower(letter byte) bool { return 'a' <= letter && letter <= 'z' }

// Command compare prints a Markdown table of OLM's and Davit's figures, from the files that bench -json wrote.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"

	"davit.dev/davit/test/bench/figures"
)

func main() {
	log.SetFlags(0)
	svg := flag.String("chart", "", "an SVG file to draw the headline ratios in")
	if flag.Parse(); flag.NArg() < 2 {
		log.Fatal("usage: compare [-chart FILE] OLM.json DAVIT.json [MORE.json...]\nFurther files add to Davit's run, such as those of slim copies and of the limits.")
	}
	if err := run(flag.Arg(0), flag.Args()[1:], *svg); err != nil {
		log.Fatal(err)
	}
}

func run(olmFile string, davitFiles []string, svg string) error {
	olm, err := figures.Load(olmFile)
	if err != nil {
		return err
	}
	davit, err := figures.Load(davitFiles...)
	if err != nil {
		return err
	}
	rows, err := compare(olm, davit)
	if err != nil {
		return err
	}
	fmt.Print(table(rows), limits(davit))
	if svg == "" {
		return nil
	}
	return os.WriteFile(svg, []byte(chart(rows)), 0o644)
}

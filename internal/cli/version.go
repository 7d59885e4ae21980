package cli

import (
	"cmp"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

func versionCommand() *cobra.Command {
	c := newCommand("version", "Print this program's version", cobra.NoArgs, "davit version")
	return c.does(func([]string) error {
		// Go takes it from the tag or the commit that was built.
		info, _ := debug.ReadBuildInfo()
		version, platform := cmp.Or(info, &debug.BuildInfo{}).Main.Version, runtime.GOOS+"/"+runtime.GOARCH
		return c.print(map[string]string{"version": version, "go": runtime.Version(), "platform": platform}, func() {
			c.out.linef("davit %s, built with %s for %s", version, runtime.Version(), platform)
		})
	})
}

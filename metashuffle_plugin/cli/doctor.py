"""`metashuffle doctor`."""

import sys
from contextlib import redirect_stdout

import typer

from metashuffle_plugin.cli.terminal import AsJson, print_json, printing


def doctor(as_json: AsJson = False) -> None:
    """Examine the GPU, the providers and the engines. Exits with 1 on a problem."""
    with redirect_stdout(sys.stderr):
        from metashuffle_plugin.doctor import examine

        findings = examine()
    healthy = all(finding.status != "problem" for finding in findings)
    with printing():
        if as_json:
            print_json({"ok": healthy, "findings": findings})
        else:
            print(*findings, sep="\n")
    raise typer.Exit(not healthy)

"""`metashuffle doctor`: what this machine has, what it lacks, and the fix for each lack."""

from concurrent.futures import ThreadPoolExecutor

from metashuffle_plugin.doctor import engines, system
from metashuffle_plugin.doctor.finding import Finding


def examine() -> list[Finding]:
    """Each engine is imported in a process of its own, while the rest is examined here."""
    with ThreadPoolExecutor(len(engines.ENGINES)) as pool:
        of_engines = pool.map(engines.examine, engines.ENGINES)
        findings = system.packages()
        if all(finding.status == "ok" for finding in findings):
            from metashuffle_plugin.doctor import providers

            findings += [system.gpu(), *providers.examine()]
        return findings + list(of_engines)

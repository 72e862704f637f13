"""The plan commands. Each imports its libraries only after its flags are validated."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.options import SettingsCommand, SettingsGroup
from kvrelay_cli.outputs import check_writable, writing
from kvrelay_cli.plan.settings import MeasureSettings, PlanSettings

if TYPE_CHECKING:
    from kvrelay_cli.plan.trial import Outcome


def run_plan(settings: PlanSettings) -> None:
    """Find the cheapest pools that serve a load within latency targets."""
    for flag, path in (("--values", settings.values), ("--plot", settings.plot)):
        if path:
            check_writable(flag, path, [*(settings.costs or ()), *filter(None, [settings.trace])])
    from kvrelay_cli.bench.results import Target
    from kvrelay_cli.plan import inputs, report
    from kvrelay_cli.plan.search import Search, cost_of
    from kvrelay_cli.plan.trial import Deployment, Pool

    kinds = inputs.kinds_of(settings)
    load = inputs.load_of(settings, kinds)
    kinds = inputs.able_to_hold(load, kinds)
    target = Target(settings.max_ttft_ms, settings.max_mean_gap_ms, settings.attainment)
    search = Search(kinds, load, target)
    found: dict[str, Outcome | None] = {}
    if settings.decode:
        if len(kinds) > 1:
            raise StartupError(f"--prefill and --decode need one kind of worker, not {len(kinds)}")
        [(name, kind)] = kinds.items()
        prefill = Pool(name, kind, settings.prefill) if settings.prefill else None
        found = {"As given": search.outcome(Deployment(prefill, Pool(name, kind, settings.decode)))}
    elif not search.is_hopeless():
        found = {"Split": search.split(), "Colocated": search.colocated()}
    chosen = {name: each for name, each in found.items() if each}
    if settings.plot and search.tried:
        with writing("--plot", settings.plot):
            report.plot(search.tried.values(), chosen.values(), target, settings.plot)
    if not chosen:
        raise StartupError(f"no number of workers meets the targets: {search.why_not()}")
    report.print_table(chosen)
    for name in found.keys() - chosen.keys():
        click.echo(f"No {name.lower()} deployment of these kinds of worker meets the targets.")
    name, best = min(chosen.items(), key=lambda each: cost_of(*each[1].deployment.pools))
    values = report.helm_values(best.deployment, load, target)
    click.echo(f"# Helm values: {name.lower()}\n{values}", nl=False)
    if settings.values:
        with writing("--values", settings.values):
            Path(settings.values).write_text(values)


def run_measure(settings: MeasureSettings) -> None:
    """Measure the cost of a step on each kind of worker in a running cluster."""
    check_writable("--output", settings.output)
    import uvloop

    from kvrelay_cli.plan import measure
    from kvrelay_cli.plan.kinds import write_kinds

    if settings.seconds:
        kinds = uvloop.run(measure.kinds_under_load(settings, settings.seconds))
    else:
        kinds = measure.kinds_so_far(settings)
    with writing("--output", settings.output):
        write_kinds(kinds, settings.output)
    click.echo(f"Wrote {', '.join(kinds)} to {settings.output}. Add each one's price there.")


PLAN = SettingsGroup(
    "plan",
    PlanSettings,
    run_plan,
    SettingsCommand("measure", MeasureSettings, run_measure, short={"output": "-o"}),
)

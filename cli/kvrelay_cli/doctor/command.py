import itertools

import click

from kvrelay_cli.doctor import canary, cluster, machine
from kvrelay_cli.doctor.findings import DoctorSettings, Finding
from kvrelay_cli.http_client import NoAnswerError, ask_gateway

_COLOURS = {"ok": "green", "warn": "yellow", "FAIL": "red", "skip": None}


def run_doctor(settings: DoctorSettings) -> None:
    """Check this machine for a worker with these flags, and the cluster at --url if it is running.

    It sends a short prompt's KV between each pair of workers, and exits with 1 if a check fails.
    """
    try:
        status, absence = ask_gateway(settings), []
    except NoAnswerError as error:
        status, absence = None, [_absence(settings, error)]
    findings = itertools.chain(
        () if settings.cluster_only else machine.check(settings, serving=status is not None),
        cluster.check(settings, status) if status else absence,
        canary.check(settings) if status and settings.canary else (),
    )
    failed = False
    for verdict, subject, text, fix in findings:
        click.echo(f"{click.style(f'{verdict:<5}', _COLOURS[verdict])} {subject:<8} {text}")
        if fix:
            click.echo(f"{'':15}Cure: {fix}.")
        failed |= verdict == "FAIL"
    if failed:
        raise click.exceptions.Exit(1)


def _absence(settings: DoctorSettings, error: NoAnswerError) -> Finding:
    wanted = settings.url != DoctorSettings.url or settings.canary or settings.cluster_only
    if error.refused and not wanted:
        return Finding("skip", "cluster", f"none is running at {settings.url} (--url)")
    fix = "start the gateway, or correct --url, --api-key and --tls-ca"
    return Finding("FAIL", "cluster", error.message, fix)

import click

from kvrelay_cli.batch.command import BATCH
from kvrelay_cli.bench.command import BENCH
from kvrelay_cli.chat import ChatSettings, run_chat
from kvrelay_cli.doctor.command import run_doctor
from kvrelay_cli.doctor.findings import DoctorSettings
from kvrelay_cli.options import SettingsCommand
from kvrelay_cli.plan.command import PLAN
from kvrelay_cli.services import SERVICES
from kvrelay_cli.status import StatusSettings, run_status
from kvrelay_cli.up import run_up
from kvrelay_cli.up_flags import UpCommand
from kvrelay_cli.worker_admin import (
    CordonSettings,
    RoleSettings,
    run_cordon,
    run_role,
    run_uncordon,
)

main = click.Group(
    "kvrelay",
    help="An LLM server with prefill and decode on separate workers.\n\n"
    "Every flag is also a variable: --kv-tokens is KVRELAY_KV_TOKENS.",
    commands=[
        UpCommand(run_up),
        *SERVICES.values(),
        SettingsCommand("chat", ChatSettings, run_chat),
        SettingsCommand("status", StatusSettings, run_status),
        SettingsCommand("doctor", DoctorSettings, run_doctor),
        SettingsCommand("cordon", CordonSettings, run_cordon),
        SettingsCommand("uncordon", CordonSettings, run_uncordon),
        SettingsCommand("role", RoleSettings, run_role),
        BATCH,
        BENCH,
        PLAN,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
click.version_option(package_name="kvrelay", message="kvrelay %(version)s")(main)

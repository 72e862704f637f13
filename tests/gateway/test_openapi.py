import subprocess
import sys

import pytest


@pytest.mark.thorough
def test_schemathesis_finds_no_500_and_no_undocumented_response(scripted, tmp_path):
    # Without this, nearly every request would stop at its made-up model name.
    (tmp_path / "hooks.py").write_text(
        "import schemathesis\n"
        "@schemathesis.hook\n"
        "def before_call(context, case, kwargs):\n"
        "    if isinstance(case.body, dict) and isinstance(case.body.get('model'), str):\n"
        "        case.body['model'] = ''\n"
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    checks += ",response_schema_conformance"
    options = f"--checks {checks} --phases fuzzing --max-examples 25 --seed 1 --no-color"
    options += " --suppress-health-check all"
    before = scripted.total("tokens_generated")
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "schemathesis.cli",
            "run",
            f"{scripted.url}/openapi.json",
            *options.split(),
        ],
        cwd=tmp_path,
        env={"SCHEMATHESIS_HOOKS": "hooks"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Tested: 18" in run.stdout
    assert scripted.total("tokens_generated") > before

"""Runs tests on the lowest version of each dependency that pyproject.toml allows.

    python -m tests.lowest [PYTEST ARGUMENTS]

They are installed in build/lowest, which comes first on the path. torch stays as it is installed,
since another build of it is gigabytes.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build/lowest"
LEFT_ALONE = ("torch", "nixl-cu13")  # NIXL would bring a torch of its own.


def lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for each in map(Requirement, project["dependencies"]):
        if each.name not in LEFT_ALONE:
            [bound] = (limit.version for limit in each.specifier if limit.operator == ">=")
            yield f"{each.name}=={bound}"


if __name__ == "__main__":
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", FOLDER]
    subprocess.run([*pip, *lowest_versions()], check=True)
    path = os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))
    # The newer packages behind them may declare pytest plugins that the older ones lack.
    env = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pytest = [sys.executable, "-m", "pytest", "-p", "asyncio", "-p", "timeout", "-p", "xdist"]
    arguments = sys.argv[1:] or ["-m", "not thorough"]
    sys.exit(subprocess.run([*pytest, *arguments], env=env, cwd=ROOT).returncode)

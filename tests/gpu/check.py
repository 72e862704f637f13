"""`make gpu-check`: runs its parts in order, goes on past a failure, and writes one report.

It needs only the standard library, since on a bare host it first installs the kit: docs/gpu.md.
"""

import argparse
import contextlib
import importlib.metadata
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

KIT, INSTALLED = Path("build/gpu-kit"), Path("build/gpu-site").absolute()
PART_SECONDS, PARTING_SECONDS, LINES_REPORTED = 450, 10, 120
_PYTEST = "-m pytest -q -rfEs --tb=short --disable-warnings -k 'cuda or triton or self_checks'"
_KERNELS = "cuda", "wide_attention", "self_checks"
_FEATURES = "adapters", "mtp", "drafters", "fallback"
PARTS = {
    "kernels": [_PYTEST + "".join(f" tests/kernels/test_{each}.py" for each in _KERNELS)],
    "families": [f"{_PYTEST} tests/common/test_architectures.py"],
    "bits": [
        f"{_PYTEST} tests/end_to_end/test_pairs.py tests/media/test_backends.py",
        "-m benchmarks.gpu bits",
    ],
    "features": [_PYTEST + "".join(f" tests/common/test_{each}.py" for each in _FEATURES)],
    "steps": ["-m benchmarks.gpu steps"],
    "serving": ["-m benchmarks.gpu_serving bf16"],
    "serving-fp8": ["-m benchmarks.gpu_serving fp8"],
    "yardsticks": ["-m benchmarks.gpu yardsticks"],
}
_ABOUT = """
import sys, torch, transformers, triton
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", end=", with ")
print("Python", sys.version.split()[0], end=", ")
print(", ".join(f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers)))
"""


def pack_kit(python):
    """On a machine with a network, where kvrelay is installed. The library suits any Python."""
    from kvrelay_kernels.cpu.library import library_path

    shutil.rmtree(KIT, ignore_errors=True)
    command = f"-m pip download --quiet --no-deps --only-binary :all: --python-version {python}"
    command += "".join(f" --platform manylinux_2_{minor}_x86_64" for minor in range(17, 35))
    command += " --platform manylinux2014_x86_64 --constraint constraints.txt"
    command += f" --requirement tests/gpu/wheels.txt --dest {KIT}"
    subprocess.run([sys.executable, *command.split()], check=True)
    shutil.copy(library_path(), KIT / "_library.so")
    (about := KIT / "kvrelay.dist-info").mkdir()
    version = importlib.metadata.version("kvrelay")
    (about / "METADATA").write_text(f"Name: kvrelay\nVersion: {version}\n")


def install_kit():
    """Returns the folders to import from. The host's own packages are left as they are."""
    if not (wheels := sorted(KIT.glob("*.whl"))):
        sys.exit(f"kvrelay is not installed here: run `make gpu-kit` elsewhere, and bring {KIT}")
    shutil.rmtree(INSTALLED, ignore_errors=True)
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", INSTALLED]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)
    shutil.copytree(KIT / "kvrelay.dist-info", INSTALLED / "kvrelay.dist-info")
    shutil.copy(KIT / "_library.so", "kernels/kvrelay_kernels/cpu")
    project = tomllib.loads(Path("pyproject.toml").read_text())
    return [
        INSTALLED,
        *map(os.path.abspath, project["tool"]["setuptools"]["packages"]["find"]["where"]),
    ]


def run(command, seconds):
    """Returns what became of it, and its output. No process that it started is left."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *shlex.split(command)],
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "FAILED, as its time ran out"
            process.send_signal(signal.SIGINT)  # So that pytest says what has failed so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(PARTING_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return outcome, log.read().decode(errors="replace")


def run_parts(parts, seconds, report):
    """Returns whether all passed."""
    passed = True
    for name, commands in parts.items():
        deadline = time.monotonic() + seconds
        for command in commands:
            began = time.monotonic()
            outcome, output = run(command, max(deadline - began, 0))
            passed &= outcome == "passed"
            last = "\n".join(output.splitlines()[-LINES_REPORTED:])
            took = f"{time.monotonic() - began:.0f} s"
            report(f"## {name}: {outcome} ({took})\n\n```\n$ python {command}\n{last}\n```\n")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--report", type=Path, default="build/gpu-check.md", help="it is added to")
    parser.add_argument("--rehearse", action="store_true", help="in the interpreter, with no GPU")
    parser.add_argument("--pack-kit", metavar="PYTHON", help="for a bare host with that version")
    asked = parser.parse_args()
    if unknown := set(asked.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()!r}, only {', '.join(PARTS)}")
    if asked.pack_kit:
        return pack_kit(asked.pack_kit)
    if not any(importlib.metadata.distributions(name="kvrelay")):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, install_kit()))
    os.environ |= {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(asked.rehearse))}
    os.environ["PYTEST_ADDOPTS"] = f"--numprocesses {min(len(os.sched_getaffinity(0)), 8)}"
    about = subprocess.check_output([sys.executable, "-c", _ABOUT], text=True)
    if about.startswith("No GPU") != asked.rehearse:
        sys.exit(f"{about.strip()}: --rehearse is for a machine with no GPU, which needs it")
    asked.report.parent.mkdir(parents=True, exist_ok=True)

    def report(text):
        print(text, flush=True)
        with asked.report.open("a") as file:
            print(text, file=file)

    report(f"# {time.strftime('%F %R')}: {about}")
    parts = {name: PARTS[name] for name in asked.parts or PARTS}
    sys.exit(not run_parts(parts, PART_SECONDS * (10 if asked.rehearse else 1), report))


if __name__ == "__main__":
    main()

"""Writes the Python stubs for the .proto files, into the package or a folder that is given."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent


def generate(target: Path) -> None:
    sources = sorted(str(path.relative_to(HERE)) for path in HERE.glob("kvrelay/v1/*.proto"))
    plugins = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [
            f"--{kind}_out={scratch}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")
        ]
        command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *sources]
        subprocess.run(command, cwd=HERE, env=os.environ | {"PATH": plugins}, check=True)
        for stub in Path(scratch, "kvrelay/v1").iterdir():
            # protoc names modules after the protobuf package, and `kvrelay` is taken.
            text = re.sub(
                r"\bkvrelay\.v1(?= import|\.\w+_pb2)", "kvrelay_proto.v1", stub.read_text()
            )
            (target / stub.name).write_text(text)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if len(sys.argv) > 1 else HERE / "kvrelay_proto/v1")

"""No file imports itself through others, even inside a function or under TYPE_CHECKING."""

import graphlib
import tomllib
from pathlib import Path

import grimp
import pytest

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())


@pytest.mark.parametrize("package", PROJECT["tool"]["importlinter"]["root_packages"])
def test_there_is_no_import_cycle_between_files(package):
    """The layers contract in pyproject.toml already rules out cycles between packages."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # Its CycleError lists the files.

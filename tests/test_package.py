"""The wheel, and how a process starts."""

import graphlib
import sys
import zipfile

import grimp
import pytest

from tests.support import arguments, finish, results, start


@pytest.mark.slow
def test_the_wheel_holds_only_lm_and_its_sweeper_and_trains_outside_the_checkout(text, tmp_path):
    finish(start("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"lm", "hydra_plugins"}
        assert {
            "hydra_plugins/wordlm_search.py",
            "lm/kernels/csrc/cuda/layer.cu",
            "lm/conf/config.yaml",
            "lm/callbacks/throughput.py",
        } <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    (tmp_path / "callbacks.py").write_text("raise SystemExit('the user has a callbacks.py of their own')")
    code = "import lm.cli; print(lm.__path__); lm.cli.main()"
    command = start(
        "-c", code, "train", *arguments("run", text), cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}
    )
    assert finish(command)[0].strip() == str([str(tmp_path / "site/lm")])
    assert results(tmp_path / "run")["status"] == "finished"


@pytest.mark.parametrize(("given", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "active"}, "30000000000")])
@pytest.mark.skipif(sys.platform != "linux", reason="the report is GNU OpenMP's")
def test_idle_threads_soon_sleep_unless_the_user_has_chosen(given, spins):
    environment = {"OMP_DISPLAY_ENV": "verbose", "OMP_WAIT_POLICY": None, "GOMP_SPINCOUNT": None} | given
    _, report = finish(start("-m", "lm", "generate", "/no/such/run", env=environment), status=1)
    assert f"GOMP_SPINCOUNT = '{spins}'" in report


def test_no_files_import_each_other_in_a_circle():
    """Imports within functions, and those for types alone, count too."""
    graph = grimp.build_graph("lm", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # it raises an error that names the circle
    assert order.index("lm.model.network") < order.index("lm.training.module") < order.index("lm.cli.train")

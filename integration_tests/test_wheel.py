"""The wheel holds both packages and vLLM's entry point, and shadows nobody."""

import configparser
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import wrapt

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as archive:
        yield archive


def test_wheel_holds_every_module_and_nothing_else(wheel):
    packages = (ROOT / "metashuffle_plugin", ROOT / "kernels" / "metashuffle_kernels")
    sources = {
        path.relative_to(package.parent).as_posix()
        for package in packages
        for pattern in ("*.py", "py.typed")
        for path in package.rglob(pattern)
    }
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources


def test_entry_point_loads_from_the_wheel_and_wrapt_alone(wheel, tmp_path):
    (name,) = (name for name in wheel.namelist() if name.endswith("/entry_points.txt"))
    entry_points = configparser.ConfigParser()
    entry_points.read_string(wheel.read(name).decode())
    (target,) = entry_points["vllm.general_plugins"].values()

    (tmp_path / "wrapt").symlink_to(Path(wrapt.__file__).parent)
    module, function = target.split(":")
    script = (
        f"import sys; sys.path[:0] = {[wheel.filename, str(tmp_path)]}; import {module} as plugin; "
        f"plugin.{function}(); print(plugin.__file__)"
    )
    done = subprocess.run([sys.executable, "-IS", "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith(wheel.filename), done.stderr


def test_kernels_is_not_a_package():
    """SGLang needs PyPI's `kernels`, which a package of that name in a checkout would shadow."""
    assert (ROOT / "kernels").is_dir()
    assert not (ROOT / "kernels" / "__init__.py").exists()

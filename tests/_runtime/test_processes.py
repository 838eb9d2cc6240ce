"""Imports, the kernel cache and concurrency, tested mostly in subprocesses."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bayes_cnb
from bayes_cnb import CensoredNaiveBayes, simulate

FIT_SCRIPT = """
import sys
from bayes_cnb import CensoredNaiveBayes, load, simulate
data = simulate(70_000, levels=[5] * 9, seed=0)
def fit_model(_=None):
    return CensoredNaiveBayes().fit(data.X, duration=data.duration, event=data.event)
"""
KERNEL_MODULE = """
from bayes_cnb._runtime.compilation import compile_kernel
from bayes_cnb.lanes import WIDTH
@compile_kernel
def get_width(): return WIDTH
"""
SIZES_MODULE = "import numba\nWIDTH = numba.int64({width})"
COMPILATION_NOTICE = (
    "bayes-cnb: compiling the kernels for this machine; later runs skip this step\n"
)


def run_python(code, working_directory, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=working_directory,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    return process


def test_map_fit_and_prediction_import_neither_pymc_nor_arviz(tmp_path):
    code = """
fit_model().save("model.nc")
model = load("model.nc")
model.predict_interval(data.X[:5]), model.survival_draws(data.X[:5]), str(model.summary())
from bayes_cnb.cli import main
data.X[:5].to_csv("people.csv", index=False)
assert main("predict model.nc people.csv --interval 0.9 -o scores.csv".split()) == 0
print([name for name in sys.modules if name.startswith(("pymc", "arviz", "pytensor"))])
"""
    assert run_python(FIT_SCRIPT + code, tmp_path).stdout == "[]\n"


def test_fit_command_imports_no_library_that_it_does_not_use(tmp_path):
    code = """
from bayes_cnb.cli import main
data.X.assign(days=data.duration, ended=data.event).to_csv("spells.csv", index=False)
assert main("fit spells.csv --duration days --event ended -o model.nc".split()) == 0
unused_modules = {"scipy.stats", "scipy.interpolate", "matplotlib", "sqlglot", "xarray"}
print(unused_modules & set(sys.modules))
"""
    assert run_python(FIT_SCRIPT + code, tmp_path).stdout.endswith("set()\n")


def test_help_imports_no_numerical_library(tmp_path):
    code = """
import sys
from bayes_cnb.cli import COMMANDS, main
assert {main([command.__name__, "--help"]) for command in COMMANDS} == {main(["--help"])} == {0}
print({"numpy", "pandas", "numba"} & set(sys.modules))
"""
    assert run_python(code, tmp_path).stdout.endswith("set()\n")


def test_package_exposes_names_and_subpackages_lazily(tmp_path):
    code = """
import bayes_cnb
assert {"CensoredNaiveBayes", "load", "assessment"} <= set(dir(bayes_cnb))
print(bayes_cnb.pymc.__name__, bayes_cnb.assessment.risk_bands.__name__)
"""
    assert run_python(code, tmp_path).stdout == "bayes_cnb.pymc risk_bands\n"


@pytest.fixture
def package_copy(tmp_path):
    """Return a copy of the package with only `_runtime`, a kernel and the modules it imports."""
    package = tmp_path / "bayes_cnb"
    shutil.copytree(
        Path(bayes_cnb.__file__).parent / "_runtime",
        package / "_runtime",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (package / "__init__.py").touch()
    (package / "sizes.py").write_text(SIZES_MODULE.format(width=4))
    (package / "lanes.py").write_text("from bayes_cnb.sizes import WIDTH")
    (package / "kernel.py").write_text(KERNEL_MODULE)
    return package


def run_kernel(package, **environment):
    """Return the kernel's result in a new process, and whether that process compiled it."""
    code = "from bayes_cnb.kernel import get_width; print(get_width())"
    environment["NUMBA_CACHE_DIR"] = ""
    process = run_python(code, package.parent, **environment)
    assert process.stderr in ("", COMPILATION_NOTICE)
    return int(process.stdout), process.stderr == COMPILATION_NOTICE


def test_kernel_recompiles_if_indirectly_imported_module_changes(package_copy):
    assert run_kernel(package_copy) == (4, True)
    assert run_kernel(package_copy) == (4, False)
    (package_copy / "sizes.py").write_text(SIZES_MODULE.format(width=16))
    assert run_kernel(package_copy) == (16, True)


def test_read_only_installation_compiles_once_into_user_cache(package_copy, tmp_path):
    # Permissions do not restrict root, but a regular file named __pycache__ does.
    for init_path in package_copy.rglob("__init__.py"):
        init_path.with_name("__pycache__").touch()
    expected_paths = sorted(package_copy.rglob("*"))
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    assert run_kernel(package_copy, **environment) == (4, True)
    assert run_kernel(package_copy, **environment) == (4, False)
    assert sorted(package_copy.rglob("*")) == expected_paths


def test_kernel_recompiles_if_cache_file_is_truncated(package_copy):
    run_kernel(package_copy)
    for pattern, size in [("*.nbi", 40), ("*.nbc", 500), ("*.nbi", 0)]:
        [cache_path] = package_copy.rglob(pattern)
        os.truncate(cache_path, size)
        assert run_kernel(package_copy) == (4, True)
    assert run_kernel(package_copy) == (4, False)


def test_concurrent_compilations_leave_valid_cache(package_copy):
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(run_kernel, 3 * [package_copy]))
    assert [width for width, _ in results] == [4, 4, 4]
    assert run_kernel(package_copy) == (4, False)


def test_package_imports_with_jit_disabled(tmp_path):
    code = "from bayes_cnb import CensoredNaiveBayes; from bayes_cnb.assessment import diagnose"
    assert run_python(code, tmp_path, NUMBA_DISABLE_JIT="1").stderr == ""


def test_fits_in_forked_processes_and_on_one_core_agree(tmp_path):
    code = """
import multiprocessing
def compute_log_likelihood(_): return fit_model().log_likelihood_
values = [compute_log_likelihood(0)]
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(set(values + pool.map(compute_log_likelihood, range(2))))
"""
    forked_output = run_python(FIT_SCRIPT + code, tmp_path).stdout
    serial_code = FIT_SCRIPT + "print({fit_model().log_likelihood_})"
    assert "," not in forked_output
    assert forked_output == run_python(serial_code, tmp_path, NUMBA_NUM_THREADS="1").stdout


def test_no_fit_loads_or_compiles_a_kernel_after_a_small_fit(tmp_path):
    code = """
from bayes_cnb import CensoredNaiveBayes, Dates, simulate, simulate_register
from bayes_cnb._runtime import compilation
from numba.core import event
CensoredNaiveBayes().fit([[0]] * 4, duration=[1, 2, 3, 4])
compilation._load_or_compile = None
data = simulate(40_000, levels=[5, 9, 9, 200], seed=0)
rules = Dates("start", "end", "2024-12-31", exit="exit", exits=["job", "training", "moved"])
with event.install_recorder("numba:compile") as recorder:
    CensoredNaiveBayes().fit(simulate_register(30_000, seed=0).drop(columns="person"), rules)
    for prior in ("smooth", "flat", "dirichlet"):
        CensoredNaiveBayes(prior=prior).fit(data.X, duration=data.duration, event=data.event)
print(len(recorder.buffer))
"""
    assert run_python(code, tmp_path).stdout == "0\n"


def test_fits_in_parallel_threads_agree():
    data = simulate(70_000, levels=[5] * 9, seed=0)

    def fit_model(_):
        return (
            CensoredNaiveBayes().fit(data.X, duration=data.duration, event=data.event).class_prior_
        )

    expected = fit_model(None)
    with ThreadPoolExecutor(4) as pool:
        for class_prior in pool.map(fit_model, range(4)):
            np.testing.assert_allclose(class_prior, expected, atol=1e-9)

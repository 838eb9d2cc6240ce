"""Run the saved models, the notebooks and the code blocks of the documentation."""

import re
import shlex
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]


def extract_code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def count_figures(notebook):
    return sum(
        "image/png" in output.get("data", ())
        for cell in notebook.cells
        for output in cell.get("outputs", ())
    )


@pytest.mark.parametrize("name", ["smooth", "mcccle", "sampled", "exits", "frailty"])
def test_saved_model_reproduces_stored_predictions(run_command, name):
    model_path, table_path = ROOT / "models" / f"{name}.nc", ROOT / "models" / "people.csv"
    options = ["--times", "90,365", "--interval", "0.9", "-o", "out.csv"]
    run_command(["predict", str(model_path), str(table_path), *options])
    actual, expected = pd.read_csv("out.csv"), pd.read_csv(model_path.with_suffix(".csv"))
    point_columns = ["person", "survival_90", "survival_365"]
    pd.testing.assert_frame_equal(actual[point_columns], expected[point_columns], rtol=1e-9)
    # Formats 1 and 2 are migrated to the current discrepancy, which moves their bounds.
    tolerances = {"frailty": 1e-6, "exits": 0.025}
    pd.testing.assert_frame_equal(actual, expected, atol=tolerances.get(name, 0.015))


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_executes_and_matches_stored_figure_count(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    stored_count = count_figures(notebook)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_figures(notebook) == stored_count > 0


def test_how_to_commands_write_expected_outputs(run_command):
    for block in extract_code_blocks("docs/how-to.md", "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line)
            assert program == "bayes-cnb"
            run_command(arguments)
    scores, register = pd.read_csv("scores.csv"), pd.read_csv("register.csv")
    assert scores["person"].tolist() == register["person"][register["end"].isna()].tolist()
    assert (scores["band"] == 1).mean() == pytest.approx(0.2, abs=0.01)
    # The simulated register is stationary, so with entrants the caseload is nearly constant.
    running_counts = pd.read_csv("caseload.csv").query("state == 'running'")
    totals = running_counts.groupby("time")["baseline"].sum()
    assert totals.tolist() == pytest.approx([len(scores)] * 3, rel=0.1)
    assert all(Path(name).exists() for name in ("report.html", "person.html", "caseload.png"))
    assert "survival_ahead_180" in Path("scoring.sql").read_text()


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/pymc.md", "docs/contrasts.md"]
)
def test_python_code_blocks_execute(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(extract_code_blocks(page, "python")), namespace)
    assert namespace["model"].converged_

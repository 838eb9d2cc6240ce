import numpy as np
import pandas as pd
import pytest
from sksurv.nonparametric import cumulative_incidence_competing_risks

from bayes_cnb import CensoredNaiveBayes, Dates, InputError, assessment, simulate_register

EXITS = ["job", "training", "moved"]
RULES = Dates("start", "end", "2024-12-31", "exit", id="person", exits=EXITS)


@pytest.fixture(scope="module")
def held_out():
    return simulate_register(6_000, seed=7)


@pytest.fixture(scope="module")
def result(exits_model, held_out):
    return assessment.evaluate(exits_model, held_out, times=[180])


def test_by_exit_matches_aalen_johansen(exits_model, held_out, result):
    spells = RULES.read(held_out).spells
    codes = (spells.exit.astype(int) + 1) * spells.event
    times, incidence = cumulative_incidence_competing_risks(codes, spells.duration)
    table = result.by_exit()
    assert table["exit"].tolist() == EXITS
    np.testing.assert_allclose(table["observed"], incidence[1:, times == 180].ravel(), atol=1e-9)
    np.testing.assert_allclose(
        table["predicted"], exits_model.predict_incidence(held_out, [180]).mean()
    )
    assert table["observed"].sum() + result.overall()["observed"][0] == pytest.approx(1)
    assert table["skill"][0] > 0.1 > abs(table["skill"][2])


def test_plot_exits_stacks_observed_and_predicted_incidence(result):
    [axes] = assessment.plot_exits(result).axes
    stacked_incidence = result.by_exit()["observed"].cumsum()
    for area, top in zip(axes.collections, [*stacked_incidence, 1], strict=True):
        x, y = area.get_paths()[0].vertices.T
        assert y[np.abs(x - 180) < 1].max() == pytest.approx(top, abs=0.005)
    np.testing.assert_allclose(axes.lines[0].get_ydata(), result.by_exit()["predicted"].cumsum())


def test_capacity_for_exit_matches_direct_counts(exits_model, held_out):
    result = assessment.back_test(exits_model, held_out, "2023-12-31", times=[180], ahead=True)
    job_result = result.for_exit("job")
    [capacity] = job_result.capacity([0.2]).itertuples()
    selected = result.predictions.probabilities[1, 0] >= capacity.threshold
    has_job = (result.frame["exit"] == "job") & (result.frame["end"] <= "2024-06-28")
    assert capacity.exited == pytest.approx(has_job[selected].mean())
    assert capacity.exited > has_job.mean() + 0.1
    assert capacity.reached == pytest.approx(selected[has_job].mean())
    assert job_result.to_dict()["skill"]["180"] > 0.03
    with pytest.raises(InputError, match="no exit 'jobs'"):
        result.for_exit("jobs")


def test_cross_validate_keeps_exit_missing_from_a_fold(held_out):
    spells, X = RULES.read(held_out).spells, held_out[["age", "education"]]
    exit = pd.Series(np.array(EXITS, object)[spells.exit]).where(spells.event)
    exit[exit.first_valid_index()] = "prison"
    table = assessment.cross_validate(
        CensoredNaiveBayes(), X, duration=spells.duration, exit=exit, times=[180], folds=2
    ).by_exit()
    assert table["exit"].tolist() == ["job", "moved", "prison", "training"]
    assert (table["calibration_gap"].abs() < 0.01).all()


def test_evaluate_and_report_commands_accept_target_exit(
    exits_model, held_out, run_command, tmp_path
):
    exits_model.save("model.nc")
    held_out.to_csv("new.csv", index=False)
    output = run_command("evaluate model.nc new.csv --times 180 --target job").out
    assert all(
        fragment in output for fragment in ("for the exit 'job'", "Aalen-Johansen", "exited")
    )
    run_command("report model.nc new.csv --times 180 --target job -o report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "leave by “job” within 180 days" in page
    assert all(f"<td>{exit}</td>" in page for exit in EXITS)
    assert "hypothetical" not in page

import numpy as np
import pandas as pd
import pytest

from bayes_cnb import CensoredNaiveBayes, InputError, assessment

pytestmark = pytest.mark.filterwarnings("ignore::bayes_cnb.InputWarning")


def read_scoring_table(path):
    dtypes = {"feature": str, "level": str}
    table = pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values="")
    return table.fillna(dict.fromkeys(dtypes, ""))


def score_with_basic_steps(table, people):
    """Return survival by steps 1, 2 and 4 of docs/export.md, ignoring other kinds of row."""
    classes = table.filter(like="class_")
    logits = np.zeros((len(people), 1)) + classes[table["kind"] == "prior"].sum().to_numpy()
    for i, row in table[table["kind"].isin(["bin", "label", "missing"])].iterrows():
        value = people[row["feature"]]
        if row["kind"] == "bin":
            matches = value.notna() & ~(value <= row["above"]) & ~(value > row["up_to"])
        else:
            matches = value.isna() if row["kind"] == "missing" else value == row["level"]
        logits[matches] += classes.loc[i].to_numpy()
    p = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return p @ classes[table["kind"] == "horizon"].to_numpy().T


def score_with_all_steps(table, person):
    """Return {(exit or "", horizon): probability} for `person`, by docs/export.md."""
    rows_by_rule = {}
    for row in table:
        rows_by_rule.setdefault(row["rule"], []).append(row)

    def select_rows(rule, feature=None):
        return [row for row in rows_by_rule.get(rule, []) if feature in (None, row["feature"])]

    def get_vector(row, prefix):
        return np.array([value for name, value in row.items() if name.startswith(prefix)])

    def select_bin(bins, value):
        return [row for row in bins if not (value <= row["above"] or value > row["up_to"])]

    matched_rows = select_rows("prior")
    for name, value in person.items():
        if pd.isna(value):
            matched_rows += select_rows("missing", name)
        elif select_rows("bin", name):
            matched_rows += select_bin(select_rows("bin", name), value)
        else:
            label_rows = [
                r for r in select_rows("label", name) if r["level"].removeprefix("'") == str(value)
            ]
            matched_rows += label_rows or select_rows("other", name)
    for n, name in enumerate(dict.fromkeys(row["feature"] for row in select_rows("sum")), 1):
        points = sum(row[f"points_{n}"] for row in matched_rows)
        matched_rows += select_bin(select_rows("sum", name), points)
    p = np.exp(sum(get_vector(row, "class_") for row in matched_rows))
    p /= p.sum()

    def compute_dot_product(row):
        return p @ get_vector(row, "class_")

    predictions = {
        (row["feature"], float(row["level"])): compute_dot_product(row)
        for row in select_rows("horizon") + select_rows("incidence")
    }
    if select_rows("hazard"):
        ending = np.array([compute_dot_product(row) for row in select_rows("ending")])
        later = compute_dot_product(*select_rows("later"))
        ratios = np.log(1 + ending.sum() / later) * ending / ending.sum()
        ratios += get_vector(*select_rows("floor"), "exit_")
    for row in select_rows("hazard"):
        hazards = ratios * get_vector(row, "exit_")
        for time in [t for exit, t in predictions if not exit and t >= float(row["level"])]:
            exit_probability = predictions["", time] * (1 - np.exp(-hazards.sum()))
            predictions["", time] -= exit_probability
            for exit, hazard in zip(select_rows("ending"), hazards, strict=True):
                if exit["feature"]:
                    predictions[exit["feature"], time] += exit_probability * hazard / hazards.sum()
    return predictions


def test_full_algorithm_reproduces_survival_and_incidence(full_model, edge_case_rows, run_command):
    full_model.save("model.nc")
    run_command("export model.nc --times 300,0,20.5,150,200 -o scoring.csv")
    times, table = [300, 0, 20.5, 150, 200], read_scoring_table("scoring.csv").to_dict("records")
    actual = pd.DataFrame(
        [score_with_all_steps(table, person) for person in edge_case_rows.to_dict("records")]
    )
    expected = full_model.predict_survival(edge_case_rows, times)
    np.testing.assert_allclose(actual[[("", time) for time in times]], expected, atol=1e-12, rtol=0)
    if full_model.fitted.grid.exits:
        expected = full_model.predict_incidence(edge_case_rows, times)
        np.testing.assert_allclose(actual[[*expected]], expected, atol=1e-12, rtol=0)


def test_basic_algorithm_reproduces_survival_at_numeric_limits(
    competing_risks_data, edge_case_rows, run_command
):
    X, duration, exit = competing_risks_data
    model = CensoredNaiveBayes([10, 50], prior="dirichlet", features=["age", "wage"])
    model.fit(X, duration=duration, event=exit.notna()).save("model.nc")
    run_command("export model.nc --times 7,50 -o scoring.csv")
    people = edge_case_rows.copy()
    people.loc[:1, "age"] = model.fitted.design.features[0].limits
    expected = model.predict_survival(people, [7, 50])
    np.testing.assert_allclose(
        score_with_basic_steps(read_scoring_table("scoring.csv"), people), expected, atol=1e-12
    )


@pytest.mark.parametrize(
    ("settings", "time"),
    [
        ({"features": ["age", "wage", "insured"]}, 50),
        ({"features": ["region"]}, 50),
        ({"features": ["age"]}, 200),
        ({"features": ["town"], "prior": "dirichlet"}, 50),
    ],
    ids=["derived features", "pooled labels", "the tail", "a label with an apostrophe added"],
)
def test_basic_algorithm_raises_if_table_needs_more_steps(competing_risks_data, settings, time):
    X, duration, exit = competing_risks_data
    X = X.assign(region=X["town"].replace("=1+1", "north"))
    model = CensoredNaiveBayes([10, 50, 100], **settings)
    model.fit(X, duration=duration, event=exit.notna())
    with pytest.raises(KeyError, match="kind"):
        score_with_basic_steps(assessment.scoring_table(model, [time]), X)


def test_table_omits_values_of_fewer_than_five_people(full_model):
    table = assessment.scoring_table(full_model, [50, 300])
    key_columns = table.iloc[:, :5].to_csv()
    assert (
        "Upper Town" in key_columns and "hamlet" not in key_columns and "71.25" not in key_columns
    )


def test_scoring_table_raises_if_training_data_are_left_truncated(make_featureless_frame):
    duration = 5 + np.random.default_rng(0).exponential(3, 300)
    model = CensoredNaiveBayes().fit(
        make_featureless_frame(300), duration=duration, entry=np.full(300, 5)
    )
    with pytest.raises(InputError, match="export SQL instead, with `elapsed`"):
        assessment.scoring_table(model, [7])

"""The commands that create data and models: `demo`, `simulate` and `fit`."""

from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from cyclopts import Parameter

import bayes_cnb
from bayes_cnb.cli.options import (
    Count,
    File,
    FileOptions,
    Names,
    Numbers,
    Output,
    SpellOptions,
    TableOutput,
    print_message,
)


@Parameter(name="*", group="The model")
@dataclass(frozen=True)
class ModelOptions:
    """Each option sets the parameter of the same name in `CensoredNaiveBayes`."""

    features: Names = None
    """The feature columns; by default all but identifiers, dates and the outcome."""
    include: Names = None
    """Columns to use although they look like an identifier or the outcome."""
    categorical: Names = None
    """Columns to treat as categorical, even if they hold numbers."""
    prior: str = "smooth"
    """One of smooth, flat (the MCCCLE) and dirichlet; or an earlier MODEL.nc to borrow from."""
    prior_weight: float = 1.0
    """The weight of the earlier model, from 0 to 1."""
    concentration: float | None = None
    """The concentration of the Dirichlet prior, at least 1."""
    objective: Literal["conditional", "joint"] = "conditional"
    """The likelihood to maximise; joint is classical naive Bayes."""
    edges: Numbers = None
    """The upper bounds of the classes; by default chosen from the data."""


@Parameter(name="*", group="Sampling")
@dataclass(frozen=True)
class SamplingOptions:
    """Each option sets the parameter of the same name in `CensoredNaiveBayes`."""

    draws: Count = 0
    """NUTS draws for each chain; with none, intervals come from the Laplace approximation."""
    chains: Count = 4
    """The number of NUTS chains."""
    random_state: Annotated[Count, Parameter(name="--seed")] = 0
    """The seed of the random draws."""


def demo(*, sampling_options: SamplingOptions = SamplingOptions()) -> None:
    """Fit real unemployment spells and show the result.

    Example: bayes-cnb demo --draws 1000
    """
    from bayes_cnb.demo import show_demo

    show_demo(**asdict(sampling_options))


def simulate(*, rows: Count = 20_000, seed: Count = 0, output: TableOutput = None) -> None:
    """Write a simulated register extract.

    Example: bayes-cnb simulate --rows 20000 -o register.csv
    """
    bayes_cnb.write_table(bayes_cnb.simulate_register(rows, seed=seed), output)
    print_message(f"{rows:,} simulated spells, extracted on {bayes_cnb.datasets.EXTRACT_DATE}")


def fit(
    file: File,
    /,
    *,
    output: Output,
    exclude: Names = None,
    model_options: ModelOptions = ModelOptions(),
    spell_options: SpellOptions = SpellOptions(),
    sampling_options: SamplingOptions = SamplingOptions(),
    file_options: FileOptions = FileOptions(),
) -> None:
    """Fit a model to a file of spells.

    Example: bayes-cnb fit spells.csv --duration spell --event censor1 -o model.nc

    Parameters
    ----------
    exclude
        Columns to exclude from the features.
    """
    # `CensoredNaiveBayes.fit` and `save` call these. The class would also import scikit-learn.
    from bayes_cnb.estimator.storage import write_model
    from bayes_cnb.estimator.training import fit_model
    from bayes_cnb.spells.rules import resolve_outcome

    rules = spell_options.build_rules(file_options)
    table = file_options.open_table(file, exclude=exclude or ())
    settings = asdict(model_options) | asdict(sampling_options)
    fitted = fit_model(table, resolve_outcome(table, rules), settings)
    write_model(fitted, settings, output)
    print(bayes_cnb.Summary(fitted))
    print_message(f"saved {output}")

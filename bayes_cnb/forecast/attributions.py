"""Attribute each prediction to the features by integrated gradients, and describe the largest."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayes_cnb._runtime.compilation import Codes, Matrix, compile_kernel
from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.threads import map_in_threads, split_rows
from bayes_cnb.features.design import Design, RiskScore
from bayes_cnb.features.feature import Feature
from bayes_cnb.forecast.batches import Batch
from bayes_cnb.forecast.fitted import Fitted
from bayes_cnb.forecast.predictions import predict_point
from bayes_cnb.io.columns import encode_labels, get_column, to_numbers
from bayes_cnb.likelihood.prediction import (
    PredictionQuery,
    Predictor,
    predict_probability,
    predict_with_jacobian,
)
from bayes_cnb.likelihood.tables import center_logits

_ROWS_PER_CHUNK = 2_048  # sized for the CPU cache
_NODE_COUNT = 3  # of the Gauss-Legendre quadrature along the path


class Attributions(NamedTuple):
    """For each row, `prediction` equals `reference` plus the sum of its `contributions`."""

    prediction: np.ndarray
    reference: np.ndarray  # the prediction for the average person
    contributions: np.ndarray  # features by rows


def compute_attributions(fitted: Fitted, codes: np.ndarray, query: PredictionQuery) -> Attributions:
    """Return equation (reasons) for a query with one horizon."""
    design, logits, row_count = fitted.design, _compute_path_logits(fitted), codes.shape[1]
    nodes, node_weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    node_predictors = [_build_predictor(fitted, logits, (1 + node) / 2) for node in nodes]
    origin = _build_predictor(fitted, logits, 0.0)
    unseen_rows = design.row_count + np.arange(len(codes), dtype=np.uint16)[:, None]
    prediction = predict_point(fitted, codes, query)[:, 0]
    reference = np.empty(row_count)
    contributions = np.empty((len(design.features), row_count))

    def attribute_chunk(rows: slice) -> None:
        path_codes = np.where(codes[:, rows] == design.row_count, unseen_rows, codes[:, rows])
        chunk_query = query.select_rows(rows)
        reference[rows] = predict_probability(origin, path_codes[:0], chunk_query)[0, :, 0]
        mean_gradients = np.zeros((path_codes.shape[1], logits.shape[1]))
        for predictor, weight in zip(node_predictors, node_weights / 2, strict=True):
            _, jacobian = predict_with_jacobian(predictor, path_codes, chunk_query)
            mean_gradients += weight * jacobian.logits[:, 0]
        terms = _compute_dot_products(logits, path_codes, mean_gradients)
        terms = _redistribute_derived(design, codes[:, rows], terms)
        # The quadrature error is distributed in proportion to the terms' magnitudes.
        residual = prediction[rows] - reference[rows] - terms.sum(axis=0)
        magnitudes = np.abs(terms)
        contributions[:, rows] = terms + residual * magnitudes / (magnitudes.sum(axis=0) + 1e-300)

    map_in_threads(attribute_chunk, split_rows(row_count, _ROWS_PER_CHUNK), row_count)
    return Attributions(prediction, reference, contributions)


def predict_reference(fitted: Fitted, query: PredictionQuery) -> np.ndarray:
    """Return the average person's probability at each horizon of a query for one row."""
    origin = _build_predictor(fitted, _compute_path_logits(fitted), 0.0)
    return predict_probability(origin, np.empty((0, 1), np.uint16), query)[0, 0]


def describe_top_contributions(
    design: Design, batch: Batch, contributions: np.ndarray, top: int
) -> list[np.ndarray]:
    """Return, for each of the `top` ranks, a sentence per running row of `batch`.

    An example is "Age 58 raises the chance by 6 points". A contribution that rounds to 0 gives NaN.
    """
    if not isinstance(top, Integral) or top < 0:
        raise InputError(f"`top` must be a non-negative integer, such as 3: found {top!r}.")
    ranking = np.argsort(-np.abs(contributions), axis=0, kind="stable")[:top]
    points = np.nan_to_num(100 * np.take_along_axis(contributions, ranking, axis=0))
    points = np.where(np.abs(points) < 1, points.round(1), points.round())

    subjects = np.empty(ranking.shape, object)
    for index, feature in enumerate(design.features):
        ranks, rows = np.nonzero(ranking == index)
        values = get_column(batch.frame, feature.name)[batch.is_running].iloc[rows]
        is_unseen = batch.codes[index, rows] == design.row_count
        subjects[ranks, rows] = _format_subjects(feature, values, is_unseen)

    unique_points, inverse = np.unique(points.ravel(), return_inverse=True)
    predicates = np.array([_format_predicate(value) for value in unique_points], object)
    sentences = subjects + predicates[inverse].reshape(ranking.shape)
    return list(np.where(points == 0, np.nan, sentences))


def _compute_path_logits(fitted: Fitted) -> np.ndarray:
    """Return the average person's logits in row 0, and each level's difference from them.

    An unseen value has logits of 0 before centring, so a row for it is appended for each feature.
    """
    design = fitted.design
    centered = center_logits(fitted.tables, design.bounds, fitted.margins)
    logits = np.vstack([centered, (centered - fitted.tables)[design.bounds[:-1]]])
    for risk_score, rows in design.spans:
        if isinstance(risk_score, RiskScore):
            logits_at_zero = centered[rows.start + np.searchsorted(risk_score.cuts, 0.0)]
            logits[0] += logits_at_zero
            logits[rows] -= logits_at_zero
    return logits


def _build_predictor(fitted: Fitted, logits: np.ndarray, fraction: float) -> Predictor:
    """Return the predictor at `fraction` of the line from the average person to any row."""
    return Predictor.from_logits(np.vstack([logits[0], fraction * logits[1:]]), fitted.baseline)


def _redistribute_derived(design: Design, codes: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return the terms of the input columns, after adding those of the derived features.

    A risk score's term is split in proportion to its inputs' points, an interaction's equally.
    """
    column_count = len(design.features)
    input_count = column_count + len(design.interactions)
    for risk_score, term in zip(design.risk_scores, terms[input_count:], strict=True):
        points = np.append(risk_score.points, 0).take(codes[:input_count], mode="clip")
        total = points.sum(axis=0)
        term_per_point = np.divide(term, total, out=np.zeros(len(term)), where=total != 0)
        terms[:input_count] += points * term_per_point
    for interaction, term in zip(design.interactions, terms[column_count:input_count], strict=True):
        terms[interaction.parents] += term / 2
    return terms[:column_count]


@compile_kernel
def _compute_dot_products(logits: Matrix, codes: Codes, gradients: Matrix) -> np.ndarray:
    """Return logits[codes[feature, row]] · gradients[row], features by rows."""
    products = np.empty(codes.shape)
    for row in range(len(gradients)):
        for feature in range(len(codes)):
            level_logits, total = logits[codes[feature, row]], 0.0
            for k in range(len(level_logits)):
                total += level_logits[k] * gradients[row, k]
            products[feature, row] = total
    return products


def _format_subjects(feature: Feature, values: pd.Series, is_unseen: np.ndarray) -> np.ndarray:
    """Return the subject of each row's sentence, such as "Age 58"."""
    name = feature.name.replace("_", " ").strip()
    if feature.cuts is None:
        indices, labels = encode_labels(values)
        texts = [label and f"“{label}”" for label in labels]
    else:
        indices, numbers = pd.factorize(to_numbers(values))
        texts = [f"{number:,.0f}" if abs(number) >= 1e4 else f"{number:.4g}" for number in numbers]
    prefix, missing_subject = name[:1].upper() + name[1:], f"Having no {name} on record"
    # A missing value has the index −1.
    subjects = [f"{prefix} {text}" if text else missing_subject for text in [*texts, ""]]
    suffixes = np.array(["", ", which is new to the model,"], object)
    return np.asarray(np.array(subjects, object)[indices] + suffixes[is_unseen.astype(int)])


def _format_predicate(points: float) -> str:
    magnitude = f"{abs(points):g}"
    verb = "raises" if points > 0 else "lowers"
    noun = "point" if magnitude == "1" else "points"
    return f" {verb} the chance by {magnitude} {noun}"

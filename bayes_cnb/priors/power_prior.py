"""The power prior: a smooth prior centred on a historical model, mapped onto the new fit."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_cnb._runtime.errors import InputError, format_list
from bayes_cnb.features.cells import Cells
from bayes_cnb.features.design import Design, Interaction, RiskScore
from bayes_cnb.features.feature import Feature
from bayes_cnb.features.levels import merge_rare_levels
from bayes_cnb.features.recoding import recode_cells
from bayes_cnb.io.columns import normalize_label
from bayes_cnb.likelihood.baseline import BaselineHazard
from bayes_cnb.likelihood.censored import Likelihood
from bayes_cnb.likelihood.prediction import PredictionQuery, Predictor, predict_probability
from bayes_cnb.likelihood.subsampling import get_sampling_keys, replace_codes
from bayes_cnb.likelihood.tables import center_logits, repeat_per_level
from bayes_cnb.priors.base import FitResult
from bayes_cnb.priors.smooth.bases import FeatureBasis, TermKind, build_column_basis
from bayes_cnb.priors.smooth.penalized_model import PenalizedModel, TableLikelihood
from bayes_cnb.priors.smooth.prior import SmoothPrior, compute_estimate
from bayes_cnb.spells.product_limit import MIN_SPELL_COUNT

_LINEARIZATION_STEP = 1e-3
_BASELINE_MIXTURE_WEIGHT = 0.002  # keeps every class probability positive

_HETEROGENEITY = 0.05  # an effect's variance between populations, relative to the smooth prior's
_PRIOR_EVENT_COUNT = 45  # the effective sample size of the smooth prior for a typical effect
_LOG_HAZARD_LEVEL_SD = 0.5  # of the change in the baseline log hazard: its level
_LOG_HAZARD_SHAPE_SD = 0.25  # and its shape over time
_COSINE_COUNT = 8
_MIN_LEVEL_WEIGHT = 0.01  # in spells
_REJECTION_MARGIN = 3.0  # in expected log-likelihood


@dataclass(frozen=True, eq=False, repr=False)
class HistoricalModel:
    """The fields of a fitted model that a power prior needs."""

    design: Design
    baseline: BaselineHazard
    tables: np.ndarray
    margins: np.ndarray
    unit: str | None

    def __repr__(self) -> str:
        return f"<earlier model of {format_list(self.design.names) or 'no features'}>"

    def validate_compatibility(
        self, design: Design, exits: tuple[str, ...], unit: str | None
    ) -> None:
        """Raise InputError if `unit` or `exits` differ, or `design` shares no feature."""
        if unit and self.unit not in (None, unit):
            raise InputError(
                f"the prior model counts time in {self.unit}, not {unit}. Fit both in one unit."
            )
        historical_exits = self.baseline.grid.exits
        if set(exits) != set(historical_exits):
            raise InputError(
                "the prior model must have the same competing exits: it has "
                f"{format_list(historical_exits) or 'none'}, and these spells have "
                f"{format_list(exits) or 'none'}. List the same exits for both."
            )
        if self.design.features and not self._match_features(design):
            raise InputError(
                f"the prior model reads {format_list(self.design.names)}, and none of those is a "
                "feature here. Give the columns the same names."
            )

    def extend_design(self, design: Design) -> tuple[Design, np.ndarray]:
        """Return `design` with this model's derived features, and this model's code for each row.

        A level that this model lacks has the code `self.design.row_count`.
        """
        unseen_code, feature_map = self.design.row_count, self._match_features(design)
        codes = np.append(0, np.full(design.row_count - 1, unseen_code)).astype(np.uint16)
        for historical_index, index in feature_map.items():
            feature, rows = design.column_spans[index]
            first_code = int(self.design.bounds[historical_index])
            historical_feature = self.design.features[historical_index]
            historical_feature.encode(feature.example_values, first_code, unseen_code, codes[rows])

        derived_spans = self.design.spans[len(self.design.features) :]
        for interaction, (_, rows) in zip(self.design.interactions, derived_spans, strict=False):
            if feature_map.keys() >= set(interaction.parents):
                mapped = self._map_interaction(interaction, design, feature_map, codes)
                design = replace(design, interactions=(*design.interactions, mapped))
                codes = np.append(codes, np.arange(rows.start, rows.stop))

        for risk_score in self.design.risk_scores:
            points = np.pad(risk_score.points, (0, unseen_code + 1 - len(risk_score.points)))
            name = design.make_unique_name(risk_score.name)
            mapped_score = replace(risk_score, name=name, points=points[codes].tolist())
            design = replace(design, risk_scores=(*design.risk_scores, mapped_score))
        first_risk_code = self.design.bounds[-1 - len(self.design.risk_scores)]
        return design, np.append(codes, np.arange(first_risk_code, unseen_code))

    def compute_logits(self, baseline: BaselineHazard) -> np.ndarray:
        """Return the mean logits and then each code's effect, on the classes of `baseline`."""
        effects = center_logits(self.tables, self.design.bounds, self.margins)
        mean, effects[0] = effects[0].copy(), 0
        [mean_logits] = self._convert_classes(mean[None], baseline)

        def convert_effects(shifts: np.ndarray, step: float = 1.0) -> np.ndarray:
            return (self._convert_classes(mean + step * shifts, baseline) - mean_logits) / step

        # A risk score's table corrects the sum of the others, so they must remain additive.
        scores = self.design.risk_scores
        logits = convert_effects(effects, _LINEARIZATION_STEP if scores else 1.0)
        for index, score in enumerate(scores, len(self.design.all_features) - len(scores)):
            _, rows = self.design.spans[index]
            linear_parts = self._regress_on_score(effects, score)
            logits[rows] = convert_effects(linear_parts + effects[rows])
            logits[rows] -= convert_effects(linear_parts, _LINEARIZATION_STEP)
        logits[0] = mean_logits
        return np.vstack([logits, np.zeros_like(mean_logits)])  # the unseen code has no effect

    def _regress_on_score(self, effects: np.ndarray, score: RiskScore) -> np.ndarray:
        """Return the expected sum of the other features' `effects` in each bin of `score`."""
        points, point_count = np.array(score.points), len(score.points)
        weighted_points = self.margins[:point_count] * points
        slopes = weighted_points @ effects[:point_count] / (weighted_points @ points + 1e-12)
        cuts = np.pad(score.cuts, 1, "reflect", reflect_type="odd")
        return np.outer((cuts[1:] + cuts[:-1]) / 2 - weighted_points.sum(), slopes)

    def _convert_classes(self, profiles: np.ndarray, baseline: BaselineHazard) -> np.ndarray:
        """Return the log probabilities of the classes of `baseline`, for each row of logits."""
        # Each profile is scored as the one level of a row, under a zero intercept.
        intercept = np.zeros(self.baseline.grid.class_count)
        predictor = Predictor.from_logits(np.vstack([intercept, profiles]), self.baseline)
        codes = np.arange(1, len(profiles) + 1, dtype=np.uint16)[None]

        def predict_at_edges(exit_index: int | None) -> np.ndarray:
            query = PredictionQuery(baseline.grid.edges, exit=exit_index)
            return predict_probability(predictor, codes, query)[0]

        survival = predict_at_edges(None)
        exit_indices = [self.baseline.grid.exits.index(name) for name in baseline.grid.exits]
        incidences = [predict_at_edges(index) for index in exit_indices] or [1 - survival]
        increments = np.diff(np.stack(incidences, axis=-1), axis=1, prepend=0)
        probabilities = np.c_[increments.reshape(len(profiles), -1).clip(0), survival[:, -1]]
        return np.log(probabilities + _BASELINE_MIXTURE_WEIGHT * baseline.class_probabilities)

    def _match_features(self, design: Design) -> dict[int, int]:
        """Return a map from this model's feature indices to those of `design`, matched by name."""
        indices = {normalize_label(name): index for index, name in enumerate(design.names)}
        keys = [normalize_label(name) for name in self.design.names]
        return {index: indices[key] for index, key in enumerate(keys) if key in indices}

    def _map_interaction(
        self,
        interaction: Interaction,
        design: Design,
        feature_map: dict[int, int],
        codes: np.ndarray,
    ) -> Interaction:
        """Return `interaction` on the levels of `design`; new levels join the modal level."""
        groups = []
        for parent, historical_groups in zip(interaction.parents, interaction.groups, strict=True):
            _, historical_rows = self.design.spans[parent]
            _, rows = design.spans[feature_map[parent]]
            default_group = historical_groups[self.margins[historical_rows].argmax()]
            group_by_code = np.full(self.design.row_count + 1, default_group)
            group_by_code[historical_rows] = historical_groups
            groups.append(group_by_code[codes[rows]].tolist())
        name = design.make_unique_name(interaction.name)
        parents = [feature_map[parent] for parent in interaction.parents]
        return replace(interaction, name=name, parents=parents, groups=groups)


@dataclass(frozen=True)
class PowerPrior(SmoothPrior):
    """The historical prior to the power `weight`, times the smooth prior to 1 − `weight`."""

    historical_model: HistoricalModel
    weight: float = 1.0
    is_rejected: bool = False  # whether the fit without the historical model was selected

    name = "borrowing"

    @property
    def title(self) -> str:  # type: ignore[override]
        if self.is_rejected:
            return "MAP, smooth prior (the data outweigh the earlier model)"
        return f"MAP, prior from an earlier model with weight {self.weight:g}"

    def fit(self, likelihood: Likelihood, design: Design, has_sampling_weights: bool) -> FitResult:
        """Return the power prior's fit, unless the smooth prior's is significantly better.

        Only the smooth prior's fit selects interactions and risk scores from the new data.
        """
        smooth_fit = super().fit(*_drop_historical_levels(likelihood, design), has_sampling_weights)
        if not self.weight:
            return smooth_fit
        design, historical_codes = self.historical_model.extend_design(design)
        codes = design.extend_codes(likelihood.cells.codes)
        likelihood = replace_codes(likelihood, codes, design.bounds)
        level_weights = _floor_level_weights(likelihood)
        margins = level_weights / level_weights[0]
        component_count = smooth_fit.estimate.laplace.parameterization.component_count
        order_count = component_count // likelihood.grid.exit_count
        model = self._build_model(likelihood, design, historical_codes, margins, order_count)
        model = model.fit_variances(TableLikelihood(likelihood), 5, is_cold_start=True)
        estimate = compute_estimate(likelihood, model, level_weights, has_sampling_weights)
        estimate = replace(
            estimate,
            discrepancy_sd=smooth_fit.estimate.discrepancy_sd,
            release_factors=np.ones(len(estimate.mode)),
        )
        power_fit = FitResult(design, likelihood, level_weights, estimate)
        power_value, power_freedom = self._compute_expected_log_likelihood(power_fit)
        smooth_value, smooth_freedom = self._compute_expected_log_likelihood(smooth_fit)
        # Two standard errors of a log-likelihood ratio with these degrees of freedom.
        margin = max(np.sqrt(2 * abs(smooth_freedom - power_freedom)), _REJECTION_MARGIN)
        if smooth_value > power_value + margin:
            return replace(smooth_fit, prior=replace(self, is_rejected=True))
        return power_fit

    def _build_model(
        self,
        likelihood: Likelihood,
        design: Design,
        historical_codes: np.ndarray,
        margins: np.ndarray,
        order_count: int,
    ) -> PenalizedModel:
        """Return the model at the prior mean. New levels and columns have the smooth prior."""
        baseline, historical_baseline = likelihood.baseline, self.historical_model.baseline
        historical_event_count = historical_baseline.curve.event_counts.sum()
        # Variance and precision are relative to those of the smooth prior.
        variance = _HETEROGENEITY + 1 / (1 + historical_event_count / _PRIOR_EVENT_COUNT)
        precision = self.weight / variance + 1 - self.weight
        historical_fraction = self.weight / variance / precision

        bases = [FeatureBasis({}, len(feature)) for feature in design.all_features]
        level_keys = get_sampling_keys(likelihood).levels
        for index, (feature, rows) in enumerate(design.column_spans):
            is_new = historical_codes[rows] == self.historical_model.design.row_count
            scales = np.where(is_new, 1, precision**-0.5)
            level_margins = likelihood.margins[rows]
            bases[index] = _build_scaled_basis(feature, level_margins, level_keys[rows], scales)

        model = PenalizedModel.from_baseline(baseline)
        historical_logits = self.historical_model.compute_logits(baseline)[historical_codes]
        offset = historical_fraction * center_logits(historical_logits, design.bounds, margins)
        if (
            baseline.grid.edges[-1] > historical_baseline.grid.follow_up
            or baseline.min_elapsed < historical_baseline.min_elapsed
        ):
            offset[0] = model.offset[0]  # the historical baseline does not cover these times
        else:
            offset[0] += (1 - historical_fraction) * model.offset[0]
            orders = model.orders
            sds = np.where(orders == 0, _LOG_HAZARD_LEVEL_SD, _LOG_HAZARD_SHAPE_SD / (1 + orders))
            precisions = self.weight / sds**2 + (1 - self.weight) / model.intercept_variances
            model = replace(model, intercept_variances=1 / precisions)
        bases_by_key = dict(zip(design.keys, bases, strict=True))
        return replace(model, offset=offset).extend_terms(bases_by_key, order_count)

    def _compute_expected_log_likelihood(self, result: FitResult) -> tuple[float, float]:
        """Return the log-likelihood penalised as in AICc, and the effective degrees of freedom."""
        likelihood, estimate = result.likelihood, result.estimate
        whitening = self.build_log_posterior(likelihood, estimate).compute_whitening(estimate.mode)
        degrees_of_freedom = (1 - estimate.precision * whitening.compute_variances()).clip(0).sum()
        event_count = likelihood.baseline.event_counts.sum()
        correction = min(event_count / max(event_count - degrees_of_freedom - 1, 1), 2)
        log_likelihood = likelihood.weight_scale * estimate.log_likelihood
        return log_likelihood - correction * degrees_of_freedom, degrees_of_freedom


def _floor_level_weights(likelihood: Likelihood) -> np.ndarray:
    """Return positive level weights, so that levels absent from the new data have table entries."""
    bounds = likelihood.bounds
    weights = np.maximum(likelihood.level_weights, _MIN_LEVEL_WEIGHT / likelihood.weight_scale)
    feature_totals = np.add.reduceat(weights, bounds[:-1])[:, None]
    weights[1:] *= weights[0] / repeat_per_level(feature_totals, bounds)[:, 0]
    return weights


def _build_scaled_basis(
    feature: Feature, margins: np.ndarray, level_keys: np.ndarray, scales: np.ndarray
) -> FeatureBasis:
    """Return a column's basis times each level's scale. It also spans levels with no spells."""
    smoothed_margins = 0.8 * margins + 0.2 / len(margins)
    basis = build_column_basis(feature, smoothed_margins, level_keys, _COSINE_COUNT)
    columns = {}
    for kind, matrix in basis.columns.items():
        scaled = matrix * scales[:, None]
        # An uncentred term is confounded with the intercept, and its variance estimate diverges.
        columns[kind] = scaled if kind == TermKind.HIGH_CARDINALITY else scaled - margins @ scaled
    return basis._replace(columns=columns)


def _drop_historical_levels(likelihood: Likelihood, design: Design) -> tuple[Likelihood, Design]:
    """Return the likelihood and design without the rare levels kept for the historical model."""
    min_count = min(MIN_SPELL_COUNT, MIN_SPELL_COUNT / likelihood.weight_scale)
    features = []
    for feature, rows in design.column_spans:
        if feature.cuts is None:
            feature = merge_rare_levels(feature, likelihood.level_weights[rows], min_count)
        features.append(feature)
    merged_design = Design(tuple(features))
    cells = Cells(likelihood.cells.codes.copy(), likelihood.cells.spells)
    codes = recode_cells(cells, design, merged_design).codes
    return replace_codes(likelihood, codes, merged_design.bounds), merged_design

"""A linear head on fixed embeddings: logistic regression."""

import warnings

import numpy as np

from vendimia.evaluation.calibration import calibrate, enough_to_calibrate
from vendimia.models.head import Dense, scale_of
from vendimia.models.task import Task
from vendimia.training.regression import Points, moments_of

PENALTIES = (1.0, 30.0, 1000.0)


def fit_linear(training: Points, validation: Points, task: Task, penalty: float | None = None) -> Dense:
    """Without a `penalty`, it takes the one that does best on validation."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    (mean, spread), training = moments_of(training), training.loaded()
    scale, held_out = scale_of(spread), validation[: enough_to_calibrate(len(task.classes))].loaded()

    def solved(penalty: float) -> Dense:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(alpha=penalty, max_iter=300)
            model.fit((training.embeddings - mean) / scale, training.codes, training.weights)
        weight, bias = model.coef_ / scale, model.intercept_ - model.coef_ @ (mean / scale)
        if len(task.classes) == 2:  # scikit-learn gives one row, for the second class against the first
            weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
        return Dense([(weight.astype(np.float32), bias.astype(np.float32))])

    def loss(head: Dense) -> float:
        return calibrate(task, head.logits(held_out.embeddings), held_out.codes, held_out.weights, None).loss

    return min(map(solved, [penalty] if penalty else PENALTIES), key=loss)

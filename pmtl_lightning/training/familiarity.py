"""Solving a `Familiarity`, from features of rows that the encoder was not trained on. No label is read."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmtl_lightning.networks.familiarity import CENTRES, Familiarity
from pmtl_lightning.networks.level import class_means

FEWEST_ROWS, MOST_ROWS = 16, 1500
FEWEST_IN_A_CENTRE = 3  # so that no centre is one row's features
SHRINKAGE = 0.1
USUAL_SHARE = 0.99
SLACK_ROWS = 10  # few rows show too little of the tail


def fit_familiarity(features: Tensor, predicted: Tensor) -> Familiarity:
    if len(features) < FEWEST_ROWS:
        return Familiarity(features.shape[1])
    halves = (slice(0, None, 2), slice(1, None, 2))
    order = predicted.argsort(stable=True)  # so that each half has each leaf
    features, predicted = features[order], predicted[order]
    distances = torch.cat(
        [_shaped(features[own], predicted[own]).distances(features[other]) for own, other in (halves, halves[::-1])]
    )
    familiarity = _shaped(features, predicted)
    edge = distances.quantile(USUAL_SHARE).maximum(distances.mean() + 3 * distances.std())
    familiarity.scale.fill_(1 / edge.clamp(min=1e-4) / (1 + SLACK_ROWS / len(features)))
    return familiarity


def _shaped(features: Tensor, predicted: Tensor) -> Familiarity:
    familiarity, units = Familiarity(features.shape[1]), F.normalize(features)
    sizes = predicted.bincount()
    largest = sizes.argsort(descending=True, stable=True)[: CENTRES - 1]
    largest = largest[sizes[largest] >= FEWEST_IN_A_CENTRE]
    familiarity.centres[:] = units.mean(0)
    if len(largest):
        means = class_means(units, predicted, len(sizes))[largest]
        others = units[~torch.isin(predicted, largest)]
        familiarity.centres[:] = others.mean(0) if len(others) >= FEWEST_IN_A_CENTRE else means[0]
        familiarity.centres[: len(largest)] = means
    _, singular, axes = torch.linalg.svd(familiarity.residuals(features), full_matrices=False)
    count = min(len(singular), len(familiarity.shares))
    spread, floor = singular.square() / len(units), SHRINKAGE * units.var(0).mean() + 1e-12
    beyond = floor + spread[count:].sum() / max(1, units.shape[1] - count)
    familiarity.axes[:, :count] = axes[:count].T
    familiarity.shares[:count] = 1 - beyond / (spread[:count] + floor)
    return familiarity

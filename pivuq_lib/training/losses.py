"""Likelihoods that several networks share."""

import math

from keras import ops

from pivuq_lib.core.measurement import DEGREES_OF_FREEDOM
from pivuq_lib.models.flipout import Tensor


def compute_student_t_loss(squared_error: Tensor, log_scale: Tensor) -> Tensor:
    """Compute the negative log density of a Student-t error with `DEGREES_OF_FREEDOM`.

    Parameters
    ----------
    squared_error : Tensor
        Squared error in px**2.
    log_scale : Tensor
        Natural logarithm of the scale in px; broadcast against `squared_error`.

    Returns
    -------
    Tensor
        The elementwise loss in nats.
    """
    nu = DEGREES_OF_FREEDOM
    constant = math.lgamma(nu / 2) - math.lgamma((nu + 1) / 2) + math.log(nu * math.pi) / 2
    log_term = ops.log1p(squared_error * ops.exp(-2 * log_scale) / nu)
    return constant + log_scale + (nu + 1) / 2 * log_term

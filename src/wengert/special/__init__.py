"""Elementwise special functions of real numbers, with the names and the conventions of `scipy.special`."""

from wengert.special.functions import (
    betainc,
    betaln,
    digamma,
    entr,
    erf,
    erfc,
    erfcx,
    erfinv,
    expit,
    gamma,
    gammainc,
    gammaincc,
    gammaln,
    i0,
    i0e,
    i1,
    i1e,
    log_expit,
    log_ndtr,
    logit,
    multigammaln,
    ndtr,
    ndtri,
    polygamma,
    rel_entr,
    xlog1py,
    xlogy,
)
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names

__all__ = [
    "betainc", "betaln", "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "expit", "gamma", "gammainc", "gammaincc",
    "gammaln", "i0", "i0e", "i1", "i1e", "log_expit", "log_ndtr", "logit", "multigammaln", "ndtr", "ndtri", "polygamma",
    "rel_entr", "xlog1py", "xlogy",
]  # fmt: skip

_explain_missing_names(__name__)

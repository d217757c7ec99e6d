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

__all__ = [
    "betainc", "betaln", "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "expit", "gamma", "gammainc", "gammaincc",
    "gammaln", "i0", "i0e", "i1", "i1e", "log_expit", "log_ndtr", "logit", "multigammaln", "ndtr", "ndtri", "polygamma",
    "rel_entr", "xlog1py", "xlogy",
]  # fmt: skip

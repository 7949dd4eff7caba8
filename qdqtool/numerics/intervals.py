"""The quantiles behind 95% confidence intervals."""

import numpy as np

Z_95 = 1.959964


def student_95(freedom: int) -> float:
    """The 97.5% quantile of Student's t, to within 2%."""
    return float(np.polyval([3.0, 2.56, 2.82, 2.37, Z_95], 1 / freedom))

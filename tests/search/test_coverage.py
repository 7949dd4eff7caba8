"""The coverage that remedies may spend is also what the winner may lack."""

from types import SimpleNamespace

import pytest

from qdqtool.search.coverage import keeps_coverage, spare_coverage


def covering(percent):
    return SimpleNamespace(coverage=percent, plan=SimpleNamespace(format="int8"))


@pytest.mark.parametrize(("full", "spare"), [(100, 4.5), (95.2, 0), (63, 5)])
def test_a_candidate_that_spends_the_spare_coverage_still_competes(full, spare):
    assert spare_coverage(covering(full)) == pytest.approx(spare)
    assert keeps_coverage(covering(full - spare), covering(full))
    assert not keeps_coverage(covering(full - spare - 1), covering(full))

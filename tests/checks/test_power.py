import pytest
from checks.contests import CONTESTS


@pytest.mark.slow
@pytest.mark.parametrize("case", CONTESTS)
def test_predicted_chance_is_within_five_points_of_simulation(case):
    predicted = CONTESTS[case].forecast().power().set_index("truth")
    for truth, (chance, gap) in CONTESTS[case].simulated().items():
        assert predicted.chance[truth] == pytest.approx(chance, abs=0.05)
        assert predicted.expected_gap[truth] == pytest.approx(gap, rel=0.3)

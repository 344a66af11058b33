import numpy as np
import pandas as pd
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from study.tables import study

import heldout as ho
from heldout import DataError
from heldout.study import Center, Encode, Impute, Transformer

LAST = ho.Holdout.of_units("h", [4, 5])


def people(**changes):
    table = {
        "animal": range(6),
        "age": [10, 20, 60, np.nan, 100, np.nan],
        "sex": ["m", "f", "m", None, "f", "f"],
        "volume": [3, 1, 4, 1, 5, 9],
    }
    return pd.DataFrame(table | changes)


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ([Center("age")], [-20, -10, 30, np.nan, 70, np.nan]),
        ([ho.Standardize("age")], np.array([-20, -10, 30, np.nan, 70, np.nan]) / 700**0.5),
        ([ho.Standardize("age", mean=50, sd=10)], [-4, -3, 1, np.nan, 5, np.nan]),
        ([Impute("age")], [10, 20, 60, 30, 100, 30]),
        ([Impute("age", "median"), Center("age")], [-17.5, -7.5, 32.5, -7.5, 72.5, -7.5]),
        ([Impute("age", value=0)], [10, 20, 60, 0, 100, 0]),
    ],
)
def test_constants_come_from_calibration_or_the_user(transforms, expected):
    s = study(people(), LAST, transforms=transforms)
    np.testing.assert_allclose(s.design["age"], expected)
    assert s.inputs["age"][0] == 10


def test_categories():
    s = study(people(), LAST, transforms=[Impute("sex"), Encode("sex", indicators=True)])
    assert s.design["sex"].tolist() == s.design["sex_m"].tolist() == [1, 0, 1, 1, 0, 0]
    table = people(sex=list("mfmfxf"))
    with pytest.raises(DataError, match="'x' in row 4, which calibration does not have"):
        study(table, LAST, transforms=Encode("sex"))
    s = study(table, LAST, transforms=Encode("sex", levels=["x", "m", "f"]))
    assert s.design["sex"].tolist() == [1, 2, 1, 2, 0, 2]
    with pytest.raises(DataError, match=r"OneHotEncoder failed.*'x'"):
        study(table, LAST, transforms=Transformer(OneHotEncoder(), "sex", into="is"))


def test_a_where_reads_the_inputs_and_a_new_split_learns_again():
    s = study(people(), ho.Holdout("h", "age > 50", "new_individuals"), transforms=Center("age"))
    assert s.frozen_transforms[0]["mean"] == 15
    assert s.split(LAST).frozen_transforms[0]["mean"] == 30
    assert s.frozen_transforms[0]["mean"] == 15


def test_principal_components_see_calibration_only():
    x = np.random.default_rng(0).normal(size=(6, 3))
    table = people(a=x[:, 0], b=x[:, 1], c=x[:, 2])
    used = PCA(2).fit(x)  # an earlier fit on everyone must be forgotten
    steps = [Transformer(used, list("abc"), into="pc"), Center("pc1", 0)]
    s = study(table, LAST, transforms=steps)
    centre = x[:4].mean(axis=0)
    expected = (x - centre) @ np.linalg.svd(x[:4] - centre)[2][:2].T
    np.testing.assert_allclose(s.design[["pc1", "pc2"]].abs(), np.abs(expected))
    np.testing.assert_array_equal(used.mean_, x.mean(axis=0))
    outside = StandardScaler().fit(pd.DataFrame({"a": [0.0, 4.0]}))
    s = study(table, LAST, transforms=Transformer(outside, "a", fitted=True))
    np.testing.assert_allclose(s.design["a"], (x[:, 0] - 2) / 2)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (ho.Standardize("sex"), "found 'm'"),
        (ho.Standardize("same"), "one value in calibration"),
        (ho.Standardize("age", sd=0), "sd=0"),
        (ho.Standardize("animal"), "would change 'animal'"),
        (Encode("sex"), "Impute"),
        (Transformer(PCA(1), ["same", "animal"]), "gives 1 columns"),
        (Transformer(StandardScaler(), "same", into=["age"]), "overwrite"),
        (PCA(1), "study.Transformer"),
    ],
)
def test_transforms_that_cannot_work(transform, message):
    with pytest.raises(DataError, match=message):
        study(people(same=1), LAST, transforms=[transform])

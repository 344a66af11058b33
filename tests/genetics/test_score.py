import gzip

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from bed_reader import to_bed
from hypothesis import given, settings
from hypothesis import strategies as st

import heldout as ho
from heldout import DataError
from heldout.genetics import PolygenicScore, read_weights, score

PEOPLE = ["a", "b", "c", "d"]
DOSAGES = np.array(
    [
        [0, 2, 1, 1, 0, np.nan],
        [1, np.nan, 0, 2, 1, np.nan],
        [2, 1, 2, 0, 1, np.nan],
        [np.nan, 0, 1, 1, 2, 2],
    ]
)
NAMES, COUNTED, OTHER = [f"rs{i}" for i in range(1, 7)], list("ACGAAC"), list("GTATCT")
GENOTYPES = xr.DataArray(
    DOSAGES,
    {
        "individual": PEOPLE,
        "variant": NAMES,
        "counted_allele": ("variant", COUNTED),
        "other_allele": ("variant", OTHER),
    },
    ("individual", "variant"),
)
WEIGHTS = pd.DataFrame(
    [
        ("rs1", "A", "G", 0.5),  # as counted; d's dosage is calibration's mean, 1
        ("rs2", "T", "C", -0.2),  # the other allele: 0, 0.5 (filled), 1, 2
        ("rs3", "C", "T", 0.1),  # the other strand of G/A
        ("rs4", "A", "T", 7.0),  # ambiguous
        ("rs5", "A", "G", 7.0),  # other alleles
        ("rs6", "C", "T", 7.0),  # never called in calibration
        ("rs9", "A", "G", 7.0),  # not genotyped
    ],
    columns=["variant", "effect_allele", "other_allele", "weight"],
)
BY_HAND = [0 - 0 + 0.1, 0.5 - 0.1 + 0, 1 - 0.2 + 0.2, 0.5 - 0.4 + 0.1]


def scored(genotypes=GENOTYPES, weights=WEIGHTS, people=PEOPLE, **more):
    table = pd.DataFrame({"id": people, "y": np.arange(len(people)) % 3})
    transform = PolygenicScore(genotypes, weights, "id", **more)
    holdout = ho.Holdout.of_units("h", ["d"])
    return ho.Study(table, "y", "id", ho.Normal(1), holdout, transforms=transform)


@pytest.mark.parametrize("chunk", [4, 1000])
def test_scores_agree_with_a_hand_calculation(chunk, monkeypatch):
    monkeypatch.setattr(score, "_CHUNK", chunk)
    before = GENOTYPES.copy(deep=True)
    study = cloudpickle.loads(cloudpickle.dumps(scored()))
    np.testing.assert_allclose(study.design["score"], BY_HAND)
    frozen = study.frozen_transforms[0]
    assert frozen["counts"] == dict.fromkeys(score.STATUSES, 1) | {"other_strand_flipped": 0}
    assert frozen["n_filled"] == 2
    assert before.identical(GENOTYPES)
    kept = scored(keep_ambiguous=True).design["score"]
    np.testing.assert_allclose(kept, BY_HAND + 7 * DOSAGES[:, 3])


def test_frequencies_count_individuals_and_not_rows():
    study = scored(people=["d", "a", "a", "a", "c", "b"])
    np.testing.assert_allclose(study.design["score"], np.array(BY_HAND)[[3, 0, 0, 0, 2, 1]])


def test_plink_files_and_a_catalog_scoring_file():
    properties = {"iid": PEOPLE, "sid": NAMES, "allele_1": COUNTED, "allele_2": OTHER}
    to_bed("mice.bed", DOSAGES, properties | {"chromosome": ["1"] * 6, "bp_position": range(1, 7)})
    table = WEIGHTS.rename(columns={"variant": "rsID", "weight": "effect_weight"})
    table = table.assign(chr_name=1, chr_position=[1, 2, 3, 4, 5, 6, 9], locus_name="x #1")
    header = "###PGS CATALOG SCORING FILE\n#format_version=2.0\n#genome_build=GRCh37\n"
    with gzip.open("score.txt.gz", "wt") as file:
        file.write(header + table.to_csv(sep="\t", index=False))
    np.testing.assert_allclose(scored("mice.bed", "score.txt.gz").design["score"], BY_HAND)
    with open("score.txt", "w") as file:
        file.write(header + table.drop(columns="rsID").to_csv(sep="\t", index=False))
    with pytest.raises(DataError, match="match_by='position'"):
        scored("mice", "score.txt")
    by_position = scored("mice", "score.txt", match_by="position")
    np.testing.assert_allclose(by_position.design["score"], BY_HAND)


def test_alleles_from_column_names():
    names = [f"{name}_{allele}" for name, allele in zip(NAMES, COUNTED, strict=True)]
    study = scored(pd.DataFrame(DOSAGES, PEOPLE, names), WEIGHTS[:2])
    np.testing.assert_allclose(study.design["score"], BY_HAND - 0.1 * DOSAGES[:, 2])


@settings(max_examples=10)
@given(st.lists(st.booleans(), min_size=6, max_size=6), st.permutations(range(6)))
def test_which_allele_the_file_counts_makes_no_difference(swap, order):
    swapped = GENOTYPES.copy(data=np.where(swap, 2 - DOSAGES, DOSAGES)).assign_coords(
        counted_allele=("variant", np.where(swap, OTHER, COUNTED)),
        other_allele=("variant", np.where(swap, COUNTED, OTHER)),
    )
    np.testing.assert_allclose(scored(swapped[::-1, order].T).design["score"], BY_HAND)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"people": [*PEOPLE, "e"]}, "no genotypes for id e"),
        ({"genotypes": GENOTYPES.fillna(-9)}, "rs6 in a is -9"),
        ({"genotypes": GENOTYPES.drop_vars("counted_allele")}, "which allele"),
        ({"genotypes": GENOTYPES[:, [0, 0]]}, "several variants that match rs1"),
        ({"genotypes": GENOTYPES[[0, 0, 1, 2, 3]]}, "individual a twice"),
        ({"genotypes": "absent.bed"}, "PLINK"),
        ({"weights": WEIGHTS[6:]}, "1 absent"),
        ({"weights": pd.concat([WEIGHTS, WEIGHTS[:1]])}, "repeat a variant"),
        ({"weights": WEIGHTS.assign(is_recessive=True)}, "not a sum over dosages"),
        ({"weights": WEIGHTS.assign(weight="x")}, "finite weight"),
        ({"weights": WEIGHTS.drop(columns="effect_allele")}, "no column for effect_allele"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(DataError, match=message):
        scored(**arguments)


def test_weights_from_a_spreadsheet_export():
    WEIGHTS.rename(columns={"variant": "SNP"}).to_csv("w.csv", sep=";", decimal=",", index=False)
    pd.testing.assert_frame_equal(read_weights("w.csv"), read_weights(WEIGHTS))


def test_a_flip_that_no_source_can_confirm_is_refused():
    weights = WEIGHTS[:2].drop(columns="other_allele")
    names = [f"{name}_{allele}" for name, allele in zip(NAMES, COUNTED, strict=True)]
    with pytest.raises(DataError, match=r"effect allele of rs2,(.|\n)*other_allele column"):
        scored(pd.DataFrame(DOSAGES, PEOPLE, names), weights)
    both = [f"{name}(/{allele})" for name, allele in zip(names, OTHER, strict=True)]
    study = scored(pd.DataFrame(DOSAGES, PEOPLE, both), weights)
    np.testing.assert_allclose(study.design["score"], BY_HAND - 0.1 * DOSAGES[:, 2])


def test_unused_weight_is_noted():
    (note,) = ho.Study.from_tree(scored().to_tree(blind=True)).notes
    assert "leaves out 4 of its 7 variants" in note
    assert "97.2% of the absolute weight" in note
    assert scored(weights=WEIGHTS[:3]).notes == ()

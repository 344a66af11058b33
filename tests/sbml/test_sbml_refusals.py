"""What cannot be simulated, or is not a model, gets a clear error."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout import DataError
from heldout.ode.sbml import read_antimony, read_sbml
from heldout.ode.sbml.document import antimony_to_sbml, parse_document
from heldout.ode.sbml.equations import to_system

MODEL = antimony_to_sbml("J: A => B; k*A; A = 1; B = 0; k = 2").decode()
COMP = "http://www.sbml.org/sbml/level3/version1/comp/version1"


def read(text):
    return to_system(parse_document(text.encode(), "model.xml"))


def composed(definitions):
    return (
        f'<sbml xmlns="http://www.sbml.org/sbml/level3/version1/core" level="3" version="1" '
        f'xmlns:comp="{COMP}" comp:required="true"><model id="top">{submodels("m0")}</model>'
        f"{definitions}</sbml>"
    )


def submodels(name):
    both = "".join(f'<comp:submodel comp:id="{side}" comp:modelRef="{name}"/>' for side in "ab")
    return f"<comp:listOfSubmodels>{both}</comp:listOfSubmodels>"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x' = 1; var y; 0 = x + y", "algebraic rules"),
        ("x' = -delay(x, 1); x = 1", "delays"),
        ("x' = 1; at 2 after x > 1: x = 0", "event delays"),
        ("x' = 1; at x > 1, priority = 2: x = 0", "event priorities"),
        ("J: n A => ; 1; A = 1; n := time", "variable stoichiometry"),
        ("x = normal(0, 1)", "distrib"),
        ('import "other.ant"', "imported files"),
        ("A => B;", "no rate law"),
        ("# nothing", "empty"),
        ("x' = 1 +* 2", "line 1"),
        ("x := " + "exp(" * 5000 + "1" + ")" * 5000, "limit"),
        ("; ".join(f"r{i + 1} := r{i} + 1" for i in range(600)), "limit"),
        ("x := " + "-".join(["y"] * 50_000), "limit"),
        (
            "a0 := time\n" + "\n".join(f"a{i + 1} := sin(a{i}) + cos(a{i})" for i in range(20)),
            "limit",
        ),
    ],
    ids=lambda text: text[:20],
)
def test_antimony_is_refused_by_name(text, message):
    with pytest.raises(DataError, match=message):
        read_antimony(text)


def test_a_fast_reaction_is_refused():
    text = MODEL.replace("version2", "version1").replace('version="2"', 'version="1"')
    with pytest.raises(DataError, match="fast reactions"):
        read(text.replace('reversible="false"', 'reversible="false" fast="true"'))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<ci> k </ci>", "<ci> q </ci>", "uses q"),
        ("<ci> k </ci>", "<ci> J </ci>", "J -> J"),
        ("<ci> k </ci>", "<apply><divide/><cn>1</cn></apply>", "number of arguments"),
        (
            "<ci> k </ci>",
            "<apply><minus/>" * 10**5 + "<cn>1</cn>" + "</apply>" * 10**5,
            "too deeply",
        ),
        ("<ci> k </ci>", "<cn>1</cn>" * 10**5, "limit"),
        ('id="B"', 'id="A"', "no species|twice"),
        ('value="2"', 'value="2,5"', "not valid SBML"),
        ("sbml", "html", "not SBML"),
    ],
    ids=lambda text: text[:16],
)
def test_a_malformed_model_is_explained(old, new, message):
    assert old in MODEL
    with pytest.raises(DataError, match=message):
        read(MODEL.replace(old, new))


@given(st.integers(0, len(MODEL.rstrip()) - 1))
def test_a_truncated_file_is_explained(length):
    with pytest.raises(DataError, match="complete"):
        read(MODEL[:length])


def test_a_missing_file_is_explained():
    with pytest.raises(DataError, match=r"Cannot read absent\.xml"):
        read_sbml("absent.xml")


def test_an_entity_is_not_read(tmp_path):
    (tmp_path / "part.txt").write_text("<ci> k </ci>")
    doctype = f'<!DOCTYPE sbml [<!ENTITY part SYSTEM "{tmp_path / "part.txt"}">]>'
    with pytest.raises(DataError, match="DOCTYPE"):
        read(MODEL.replace("<sbml", f"{doctype}<sbml").replace("<ci> k </ci>", "&part;"))


def test_an_external_model_is_not_read(tmp_path):
    (tmp_path / "other.xml").write_text(MODEL)
    external = '<comp:externalModelDefinition comp:id="m0" comp:source="other.xml"/>'
    wrapper = "comp:listOfExternalModelDefinitions"
    with pytest.raises(DataError, match="external model definitions"):
        read(composed(f"<{wrapper}>{external}</{wrapper}>"))


@pytest.mark.parametrize("last", ["", submodels("m0")])
def test_submodels_that_multiply_or_loop_are_refused(last):
    bodies = [*(submodels(f"m{i + 1}") for i in range(40)), last]
    tag = "comp:modelDefinition"
    models = "".join(f'<{tag} id="m{i}">{body}</{tag}>' for i, body in enumerate(bodies))
    with pytest.raises(DataError, match="submodels"):
        read(composed(f"<comp:listOfModelDefinitions>{models}</comp:listOfModelDefinitions>"))

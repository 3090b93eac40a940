"""The public model files, against the table of reference values that comes with them."""

import csv

import pytest
from numpy.testing import assert_allclose

from jaxpomdp.errors import InputError
from jaxpomdp.loading import load

REFUSALS = {
    "ejs7.POMDP": r"ejs7.POMDP:21: observation .* sums to 1\.1,",
    "gym-floatreset.v0.pomdp": r"v0.pomdp:41: 'OO:' is not a statement",
}


def best_value(model, belief, steps):
    """By expanding every action and observation; `belief` need not be normalised."""
    values = model.reward @ belief
    for action in range(model.num_actions if steps > 1 else 0):
        joint = (belief @ model.exact.moves[action]) * model.observation[action].T  # [Z, S']
        later = sum(best_value(model, row, steps - 1) for row in joint if row.any())
        values[action] += model.discount * later
    return values.max()


def test_every_file_behaves_as_listed(corpus):
    rows = list(csv.DictReader((corpus / "reference.tsv").read_text().splitlines(), delimiter="\t"))
    assert rows
    for row in rows:
        name, path = row["file"], corpus / row["file"]
        is_xml = path.read_bytes().startswith(b"<?xml")
        if is_xml or row["expect"].startswith("refuse"):
            with pytest.raises(InputError, match="POMDPX" if is_xml else REFUSALS[name]):
                load(path)
            continue
        model = load(path)
        assert [len(axis) for axis in model.axes] == [
            int(row[f"{axis.kind}s"]) for axis in model.axes
        ], name
        assert model.discount == (float(row["discount"]) if row["discount"] else None), name
        assert model.objective == row["objective"], name
        if row["horizon4"] and model.num_actions * model.num_observations <= 16:
            value = model.sign * best_value(model, model.start, 4)
            assert value == pytest.approx(float(row["horizon4"]), rel=1e-7, abs=1e-7), name


def test_built_in_tiger_is_the_classic(corpus):
    built_in, classic = load("tiger"), load(corpus / "tiger.95.POMDP")
    assert built_in.axes == classic.axes
    for field in "transition", "observation", "reward", "start", "discount":
        assert_allclose(getattr(built_in, field), getattr(classic, field))

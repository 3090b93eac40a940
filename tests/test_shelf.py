"""The best row of each block, on the device and on the host."""

import numpy as np
import pytest
from models import LABELS, random_observed
from soundness import Problem, solve_checked

import jaxpomdp as jp
from jaxpomdp.solvers import scan
from jaxpomdp.solvers.scan import Shape
from jaxpomdp.solvers.shelf import Shelf, Speeds, products, savings

ORACLES = {
    products: lambda query, rows, scales: rows @ query,
    savings: lambda query, rows, scales: scales * (1 / query / rows).min(axis=1),
}
BLOCKS = 6


def force(monkeypatch, on_device):
    suits = Shelf._suits_device

    def forced(shelf, *counts):
        suits(shelf, *counts)  # which counts the work
        return on_device and shelf._fits_device

    monkeypatch.setattr(Shelf, "_suits_device", forced)


@pytest.mark.parametrize(("on_device", "width"), [(True, 5), (False, 5), (False, 50)])
@pytest.mark.parametrize("score", ORACLES)
def test_the_best_rows_match_a_plain_search(score, on_device, width, monkeypatch):
    force(monkeypatch, on_device)
    monkeypatch.setattr(scan, "_FIRST_FLOATS", 1)  # so that the device's copy has to grow
    monkeypatch.setattr(scan, "_JOBS", 3)
    rng = np.random.default_rng(0)
    table = rng.uniform(0.1, 1, (3, width)).astype(np.float32) if score is products else None
    shelf = Shelf(score, Shape(4, 8, 16), Speeds(1, 1, 1, 1), (700, width), np.dtype("f4"), table)
    rows, homes = np.empty((0, width)), np.empty(0, int)

    def append(count, blocks):
        nonlocal rows, homes
        new, places = rng.uniform(0.1, 1, (count, width)), rng.choice(blocks, count)
        new -= 2 * (score is products)  # scores below 0 must still beat the padding
        rows, homes = np.vstack([rows, new]), np.concatenate([homes, places])
        shelf.append(new, places)

    def check(offered):
        queries, scales = rng.uniform(0.1, 1, (40, width)), rng.random(len(rows))
        blocks, sources, factors = (rng.integers(top, size=90) for top in (BLOCKS, 40, 3))
        found = shelf.best(queries, blocks, sources, factors, scales[shelf.slots])
        asked = queries[sources] * (1 if table is None else table[factors])
        for query, block, best, slot in zip(asked, blocks, *found, strict=True):
            is_offered = np.isin(np.arange(len(rows)), offered) & (homes == block)
            if not is_offered.any():
                assert (best, slot) == (-np.inf, 0)
                continue
            scores = np.where(is_offered, ORACLES[score](query, rows, scales), -np.inf)
            np.testing.assert_allclose([best, scores[slot]], scores.max(), rtol=1e-5)

    check([])
    for count, blocks in (1, [2]), (20, [2]), (30, [0, 2, 4]), (400, [1, 2, 4]), (249, [4]):
        append(count, blocks)
        check(range(len(rows)))
    some = np.sort(rng.choice(len(rows), 50, replace=False))
    shelf.offer(some, homes[some])
    check(some)
    shelf.clear()
    rows, homes = rows[:0], homes[:0]
    append(9, [3, 5])
    check(range(9))
    assert (shelf.scanner.terms > 0) == on_device


def test_a_whole_solve_on_the_device(monkeypatch):
    force(monkeypatch, on_device=True)
    problem = Problem.observed(random_observed(3, LABELS[0], 0.8))
    solution, best = solve_checked(problem, gap=1e-4, max_rounds=10)
    assert solution.compile_seconds > 0
    assert solution.status == "gap"
    assert solution.lower > best - 1e-4


def test_a_checkpoint_larger_than_the_budget_resumes_on_the_device(monkeypatch, tmp_path):
    model, path = jp.load("random"), tmp_path / "checkpoint.npz"
    first = jp.solve(model, max_rounds=4, checkpoint=path)
    with np.load(path) as saved:
        assert len(saved["points"]) > 500
    force(monkeypatch, on_device=True)
    again = jp.solve(model, max_rounds=2, resume=path, memory=1e5)
    assert first.lower - 1e-6 <= again.lower <= min(first.upper, again.upper)

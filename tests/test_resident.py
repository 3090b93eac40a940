"""The search that stays on the devices. Where it runs alone, the host cannot cover for it."""

import functools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax.sharding import Mesh
from launching import finished
from lowered import colliding_sums, for_cuda, operations, rough_products
from models import LABELS, informative, observed_cases, random_blocked, random_observed
from soundness import NOISE, Problem, achievable, earned, solve_checked

import jaxpomdp as jp
from jaxpomdp.devices import AXIS
from jaxpomdp.model import segments
from jaxpomdp.model.blocks import Points
from jaxpomdp.model.blocks.padded import PaddedBlocks
from jaxpomdp.policy.certificate import lower_to_truth
from jaxpomdp.solvers import anytime, run
from jaxpomdp.solvers.floor import Floor
from jaxpomdp.solvers.resident import engine, exports, partner, plans, programs, rounds

NARROW = {name: each._replace(successors=1) for name, each in plans._MACHINES.items()}
PROBLEMS = {
    "dense costs": lambda seed: Problem.plain(informative(seed, (3, 10, 3), 0.8), "dense", "cost"),
    "observed": lambda seed: Problem.observed(random_observed(seed, LABELS[1], 0.8, True, True)),
    "found": lambda seed: Problem.blocked(random_blocked(seed, LABELS[0], 0.8, "outside")[0]),
}


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    """Rounds of the least width, which a CPU runs quickly."""
    monkeypatch.setattr(plans, "_MACHINES", NARROW)


def started(model):
    blocks = model.blocks()
    floor = Floor(model, blocks, 1e9)
    news = engine.News(jp.bounds.qmdp(model).ceiling.q_values, floor.reward, np.inf, 1e-9)
    task = engine.Task(blocks, floor.publish.opening, floor.blind, None, 10_000, 1e9, 0)
    mesh = Mesh(np.array(jax.devices()[:1]), (AXIS,))
    return engine.Engine(task, PaddedBlocks.of(blocks), mesh, news), news, floor


@given(observed_cases())
def test_padded_steps_match_the_hosts(case):
    model, _, rng = case
    blocks = model.blocks()
    homes, actions = blocks.allowed.nonzero()
    is_real = blocks.layout.states >= 0
    points = Points(homes, rng.random(is_real[homes].shape) * is_real[homes])
    vectors = rng.normal(size=(5, blocks.layout.width))
    links = rng.integers(5, size=(len(homes), blocks.num_signals))
    expected = blocks.joint(blocks.forecast(points, np.arange(len(homes)), actions, every=True))
    by_signal, by_branch = exports._cells(blocks, homes, actions)
    with jax.enable_x64(True):
        tables = jax.device_put(PaddedBlocks.of(blocks))
        ranked = np.zeros((len(homes), tables.rows.shape[-1]), int)
        ranked[by_branch] = links[by_signal]
        targets, joint = jax.device_get(
            jax.jit(PaddedBlocks.successors)(tables, homes, points.weights, actions[:, None])
        )
        backed = np.asarray(jax.jit(PaddedBlocks.back_up)(tables, vectors, homes, actions, ranked))
    np.testing.assert_array_equal(targets[:, 0][by_branch], expected.blocks)
    np.testing.assert_allclose(joint[:, 0][by_branch], expected.weights, atol=1e-14)
    np.testing.assert_allclose(joint.sum(axis=(1, 2, 3)), points.weights.sum(axis=1))
    np.testing.assert_allclose(backed, blocks.back_up(vectors, homes, actions, links), atol=1e-12)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", PROBLEMS)
def test_every_point_and_node_is_true_and_the_gap_narrows(kind, seed):
    problem = PROBLEMS[kind](seed)
    model, blocks = problem.model, problem.model.blocks()
    with jax.enable_x64(True):
        search, news, floor = started(model)
        search.program().start()
        first = floor.publish.opening.value(search._values[2])
        for _ in range(8):
            outcome = search.round(news)
        claim, _, upper = map(floor.publish.opening.value, outcome.values)
        nodes = exports.fetched(blocks, outcome.graph, outcome.roots, 10_000)
    held = exports.HeldSawtooth(blocks.layout, news.ceiling, search.kept.points, 0).on_host
    some = np.random.default_rng(0).permutation(len(held.values))[:12]
    best = achievable(
        problem, np.vstack([problem.dense.start, blocks.layout.spread(held.points[some])])
    )
    assert (held.values[some] >= best[1:] - NOISE).all()
    assert upper >= best[0] - NOISE
    assert upper - best[0] <= 0.5 * (first - best[0]) + 1e-4
    lower_to_truth(blocks, nodes)
    policy, reward = floor.publish(nodes)
    assert reward == pytest.approx(claim, abs=1e-8)
    assert reward <= earned(problem, policy, problem.dense.start[None])[0] + NOISE
    assert reward >= best[0] - 0.02 * (best[0] - floor.reward) - 1e-6


def test_only_picks_run_at_low_precision_and_nothing_scatters_sums(monkeypatch):
    monkeypatch.setattr(segments, "scatters_well", lambda: False)
    with jax.enable_x64(True):
        search, _, _ = started(PROBLEMS["dense costs"](0).model)
        program = search.program()
        plan = program._plan._replace(precision="default")
        lowered = for_cuda(rounds.traced(plan, program._mesh), *program._arguments)
    names = {place.rpartition("/")[2] for place in rough_products(lowered)}
    assert names == {"lower:Offer.best", "upper:_shortlist", "cores:next_core"}
    products = operations(lowered, "dot_general")
    exact = [op for op in products if str(op.results[0].type.element_type) == "f64"]
    assert exact
    assert all("DEFAULT" not in str(op.attributes["precision_config"]) for op in exact)
    assert not colliding_sums(lowered)
    for loop in operations(lowered, "while"):  # each counts to a constant, so no test is read back
        names = [op.name for op in loop.regions[0].blocks[0].operations]
        assert set(map(str, names)) == {
            "stablehlo.constant",
            "stablehlo.compare",
            "stablehlo.return",
        }
    assert not operations(lowered, "custom_call")  # so no callback, by which the host would wait


def idle_round(self, walker, pool):
    """In place of the host's."""
    walker.round += 1
    yield


def test_a_solve_takes_both_bounds_from_it_and_a_second_compiles_nothing(caplog, monkeypatch):
    on_device = functools.partial(jp.solve, max_rounds=2, gap=0, devices=jax.devices()[:1])
    problem = PROBLEMS["dense costs"](1)
    monkeypatch.setattr(run.Run, "_steps", idle_round)
    solution, best = solve_checked(problem, **on_device.keywords)
    assert -solution.upper > best - 0.1 * (best + solution.trace[0].upper)
    assert solution.lower > -jp.bounds.fib(problem.model).ceiling.at_start + 0.1
    assert solution.optimistic.device_sawtooth is not None
    assert on_device(problem.model).gap == solution.gap
    with jax.log_compiles():
        again = on_device(PROBLEMS["dense costs"](2).model)
    assert "Compiling" not in caplog.text
    assert again.compile_seconds == 0
    assert again.optimistic.device_sawtooth is not None
    assert not jax.config.jax_enable_x64
    assert jnp.zeros(1).dtype == np.float32


def test_it_goes_on_from_a_resumed_policy():
    model, small = jp.load("rocksample:5,5"), jax.devices()[:1]
    earlier = jp.solve(model, max_rounds=3, beliefs=100)
    with pytest.MonkeyPatch.context() as patch:
        rounds_of, real = [], engine.Engine.round
        patch.setattr(run.Run, "_steps", idle_round)
        patch.setattr(engine.Engine, "round", lambda *all_: rounds_of.append(real(*all_)))
        jp.solve(model, max_rounds=1, gap=0, resume=earlier, devices=small)
    ((claim, closed, _),) = (outcome.values[:, 0] for outcome in rounds_of)
    assert min(claim, closed) >= earlier.lower - 1e-3


def test_a_pickled_solution_keeps_its_points_in_float64():
    problem = PROBLEMS["dense costs"](1)
    solution = jp.solve(problem.model, max_rounds=1, devices=jax.devices()[:1])
    held = solution.optimistic.device_sawtooth
    copied = pickle.loads(pickle.dumps(held))
    np.testing.assert_array_equal(copied.at(problem.beliefs()), held.at(problem.beliefs()))


@pytest.mark.parametrize("first", range(0, 3000, 97))
def test_a_larger_plan_has_room_for_all_that_a_smaller_one_holds(first, tiger):
    tables, mesh = PaddedBlocks.of(tiger.blocks()), Mesh(np.array(jax.devices()[:1]), (AXIS,))
    each = [plans.Plan.at(level, tables, first, mesh) for level in range(plans.LOWEST, 4)]
    assert (np.diff([(plan.nodes, plan.points) for plan in each], axis=0) >= 0).all()
    assert all(plan.nodes > first and plan.nodes % plan.lanes == 0 for plan in each)


def test_a_link_to_the_wrong_block_is_never_certified(monkeypatch):
    def astray(*arguments):
        nodes = exports.fetched(*arguments)
        return nodes._replace(links=np.minimum(nodes.links, 0))

    monkeypatch.setattr(partner, "fetched", astray)
    monkeypatch.setattr(run.Run, "_steps", idle_round)
    with pytest.raises(jp.InputError, match="wrong block"):
        jp.solve(PROBLEMS["observed"](0).model, max_rounds=1, gap=0, devices=jax.devices()[:1])


def test_rounds_on_their_own_thread_stop_with_the_solve():
    model, devices = PROBLEMS["dense costs"](1).model, jax.devices()[:1]
    jp.solve(model, max_rounds=1, devices=devices)

    def has_heard(now):
        return now.optimistic.device_sawtooth is not None

    solution = jp.solve(model, gap=0, time_limit=600, devices=devices, callback=has_heard)
    assert solution.status == "interrupted"
    assert solution.lower <= jp.verify(model, solution) <= solution.upper


def failing(monkeypatch, error, when):
    """Makes the rounds for which `when(plan, count)` holds raise. Gives the plans that were run."""
    tried, real = [], engine.Engine._round

    def maybe_failing(self, news):
        tried.append(plan := self._plan(self.level))
        if when(plan, len(tried)):
            raise error
        return real(self, news)

    monkeypatch.setattr(engine.Engine, "_round", maybe_failing)
    return tried


def test_lack_of_memory_shrinks_the_rounds(monkeypatch):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    tried = failing(monkeypatch, error, lambda _, count: count == 2)
    solve_checked(PROBLEMS["dense costs"](1), max_rounds=4, gap=0, devices=jax.devices()[:1])
    assert len(tried) == 4
    assert tried[0] == tried[1]
    assert tried[3].lanes < tried[0].lanes


def test_after_a_lack_of_memory_the_search_builds_a_new_core(monkeypatch):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    monkeypatch.setattr(engine, "_MOST_LOSS", 0)
    failing(monkeypatch, error, lambda _, count: count == 4)
    with jax.enable_x64(True):
        search, news, floor = started(PROBLEMS["dense costs"](1).model)
        for _ in range(5):
            search.program().start()
            search.round(news)
    assert (np.asarray(search.kept.core.blocks) >= 0).sum() > len(floor.blind.actions)


def test_with_no_memory_left_the_host_goes_on_from_the_policy_so_far(monkeypatch):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    monkeypatch.setattr(engine, "LOWEST", 0)
    tried = failing(monkeypatch, error, lambda _, count: count > 1)
    problem = PROBLEMS["dense costs"](1)
    solution, _ = solve_checked(problem, max_rounds=4, gap=0, devices=jax.devices()[:1])
    assert (len(tried), solution.rounds) == (2, 4)


def test_a_device_with_little_free_memory_gets_smaller_rounds(monkeypatch):
    model = jp.load("random:200,4,4")
    with jax.enable_x64(True):
        roomy, _, _ = started(model)
        needed = roomy._plan(roomy.level).bytes_needed(roomy._problem.tables)
        monkeypatch.setattr(engine, "free_bytes", lambda _: needed)
        cramped, _, _ = started(model)
        monkeypatch.setattr(engine, "free_bytes", lambda _: 1e5)
        assert not started(model)[0].has_room
    assert cramped.has_room
    assert cramped.level < roomy.level


def test_any_other_failure_on_the_devices_is_raised(monkeypatch):
    model, devices = PROBLEMS["dense costs"](1).model, jax.devices()[:1]
    failing(monkeypatch, RuntimeError("the device is lost"), lambda *_: True)
    with pytest.raises(RuntimeError, match="the device is lost"):
        jp.solve(model, gap=0, time_limit=600, devices=devices)


def test_a_short_solve_compiles_nothing_for_an_accelerator(monkeypatch, tiger):
    mesh = Mesh(np.array(jax.devices()[:1]), (AXIS,))
    monkeypatch.setattr(anytime, "_search_mesh", lambda *_: mesh)
    monkeypatch.setattr(programs.Program, "start", lambda _: pytest.fail("it compiled"))
    solution = jp.solve(tiger)
    assert (solution.status, solution.device, solution.devices) == ("gap", "cpu", 1)


ON_FOUR = """
import json, jaxpomdp as jp, test_resident
from soundness import solve_checked
test_resident.plans._MACHINES, test_resident.engine._ROUNDS_A_LEVEL = test_resident.NARROW, 2
test_resident.run.Run._steps = test_resident.idle_round
problem = test_resident.PROBLEMS["observed"](1)
solution, best = solve_checked(problem, max_rounds=4, gap=0, devices=4)
points = solution.optimistic.device_sawtooth.on_host.values
refusals = []
for settings in {"method": "pbvi"}, {"beliefs": 10}, {"devices": 5}:
    try:
        jp.solve(problem.model, **{"devices": 4} | settings)
    except jp.InputError as error:
        refusals.append(str(error))
print(json.dumps([solution.devices, best - solution.lower, len(points), refusals]))
"""


def test_on_four_devices_the_bounds_stay_true_as_the_rounds_grow(tmp_path):
    ((code, out, err),) = finished([["-c", ON_FOUR]], 4, tmp_path)
    assert code == 0, err
    devices, shortfall, points, refusals = json.loads(out)
    assert (devices, len(refusals)) == (4, 3)
    assert shortfall < 1e-3
    assert points > 0

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from models import as_dense, build, cases, random_dense

import jaxpomdp as jp
from jaxpomdp import reference

KEY = jax.random.key(0)


def listen(belief):
    return 0


def assert_near(result, expected):
    assert abs(result.mean - expected) <= 4 * result.stderr + 1e-5 * max(1, abs(expected))


@settings(max_examples=10)
@given(cases())
def test_a_graph_earns_its_exact_value(case):
    model, dense, rng = case
    actions, links = (
        rng.integers(model.num_actions, size=4),
        rng.integers(4, size=(4, model.num_observations)),
    )
    values = reference.graph_values(dense, actions, links)
    policy = jp.PolicyGraph(values, actions, links, objective=model.objective)
    assert_near(
        jp.simulate(KEY, model, policy, episodes=4000), model.sign * (values @ dense.start).max()
    )


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_steps_follow_the_tables_and_beliefs_follow_the_filter(storage):
    dense = random_dense(7)
    model = build(dense, storage)
    result = jp.simulate(
        KEY, model, lambda b: jnp.ones(3) / 3, episodes=3000, steps=40, trajectories=True
    )
    states, beliefs, actions, observations, rewards = result.trajectories
    for table, outcomes in (
        (dense.transition, (actions[:, :-1], states[:, :-1], states[:, 1:])),
        (dense.observation, (actions[:, :-1], states[:, 1:], observations[:, :-1])),
    ):
        counts = np.zeros(table.shape)
        np.add.at(counts, outcomes, 1)
        expected = table * counts.sum(axis=-1, keepdims=True)
        assert (np.abs(counts - expected) <= 5 * np.sqrt(expected)).all()
    np.testing.assert_allclose(rewards, dense.reward[actions, states], atol=1e-5)
    np.testing.assert_allclose(result.returns, rewards @ 0.8 ** np.arange(40), atol=1e-4)
    np.testing.assert_allclose(
        beliefs[0, 1:], reference.filter(dense, actions[0], observations[0])[0][:-1], atol=1e-4
    )


def test_links_and_best_vectors_both_earn_the_bound(tiger, solved_tiger):
    for policy in solved_tiger.policy, solved_tiger.policy.action:
        assert_near(jp.simulate(KEY, tiger, policy, episodes=4000), solved_tiger.lower)


def test_a_policy_that_has_changed_is_traced_again(tiger):
    chosen = [0]

    def policy(belief):
        return chosen[0]

    assert_near(jp.simulate(KEY, tiger, policy), -20)
    chosen[0] = 1
    assert_near(jp.simulate(KEY, tiger, policy), -900)


def test_a_true_model_in_another_order_is_refused(tiger):
    turned = jp.pomdp(**as_dense(tiger)._asdict(), states=list(tiger.states)[::-1])
    with pytest.raises(jp.InputError, match="list its states in model's order"):
        jp.simulate(KEY, tiger, listen, true_model=turned)


def test_huge_penalties_on_other_actions_do_not_swamp_the_return(tiger):
    model = tiger.replace(reward=[[-1, -1], [-1e9, -1e9], [-1e9, -1e9]])
    assert_near(jp.simulate(KEY, model, listen), -20)


def test_baselines(tiger):
    guessing = jp.simulate(KEY, tiger, jp.baselines.most_likely_state(tiger))
    assert_near(guessing, -45 / 0.05)
    costly = tiger.replace(cost=1e9 - tiger.reward)
    assert_near(jp.simulate(KEY, tiger, jp.baselines.qmdp(tiger)), 19.3714)
    result = jp.simulate(KEY, costly, jp.baselines.qmdp(costly), steps=1000)
    assert abs(2e10 - result.mean - 19.3714) < 4 * result.stderr


def test_a_key_repeats_and_the_length_follows_the_discount(tiger, solved_tiger):
    first, again, other = (jp.simulate(key, tiger, solved_tiger.policy) for key in (KEY, KEY, 5))
    np.testing.assert_array_equal(first.returns, again.returns)
    assert first.mean != other.mean
    assert first.stderr == pytest.approx(first.returns.std() / np.sqrt(999))
    patient = jp.simulate(KEY, tiger.replace(discount=0.999), listen, episodes=2)
    assert patient.mean == pytest.approx(-1000, rel=1e-5)


def test_a_horizon_ends_episodes_and_pays_the_terminal_value(tiger):
    model = tiger.replace(discount=1, horizon=3, terminal_value=[10, 10])
    assert jp.simulate(KEY, model, listen, episodes=2).mean == pytest.approx(7)
    assert jp.simulate(KEY, model, listen, episodes=2, steps=2).mean == pytest.approx(-2)


def test_stopping_at_a_state(tiger):
    model = tiger.replace(start="tiger-left")
    result = jp.simulate(
        KEY, model, lambda b: 2, stop_at=["tiger-right"], steps=60, trajectories=True
    )
    assert_near(result, 10 / (1 - 0.95 / 2))
    is_real = np.arange(60) < result.lengths[:, None]
    np.testing.assert_array_equal(result.trajectories.states, np.where(is_real, 0, -1))
    assert jp.simulate(KEY, model, listen, stop_at="tiger-left").mean == 0


def test_a_different_true_model(tiger, solved_tiger):
    keen = tiger.replace(observation=np.stack([np.eye(2)] * 3))
    deaf = tiger.replace(observation=np.full((3, 2, 2), 0.5))
    assert jp.simulate(KEY, tiger, solved_tiger.policy, true_model=deaf).mean < -100
    surprised = jp.simulate(KEY, keen, listen, true_model=deaf, steps=11)
    assert surprised.surprises == pytest.approx(5000, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": lambda b: 3}, "outside 0 to 2"),
        ({"policy": lambda b: jnp.ones(3)}, "do not sum to 1"),
        ({"policy": lambda b: b}, "one action index or 3 probabilities"),
        ({"policy": lambda b: "listen"}, "one action index or 3 probabilities"),
        ({"policy": lambda b: 1 if b[0] > 0.5 else 0}, "jax.numpy"),
        ({"policy": "qmdp"}, "str is neither"),
        ({"episodes": 0}, "episodes must be"),
        ({"episodes": 10**12}, "at most"),
        ({"episodes": 10**7, "trajectories": True}, "fewer episodes"),
        ({"stop_at": ["tiger"]}, "did you mean"),
        ({"stop_at": [False, True]}, "a name or an index"),
        ({"true_model": jp.load("maze")}, "as many states"),
    ],
)
def test_bad_settings_are_refused(tiger, settings, message):
    with pytest.raises(jp.InputError, match=message):
        jp.simulate(KEY, tiger, **{"policy": listen, **settings})

import json

import numpy as np
import pytest

import jaxpomdp as jp


@pytest.fixture
def agent(tiger, solved_tiger):
    return jp.Agent(tiger, solved_tiger.policy)


def test_it_listens_twice_and_opens_the_other_door(agent, tiger):
    assert agent.act() == "listen"
    assert agent.observe(tiger.observations[0]) == pytest.approx(0.5)
    assert agent.act() == "listen"
    assert agent.observe(0) == pytest.approx(0.745)
    assert agent.act() == "open-right"
    agent.reset()
    assert agent.act() == "listen"


def test_an_overridden_action_and_a_missed_observation(agent):
    agent.observe(0, action="listen")
    assert agent.act() == "listen"
    agent.observe(None)
    np.testing.assert_allclose(agent.belief, [0.85, 0.15])
    assert agent.act() == "listen"
    agent.observe(0, action="open-left")
    np.testing.assert_allclose(agent.belief, [0.5, 0.5])


def test_a_saved_belief_restores_it(agent, tiger, solved_tiger):
    agent.observe(1, action=0)
    agent.observe(1, action=0)
    stored = json.dumps(agent.belief.tolist())
    assert jp.Agent(tiger, solved_tiger.policy, json.loads(stored)).act() == "open-left"
    with pytest.raises(jp.InputError, match="sums to 2"):
        agent.belief = [1, 1]


def test_errors_change_nothing(tiger):
    keen = tiger.replace(observation=np.stack([np.eye(2)] * 3))
    agent = jp.Agent(keen, lambda belief: "listen", "tiger-left")
    with pytest.raises(jp.InputError, match="call act first"):
        agent.observe(0)
    agent.act()
    with pytest.raises(jp.ImpossibleObservation, match="'listen'"):
        agent.observe(1)
    assert agent.observe(0) == 1
    np.testing.assert_array_equal(agent.belief, [1, 0])


def test_stochastic_and_baseline_policies(tiger):
    agent = jp.Agent(tiger, lambda belief: [0, 0.5, 0.5])
    assert {agent.act() for _ in range(40)} == {"open-left", "open-right"}
    assert jp.Agent(tiger, jp.baselines.most_likely_state(tiger), [0.4, 0.6]).act() == "open-left"

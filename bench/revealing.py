"""The exact strategy against PPO, DQN and A2C on revealing-tiger, after Belly et al. (2025).

    pip install stable-baselines3 matplotlib
    python bench/revealing.py [--results FOLDER] [--seconds S] [--plot FILE]

Each learner sees the support and trains with its default settings, on time-limited episodes. Its
greedy policy is then scored by the metric. A run that is already in FOLDER is not repeated, and no
new one starts after S seconds, so the experiment can be done in pieces.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from processes import print_table

import jaxpomdp as jp

LEARNERS = "PPO", "DQN", "A2C"
EPISODE_STEPS, RUNS, STEPS = 100, 500, 500


def trained(model: jp.Model, name: str, seed: int, steps: int) -> dict:
    import stable_baselines3
    import torch
    from gymnasium.wrappers import TimeLimit

    torch.set_num_threads(1)
    env = TimeLimit(jp.almost_sure.support_env(model), EPISODE_STEPS)
    learner = getattr(stable_baselines3, name)("MlpPolicy", env, seed=seed, device="cpu")
    learner.learn(steps)

    def greedy(supports: np.ndarray) -> np.ndarray:
        return learner.predict(supports, deterministic=True)[0]

    curve = jp.almost_sure.metric(model, greedy, episodes=RUNS, steps=STEPS, seed=seed)
    unsure, left, right = greedy(np.array([[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0]], np.int8))
    return {"curve": curve.tolist(), "actions": [model.actions[a] for a in (unsure, left, right)]}


def draw(path: Path, exact: np.ndarray, curves: dict[str, np.ndarray]) -> None:
    from matplotlib.figure import Figure

    from jaxpomdp.plot import style

    figure, times = Figure((8, 2.9), layout="constrained"), np.arange(1, STEPS + 1)
    panels = figure.subplots(1, len(curves), sharey=True)
    for axes, colour, (name, runs) in zip(panels, style.COLOURS, curves.items(), strict=False):
        axes.plot(times, runs.T, color=colour, alpha=0.4, linewidth=0.8)
        axes.plot(times, runs.mean(axis=0), color=colour, linewidth=2, label="mean of seeds")
        axes.plot(times, exact, "k--", linewidth=1.3, label="exact strategy")
        axes.set(title=name, xlabel="step", xlim=(0, STEPS))
        axes.set_yscale("symlog", linthresh=1, linscale=0.4)
        style.tidy(axes).legend(frameon=False, loc="center right", fontsize=8)
    panels[0].set(ylabel="odd steps not yet cancelled", ylim=(-0.1, 1.2 * STEPS))
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=Path("revealing-results"))
    parser.add_argument("--plot", type=Path, default=Path("revealing-tiger.png"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20_000, help="of training")
    parser.add_argument("--seconds", type=float, default=np.inf)
    options, began = parser.parse_args(), time.perf_counter()
    options.results.mkdir(parents=True, exist_ok=True)
    model, results = jp.load("revealing-tiger"), {name: [] for name in LEARNERS}
    for seed in range(options.seeds):
        for name, runs in results.items():
            path = options.results / f"{name}-{options.steps}-{seed}.json"
            if not path.exists():
                if time.perf_counter() - began > options.seconds:
                    raise SystemExit("out of time; run it again to go on.")
                path.write_text(json.dumps(trained(model, name, seed, options.steps)))
            runs.append(json.loads(path.read_text()))

    exact = jp.almost_sure.metric(model, jp.decide(model).strategy, episodes=RUNS, steps=STEPS)
    curves = {name: np.array([run["curve"] for run in runs]) for name, runs in results.items()}
    draw(options.plot, exact, curves)
    rows = [{"Strategy": "exact", "Win": "yes", "Step 20": exact[19], "Step 500": exact[-1]}]
    for name, runs in results.items():
        wins = sum(run["actions"] == ["listen", "open-right", "open-left"] for run in runs)
        means = curves[name].mean(axis=0)
        row = {"Strategy": name, "Win": f"{wins} of {len(runs)} seeds"}
        rows.append(row | {"Step 20": means[19], "Step 500": means[-1]})
    print_table({"Strategy": "", "Win": "", "Step 20": ".1f", "Step 500": ".1f"}, rows)


if __name__ == "__main__":
    main()

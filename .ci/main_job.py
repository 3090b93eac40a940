"""Usage: main_job.py --with-extras | --without-extras. What a new user does after installing."""

import json
import subprocess
import sys
from pathlib import Path

import jaxpomdp as jp

OPTIMUM = 19.37137  # of the tiger problem
SCRIPT = Path(sys.executable).with_name("jaxpomdp")


def command(words: str, code: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([SCRIPT, *words.split()], capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done


def check(lower: float, upper: float, guaranteed: float, mean: float, stderr: float) -> None:
    assert all(abs(bound - OPTIMUM) < 2e-3 for bound in (lower, upper))
    assert lower - 1e-6 <= guaranteed <= upper
    assert abs(mean - OPTIMUM) < 5 * stderr < 5


def from_python() -> None:
    jp.save_model("tiger.pomdp", jp.load("tiger"))
    model = jp.load("tiger.pomdp")
    solution = jp.solve(model)
    jp.save_policy("python.npz", model, solution.policy)
    policy = jp.load_policy("python.npz", model)
    result = jp.simulate(0, model, policy, episodes=4000)
    check(solution.lower, solution.upper, jp.verify(model, policy), result.mean, result.stderr)
    print(solution)


def from_the_command_line() -> None:
    printed = {}
    for words in (
        "solve tiger.pomdp -o command.npz",
        "verify tiger.pomdp command.npz",
        "simulate tiger.pomdp --policy command.npz --episodes 4000",
    ):
        done = command(f"{words} --json")
        assert done.stderr == "", done.stderr
        printed |= json.loads(done.stdout)
    check(*(printed[key] for key in ("lower", "upper", "guaranteed", "mean", "stderr")))


def extras(are_installed: bool) -> None:
    model = jp.load("revealing-tiger")
    for extra, feature in [
        ("gym", lambda: jp.online.gym_env(model)),
        ("gym", lambda: jp.almost_sure.support_env(model)),
        ("plot", lambda: jp.plot.bounds(jp.solve(model))),
    ]:
        try:
            feature()
            refusal = ""
        except ImportError as error:
            refusal = str(error)
        assert refusal == "" if are_installed else f"jaxpomdp[{extra}]" in refusal, refusal
    done = command("plot tiger.pomdp command.npz -o value.png", 0 if are_installed else 2)
    assert Path("value.png").exists() == are_installed
    if not are_installed:
        (message,) = done.stderr.splitlines()
        assert "jaxpomdp[plot]" in message
        print(message)


if __name__ == "__main__":
    assert Path(jp.__file__).resolve().is_relative_to(Path(sys.prefix).resolve())
    for name in jp.__all__:  # none may need an extra to be imported
        getattr(jp, name)
    from_python()
    from_the_command_line()
    extras({"--with-extras": True, "--without-extras": False}[sys.argv[1]])
    print(f"jaxpomdp {jp.__version__} ran the main job from Python and from the command line.")

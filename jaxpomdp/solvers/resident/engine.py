"""Runs rounds on the devices: their random choices, their size, and their memory."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxpomdp.devices import free_bytes, is_out_of_memory, own_devices, replicated, split
from jaxpomdp.model.blocks import Blocks, Opening
from jaxpomdp.model.blocks.padded import PaddedBlocks
from jaxpomdp.policy.nodes import Nodes
from jaxpomdp.solvers.collecting import mixed_guides
from jaxpomdp.solvers.resident.exports import first_kept
from jaxpomdp.solvers.resident.inputs import Advice, Beliefs, EpisodeDraws, Problem, TrialDraws
from jaxpomdp.solvers.resident.plans import LOWEST, Plan
from jaxpomdp.solvers.resident.programs import Program, program_for
from jaxpomdp.solvers.resident.rounds import Kept, Outcome, idle_episodes, resized
from jaxpomdp.solvers.trials import begin
from jaxpomdp.solvers.upper import backup_rounding
from jaxpomdp.solvers.walker import draw_roots

_ROUNDS_A_LEVEL = 40
_MOST_LOSS = 0.5  # of the gap, in a new core


class Task(NamedTuple):
    blocks: Blocks
    opening: Opening
    first: Nodes  # with true vectors, and one in each block at least
    resumed: tuple[Nodes, np.ndarray] | None  # likewise, with their [K, W] demand
    most_nodes: int  # in a policy
    memory: float  # bytes, for devices that share the host's
    seed: int


class News(NamedTuple):
    """From the host's side of the solve."""

    ceiling: np.ndarray  # [A, S]
    floor: float
    upper: float
    target: float  # the gap that is good enough


class Engine:
    """Call it in float64. Every process must make the same calls, in the same order."""

    def __init__(self, task: Task, tables: PaddedBlocks, mesh: Mesh, news: News) -> None:
        self._task, self._mesh, self._rng = task, mesh, np.random.default_rng([task.seed, 1])
        blocks, opening = task.blocks, task.opening
        starts = Beliefs(opening.points.blocks.astype(np.int32), opening.points.weights)
        # Later ceilings only fall, and stay above the optimum, so this holds for them too.
        rounding = 2 * backup_rounding(blocks.exact, news.ceiling)
        numbers = np.array(blocks.exact.reward_scale or 1.0), np.array(rounding)
        self._problem = Problem(tables, tables.reward, starts, opening.weights, *numbers)
        self._ceiling: np.ndarray | None = None  # that the devices have
        self._values = np.stack([task.first.best(opening.points)[0]] * 3)
        self._values[2] = blocks.products(opening.points, blocks.layout.cut(news.ceiling)).max(1)
        self._first_values = self._values
        self.rounding, self.rounds, self.backups, self._rounds_here = rounding, 0, 0, 0
        self.kept: Kept | None = None
        self._programs: dict[int, Program] = {}
        self._highest = np.inf  # level that has not run out of memory
        self._memory = free_bytes(mesh) or task.memory / len(own_devices(mesh))
        levels = range(0, LOWEST - 1, -1)
        for resumed in [task.resumed, None] if task.resumed else [None]:  # if there is room for it
            self._first = first_kept(blocks, task.first, resumed, tables.rows.shape[-1])
            self.level = next(filter(self._fits, levels), LOWEST - 1)
            if self.has_room:
                break

    def _plan(self, level: int) -> Plan:
        return Plan.at(level, self._problem.tables, len(self._first.core.actions), self._mesh)

    def _fits(self, level: int) -> bool:
        plan, tables = self._plan(level), self._problem.tables
        needed = plan.bytes_needed(tables) + sum(x.nbytes for x in jax.tree.leaves(self._problem))
        is_held = level <= self._highest and needed <= self._memory
        return is_held and plan.nodes <= self._task.most_nodes and plan.is_brief(tables)

    @property
    def has_room(self) -> bool:
        return self.level >= LOWEST

    def may_grow(self, share: float = 1.0) -> bool:
        """Whether this share of the level's rounds is done, and the next level fits."""
        return self._rounds_here >= share * _ROUNDS_A_LEVEL and self._fits(self.level + 1)

    def program(self, higher: int = 0) -> Program:
        if (level := self.level + higher) not in self._programs:
            plan, news = self._plan(level), News(np.empty(0), 0, 1, 0)
            kept = jax.eval_shape(functools.partial(resized, plan=plan), self._first)
            advice, draws = self._choices(plan, news, np.random.default_rng(0))
            arguments = self._problem, advice, kept, self._idle(plan), draws
            self._programs[level] = program_for(plan, self._mesh, arguments)
        return self._programs[level]

    def grow(self) -> None:
        self.level, self._rounds_here = self.level + 1, 0

    def round(self, news: News) -> Outcome | None:
        """With its values on the host. None if memory ran out: the next round is smaller."""
        try:
            return self._round(news)
        except (RuntimeError, ValueError) as error:
            # The other processes cannot be told, since they are inside the round.
            if not is_out_of_memory(error) or self._mesh.is_multi_process:
                raise
        self.level = self._highest = self.level - 1
        self.kept, self._rounds_here, self._values = None, 0, self._first_values
        return None

    def _round(self, news: News) -> Outcome:
        mesh, plan, future = self._mesh, self._plan(self.level), self.program().future
        assert future is not None
        if news.ceiling is not self._ceiling:
            ceiling = self._task.blocks.layout.cut(news.ceiling).swapaxes(0, 1)
            self._problem = replicated(mesh, self._problem._replace(ceiling=ceiling))
            self._ceiling = news.ceiling
        if self.kept is None or not self._rounds_here:
            self.kept = resized(self.kept or replicated(mesh, self._first), plan=plan)
            self._episodes = split(mesh, self._idle(plan))
        advice, draws = self._choices(plan, news, self._rng)
        kept, episodes, outcome = future.result().run(
            self._problem,
            replicated(mesh, advice),
            self.kept,
            self._episodes,
            split(mesh, draws, 1),
        )
        values = np.array(outcome.values.addressable_data(0))  # the round's one wait
        before, closed, upper = map(self._task.opening.value, (self._values[1], *values[1:]))
        if closed < before - _MOST_LOSS * (upper - before):
            kept, values[1] = self.kept._replace(points=kept.points), self._values[1]
        self._values = values
        self.kept, self._episodes = kept, episodes
        self.rounds, self._rounds_here = self.rounds + 1, self._rounds_here + 1
        self.backups += plan.steps * plan.lanes
        return outcome._replace(values=self._values)

    def _idle(self, plan: Plan) -> tuple:
        return idle_episodes(plan, self._task.blocks.layout.width)

    def _choices(self, plan: Plan, news: News, rng: np.random.Generator) -> tuple[Advice, tuple]:
        opening, blocks = self._task.opening, self._task.blocks
        floors, _, uppers = self._values
        claim = opening.value(floors)
        gap = max(min(news.upper, opening.value(uppers)) - max(claim, news.floor), news.target)
        advice = Advice(np.array(claim), np.array(1e-3 * gap))

        shape = plan.steps, plan.episodes
        restarts = rng.random(shape) < (1 - blocks.exact.discount) / 2
        restarts[0, rng.random(plan.episodes) < 0.5] = True
        episodes = EpisodeDraws(
            restarts,
            draw_roots(opening, shape, rng),
            mixed_guides(rng, self.rounds, *shape),
            rng.random((*shape, 3 + blocks.num_actions), np.float32),
        )
        shape = plan.steps, plan.trials
        begun = begin(opening, uppers, floors, plan.steps * plan.trials, rng, news.target, claim)
        uniforms = rng.random((*shape, 1 + blocks.num_actions), np.float32)
        trials = TrialDraws._make([*(each.reshape(shape) for each in begun), uniforms])
        return advice, (episodes, trials)

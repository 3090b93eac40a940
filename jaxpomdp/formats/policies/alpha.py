"""pomdp-solve's .alpha: for each vector, a line with its action and a line with its numbers."""

from collections.abc import Iterator

import numpy as np

from jaxpomdp.arrays import batches
from jaxpomdp.errors import InputError, file_error
from jaxpomdp.formats.policies import lines
from jaxpomdp.formats.policies.block_vectors import written_out
from jaxpomdp.formats.writing import joined, number_words
from jaxpomdp.model import Model
from jaxpomdp.policy.vectors import AlphaVectors


def read_alpha(path: str, model: Model) -> AlphaVectors:
    content, actions, vectors = lines.read_lines(path), [], []
    for at, (number, line) in enumerate(content):
        with lines.blaming(path, number):
            if at % 2 == 0:
                actions.append(lines.action_index(line.strip(), model.actions))
                continue
            vectors.append(lines.numbers(line.split()))
            count, wanted = len(vectors[-1]), model.num_states
            if count < wanted and at == len(content) - 1:
                raise InputError(
                    f"the file ends after {count:,} of a vector's {wanted:,} numbers; "
                    "it is truncated, or was made for another model."
                )
            if count != wanted:
                raise lines.another_model(f"a vector has {count:,} numbers, for {wanted:,} states")
    if len(actions) > len(vectors):
        raise file_error(path, "the file is truncated: an action has no vector.", content[-1][0])
    return AlphaVectors(np.stack(vectors), np.array(actions, np.int32), objective=model.objective)


def alpha_text(model: Model, policy: AlphaVectors) -> Iterator[str]:
    remedy = "" if model.observed is None else "; .policy stores them by observed state"
    lines.require_few(len(policy.actions), model.num_states, remedy)
    actions = number_words(np.asarray(policy.actions), "\n")
    for batch in batches(len(actions), model.num_states):
        yield joined([actions[batch], number_words(written_out(policy, batch), " "), "\n\n"])

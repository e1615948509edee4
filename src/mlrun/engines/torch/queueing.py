"""How many steps to queue on a GPU before waiting for their outcomes. It changes no number."""

from mlrun.training.engine import Outcome, Step

MOST_STEPS = 64
# A request to stop is seen only between calls, and a call's batches and outputs are all in memory at once.
MOST_SECONDS, MOST_BYTES = 0.2, 2**26


def steps_to_queue(step: Step, outcome: Outcome, seconds: float) -> int:
    """Going by what one step took."""
    held = [*(batch.arrays for batch in step.microbatches), *outcome.outputs]
    size = sum(array.nbytes for arrays in held for array in arrays.values())
    return max(1, int(min(MOST_STEPS, MOST_SECONDS / seconds, MOST_BYTES / size)))

"""`sweep.confirm`: the leading settings run again on fresh seeds, since a search's best score is partly luck."""

import dataclasses
import itertools
import logging

from mlrun.config.launching import MAX_TRIALS
from mlrun.errors import InputError
from mlrun.settings import SettingError
from mlrun.sweep.configs import config_at
from mlrun.sweep.plan import Plan, Slot, size_of, write_plan
from mlrun.sweep.state import LEADERS, SweepState
from mlrun.wording import plural

log = logging.getLogger(__name__)

_FIRST_SEED = 1000  # far from those that people list, so that more of those can be added


def with_fresh_seeds(plan: Plan, count: int) -> Plan:
    """With `count` seeds that no trial of the search has."""
    if count == len(plan.fresh_seeds):
        return plan
    if count < len(plan.fresh_seeds):
        raise SettingError("sweep.confirm", f"can only be raised, from {len(plan.fresh_seeds):,}.")
    if plan.points < 2:
        raise SettingError("sweep.confirm", "chooses among settings, and there is only one. Give more seeds instead.")
    if any("seed" in axis.keys for axis in plan.axes):
        raise SettingError("sweep.confirm", "cannot replace the seeds in sweep.cases. Move them to sweep.params.")
    if plan.trials + LEADERS * count * size_of([axis for axis in plan.repeated if axis.key != "seed"]) > MAX_TRIALS:
        raise SettingError("sweep.confirm", f"would take the sweep past {MAX_TRIALS:,} trials. Lower it.")
    point = plan.first_point
    used = {config_at(plan, point, 0).seed, *plan.fresh_seeds}
    used.update(plan.repeat_settings(number).get("seed", -1) for number in plan.trials_of(0))
    unused = (seed for seed in itertools.count(_FIRST_SEED) if seed not in used)
    seeds = [*plan.fresh_seeds, *itertools.islice(unused, count - len(plan.fresh_seeds))]
    try:
        config_at(dataclasses.replace(plan, slots=[plan.slot(0)._replace(fresh_seed=seeds[0])]), point, 0)
    except InputError as error:
        raise InputError(f"sweep.confirm gives each trial a seed of its own: {error}") from error
    return dataclasses.replace(plan, fresh_seeds=seeds)


def with_slots(plan: Plan, added: list[Slot]) -> Plan:
    return dataclasses.replace(plan, slots=[*map(plan.slot, range(plan.trials)), *added])


def add_confirmations(state: SweepState) -> range:
    """Adds the trials that are due, and returns their numbers. The caller must hold the sweep's folder."""
    first = state.plan.trials
    if due := state.confirmations_due()[: MAX_TRIALS - first]:
        write_plan(state.folder, state.adopt(with_slots(state.plan, due)).plan)
        settings, seeds = len({slot.point for slot in due}), len({slot.fresh_seed for slot in due})
        log.info("Confirming %s on %s.", plural(settings, "leading setting"), plural(seeds, "fresh seed"))
    return range(first, state.plan.trials)

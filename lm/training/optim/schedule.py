"""A run's position, and the learning rate and averaging that follow from it."""

import math
from dataclasses import dataclass, field

from lm.runs.monitor import Monitor
from lm.system.errors import UserError
from lm.training.config import ScheduleSettings


@dataclass
class TrainingProgress:
    """Holds a run's position and its validations, as plain data that every checkpoint saves."""

    step: int = 0  # updates of the weights
    epoch: int = 0  # finished epochs
    window: int = 0  # finished windows of the current epoch
    history: list[float] = field(default_factory=list)  # the monitored values that the schedule has acted on
    curve: list[dict[str, float]] = field(default_factory=list)  # every validation
    best_monitored: float | None = None
    train_ppl: float | None = None  # of the last finished epoch
    seconds: float = 0.0
    plateau_factor: float = 1.0
    stale_epochs: int = 0
    triggered: bool = False
    total_windows: int = 0  # of all epochs
    tokens: int = 0  # trained on, by all processes
    training_seconds: float = 0.0  # `seconds` without start-up and the test
    epoch_monitored: float | None = None  # the value that the schedule will act on when this epoch ends
    has_own_loss: bool = False  # whether the user's own `training_step` computed the latest loss

    @property
    def begun_epochs(self) -> int:
        return self.epoch + 1 if self.window > 0 else self.epoch

    def finish_epoch(self, recipe: ScheduleSettings, monitor: Monitor, monitored: float | None) -> None:
        self.epoch += 1
        self.window = 0
        self.epoch_monitored = None
        if monitored is not None:
            self.answer_validation(recipe, monitor, monitored)

    def answer_validation(self, recipe: ScheduleSettings, monitor: Monitor, monitored: float) -> None:
        """Lowers the rate on a plateau, and starts triggered averaging."""
        cost = monitor.cost(monitored)
        costs = list(map(monitor.cost, self.history))
        if cost < min(costs, default=math.inf):
            self.stale_epochs = 0
        else:
            self.stale_epochs += 1
        if recipe.schedule == "plateau" and self.stale_epochs > recipe.patience:
            self.plateau_factor *= recipe.decay
            self.stale_epochs = 0
        # The non-monotonic trigger of Merity et al.: worse than the best of `patience` epochs ago.
        earlier = costs[: max(0, len(costs) - recipe.patience)]
        if recipe.average == "triggered" and cost > min(earlier, default=math.inf):
            self.triggered = True
        self.history.append(monitored)


def learning_rate(recipe: ScheduleSettings, progress: TrainingProgress, windows: int, epochs: int) -> float:
    """Returns the next step's rate. It does not depend on max_steps, so a run can be cut short and resumed."""
    position = _scheduled_position(recipe, progress.epoch + progress.window / windows, epochs)
    done = min(1.0, position / epochs)
    epoch = min(math.floor(position), epochs - 1) if recipe.cuts else progress.epoch
    factor = {
        "constant": 1.0,
        "step": recipe.decay ** max(epoch + 1 - recipe.flat_epochs, 0),
        "plateau": progress.plateau_factor,
        "linear": 1 - done,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
    }[recipe.schedule]
    warmup = min(1.0, (progress.step + 1) / max(recipe.warmup_steps, 1))
    return recipe.lr * factor * warmup


def _scheduled_position(recipe: ScheduleSettings, position: float, epochs: int) -> float:
    """Returns the place in the schedule, in epochs, that a run has reached. After a cut it moves at another pace."""
    start, reached, pace = 0.0, 0.0, 1.0
    for at, end in recipe.cuts:
        if position <= at:
            break
        reached += (at - start) * pace
        start = at
        pace = (epochs - reached) / (end - at)
    return reached + (position - start) * pace


def last_epoch(recipe: ScheduleSettings, epochs: int) -> float:
    """Returns the position, in epochs, at which a schedule of this length ends after its cuts."""
    return recipe.cuts[-1][1] if recipe.cuts else epochs


def schedule_epochs(recipe: ScheduleSettings, max_epochs: int | None) -> int:
    """Returns how many epochs the schedule spans."""
    if max_epochs is not None and max_epochs > 0:
        return max_epochs
    return recipe.epochs


def check_schedule_lasts(recipe: ScheduleSettings, max_epochs: int | None, max_steps: int, epoch_steps: int) -> None:
    """Refuses to go on past the step at which the rate reaches zero. A limit of -1 is no limit."""
    if max_epochs != -1 or 0 <= max_steps <= recipe.epochs * epoch_steps:
        return
    start = learning_rate(recipe, TrainingProgress(), 1, recipe.epochs)
    end = learning_rate(recipe, TrainingProgress(epoch=recipe.epochs), 1, recipe.epochs)
    if start > 0 and end == 0:
        raise UserError(
            f"model.schedule={recipe.schedule} reaches a rate of zero after model.epochs={recipe.epochs}, but this "
            "run has no limit on its epochs; give max_epochs, or use model.schedule=constant or plateau"
        )

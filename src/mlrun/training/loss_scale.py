"""The loss scale that keeps float16 gradients from vanishing."""

from dataclasses import dataclass

_GROWTH_INTERVAL = 2000


@dataclass
class LossScale:
    """Grows and backs off as torch's GradScaler does, but a step that overflows is taken again instead of skipped."""

    scale: float = 2.0**16
    good_steps: int = 0

    def back_off(self) -> bool:
        """False once the scale cannot be what overflows."""
        if self.scale <= 1:
            return False
        self.scale, self.good_steps = self.scale / 2, 0
        return True

    def succeed(self) -> None:
        self.good_steps += 1
        if self.good_steps == _GROWTH_INTERVAL:
            self.scale, self.good_steps = self.scale * 2, 0

"""The result of `fit`."""

from collections import Counter
from dataclasses import dataclass

from pathnet.layer import TwoLayerReLU
from pathnet.training.history import Event, History
from pathnet.training.settings import Mode


@dataclass
class FitResult:
    """A trained layer, and how it was trained. It prints as one line.

    Attributes:
        layer: the trained copy, with the class and options of the layer that was passed in.
        history: the loss, path norm and width at the recorded steps.
        steps: the number of steps taken.
        interrupted: whether Ctrl-C ended the run.
        skipped_steps: the number of steps that changed nothing, because the loss or its gradient
            was not finite.
        events: what the solver did, each with its `step`, `kind` and `detail`.
        mode: what ran: "full width" for `shrink=False`, "drop", or "solver". It is None in
            results of `fit_for_certificate`, and in those pickled by earlier versions.

    >>> x, y = torch.rand(200, 8), torch.rand(200)
    >>> result = fit(TwoLayerReLU(8, 20), x, y, penalty=0, steps=50, shrink=False)
    >>> result.mode, result.steps, result.neurons_replaced
    ('full width', 50, False)
    """

    layer: TwoLayerReLU
    history: History
    steps: int
    interrupted: bool = False
    skipped_steps: int = 0
    events: tuple[Event, ...] = ()
    mode: Mode | None = None

    @property
    def neurons_replaced(self) -> bool:
        """Whether the solver put other neurons in place of all those that it was given."""
        kinds = [event.kind for event in self.events]
        if "constant" in kinds:
            return True
        # A fallback goes back to the given layer, and only the last step can undo it.
        if "start kept" in kinds or ("fallback" in kinds and kinds[-1] != "undoing"):
            return False
        return "restart" in kinds

    def __repr__(self) -> str:
        figures = [f"width {self.layer.width} after {self.steps} steps"]
        if self.history.step:
            figures += [f"loss {self.history.loss[-1]:.4g}", f"norm {self.history.norm[-1]:.4g}"]
        if self.interrupted:
            figures.append("interrupted")
        if self.skipped_steps:
            figures.append(f"{self.skipped_steps} skipped")
        parts = [", ".join(figures)]
        if counts := Counter(event.kind for event in self.events).items():
            parts.append(", ".join(kind if n == 1 else f"{kind} ({n} times)" for kind, n in counts))
        if self.mode:
            parts.append(f"mode: {self.mode}")
        if self.neurons_replaced:
            parts.append("the given neurons were replaced")
        return f"<FitResult: {'; '.join(parts)}>"

"""The interface of an eval. Nothing here imports torch, so `--help` stays fast."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from locas.errors import LocasError
from locas.evals.report.plots import Drawing
from locas.evals.report.tables import Result, Table
from locas.loaders.files import Inputs, TextFile, checked_inputs

if TYPE_CHECKING:
    from locas.backbone.backbone import Backbone
    from locas.evals.context import EvalContext


@dataclass(frozen=True, kw_only=True)
class ResultView:
    """How the terminal and `locas report` show one kind of result, from its JSON alone."""

    title: str
    tables: Callable[[Result], Iterable[Table]]
    plots: Callable[[Result], Iterable[Drawing]] = lambda _: ()


@dataclass(frozen=True, kw_only=True)
class EvalSpec(ResultView):
    """One eval, from which the command `locas eval NAME` is built.

    Attributes:
        options: Click decorators, or the names of options that `locas.cli.options` defines.
        run: Takes `EvalOptions`, then each option by keyword, and returns `EvalContext.result`.
            Its docstring is the command's help. `run` imports whatever needs torch.
        top_level: The command is `locas NAME`. It has no --seed, --ray or --out, and saves nothing.
    """

    name: str
    options: Sequence[Callable[[Any], Any] | str] = ()
    run: Callable[..., Result]
    top_level: bool = False


@dataclass(frozen=True)
class EvalOptions:
    """The options that every eval takes, and the command's callbacks for talking to the user."""

    progress: Callable[[], AbstractContextManager[Callable[[str], None]]]  # yields a step logger
    on_inputs: Callable[[Inputs], None]  # reports the files that were skipped
    model: str
    window: int | None
    device: str | None
    dtype: str | None
    seed: int = 0
    ray: str | None = None

    def load_backbone(self) -> Backbone:
        """With no dtype, the weights are plain floats, because baselines train through them."""
        from locas.backbone.backbone import Backbone
        from locas.backbone.devices import choose_device, choose_dtype
        from locas.backbone.loading import load_pretrained
        from locas.cluster.workers import driver_device

        device = driver_device(self.device) if self.ray else self.device
        dtype = self.dtype or choose_dtype(None, choose_device(device))
        return Backbone(*load_pretrained(self.model, device, dtype))

    @contextmanager
    def context(self) -> Iterator[EvalContext]:
        """Load the backbone and join any cluster. This is slow, so check the data first."""
        with self.progress() as log, ExitStack() as stack:
            from locas.cluster.workers import joined
            from locas.evals.context import EvalContext

            backbone = self.load_backbone()
            cluster = stack.enter_context(joined(self.ray, backbone)) if self.ray else None
            yield EvalContext.create(backbone, self.window, self.seed, log, cluster)

    @contextmanager
    def texts(self, paths: Sequence[str], encoding: str | None) -> Iterator[list[TextFile]]:
        """Open files and folders as `locas read` does."""
        with checked_inputs(paths, encoding) as inputs:
            self.on_inputs(inputs)
            yield inputs.files

    @contextmanager
    def one_text(self, path: str, encoding: str | None, option: str) -> Iterator[TextFile]:
        """Open one text. A folder of several raises a `LocasError` that names `option`."""
        with self.texts([path], encoding) as files:
            if len(files) > 1:
                raise LocasError(f"{path} is a folder of several texts, and {option} takes one.")
            yield files[0]
